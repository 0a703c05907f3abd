"""The `tasks make` command."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ctxagent.cli import options
from ctxagent.cli.live import LiveView
from ctxagent.cli.options import MODEL, OUTPUT
from ctxagent.cli.running import messages, reported_errors, run_interruptibly
from ctxagent.common.text import printable
from ctxagent.evals.tasks.making.make import MakeOptions, MakeSummary, TaskKind, make_tasks
from ctxagent.store import load_config
from ctxagent.viewer.wording import counted


def make(
    repo: Annotated[str, Argument(metavar="REPO", help="A folder, or a git URL.")],
    out: Annotated[Path, Option(metavar="FILE", help="JSON Lines. Tasks are appended.", rich_help_panel=OUTPUT)],
    count: Annotated[int, Option(metavar="N", min=1, help="Stop when FILE has N tasks of REPO.")] = MakeOptions.count,
    kind: Annotated[
        TaskKind, Option(help="Bugs put into covered code, fixes from git history, or both.")
    ] = MakeOptions.kind,
    seed: Annotated[int, Option(help="Picks which bugs are tried first. Ids and splits do not depend on it.")] = 0,
    per_function: Annotated[
        int, Option(metavar="N", min=1, max=10, help="Bugs in one function before the next has its turn.")
    ] = MakeOptions.per_function,
    test_cmd: Annotated[
        str | None, Option(metavar="CMD", help="`pytest ...`, or any command that writes JUnit XML to /tmp/junit.xml.")
    ] = None,
    test_timeout: Annotated[
        float, Option(metavar="S", min=1, max=1e6, help="For a run of all the tests.")
    ] = MakeOptions.test_timeout,
    commits: Annotated[int, Option(metavar="N", min=1, max=10**9, help="How far back to look.")] = MakeOptions.commits,
    jobs: Annotated[int, Option(metavar="N", min=1, help="Sandboxes at once.")] = MakeOptions.jobs,
    base_url: options.BaseUrl = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="The endpoint's model, to write the issues.", rich_help_panel=MODEL)
    ] = None,
    sandbox: options.Sandbox = None,
    image: options.Image = None,
    setup: options.Setup = None,
    python: options.Python = None,
    secret: options.Secrets = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Make training tasks from REPO: bugs in code that its tests cover, and real fixes from its history.

    Run it again to resume. Exits 0 when FILE has tasks of REPO, 1 when none could be made, 2 on bad input,
    and 3 when the sandbox or the model server fails.
    """
    with reported_errors(as_json=as_json):
        flags = options.overrides(
            settings,
            model={"base_url": base_url, "name": model},
            sandbox={"kind": sandbox},
            environment={"image": image, "setup": setup, "python": python, "secrets": secret or None},
        )
        config = load_config(config_file, flags)
        wanted = MakeOptions(
            count, kind, seed, test_cmd, test_timeout, commits, jobs, bool(base_url or model), per_function
        )
        with LiveView(messages, config.model.secrets) as view:
            made = run_interruptibly(make_tasks(repo, out, wanted, config, view))
    print(json.dumps(dataclasses.asdict(made)) if as_json else printable(_summary(made)))
    raise typer.Exit(0 if made.total else 1)


def _summary(made: MakeSummary) -> str:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in counts.items())

    lines = [f"Made {made.made} new tasks in {made.seconds:.0f} s."]
    if made.total:
        lines.append(f"{made.out} has {made.total} from {counted(made.functions, 'function')} of {made.repo}.")
        lines += [f"  Kinds: {listed(made.kinds)}", f"  Splits: {listed(made.splits)}"]
    if made.rejected:
        lines += ["Rejected:", *(f"{count:>6}  {reason}" for reason, count in made.rejected.items())]
    if made.status == "used_up":
        lines.append(f"{made.repo} is used up: every candidate has been tried. More tests or commits would give more.")
    elif not made.made:
        lines.append("For more, raise --count.")
    return "\n".join(lines)
