"""What the judge's commands share: options, settings, and the frame that they run in."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ctxagent.cli import options
from ctxagent.cli.options import MODEL, OUTPUT
from ctxagent.cli.probe_view import ProbeView
from ctxagent.cli.running import messages, reported_errors, stray_output_to_stderr
from ctxagent.common.records import updated
from ctxagent.common.text import printable
from ctxagent.store import Config, load_config
from ctxagent.store.config import JudgeMode

Mode = Annotated[JudgeMode | None, Option(help="How the judge is asked. `auto` by default.", rich_help_panel=MODEL)]
Out = Annotated[Path, Option(metavar="DIR", help="Give it again to resume.", rich_help_panel=OUTPUT)]
AllowEvaluation = Annotated[bool, Option("--allow-evaluation", help="Learn from an evaluation set's data too.")]


def judge_config(arguments: dict[str, Any]) -> Config:
    """From a command's own arguments. Here --model and --base-url name the judge, whatever `[judge]` says."""
    url, file, settings = arguments["base_url"], arguments["config_file"], arguments["settings"]
    judge = {"name": arguments.get("model"), "mode": arguments.get("mode"), "api": arguments.get("api")}
    config = load_config(file, options.overrides(settings, judge=judge, model={"base_url": url}))
    if not url or url == config.judge.base_url:
        return config
    elsewhere: dict[str, Any] = {"api_key": None, "name": judge["name"], "extra": {}} if config.judge.base_url else {}
    return updated(config, judge=updated(config.judge, **{"base_url": url, **elsewhere}))


@contextlib.contextmanager
def shown_progress(*, as_json: bool) -> Iterator[ProbeView]:
    with reported_errors(as_json=as_json), stray_output_to_stderr(), ProbeView(messages) as view:
        yield view


def print_counts(headline: str, counts: Mapping[str, Mapping[str, int]], out: Path, *, as_json: bool) -> None:
    """`counts` has a line for each key, except that `left_out` has one for each reason."""
    if as_json:
        print(json.dumps({**counts, "out": str(out)}))
        return
    lines = [headline]
    for name, group in counts.items():
        title = name.replace("_", " ").capitalize()
        if name == "counts" or name.startswith("by_"):
            lines.append(f"{title}: {', '.join(f'{count} {key}' for key, count in group.items())}")
        else:
            lines += [f"{title}, {reason}: {count}" for reason, count in group.items()]
    print(printable("\n".join(lines)))
