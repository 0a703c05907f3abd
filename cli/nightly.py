"""`ctxagent nightly`."""

import contextlib
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ctxagent.cli import options
from ctxagent.cli.live import LiveView
from ctxagent.cli.options import MODEL
from ctxagent.cli.running import messages, reported_errors, run_interruptibly, stray_output_to_stderr
from ctxagent.common.extras import require
from ctxagent.common.text import printable
from ctxagent.store import CtxagentError, InputError
from ctxagent.store.night import Night, read_ledger
from ctxagent.training.nightly import schedule as schedules
from ctxagent.training.nightly.night import run_night
from ctxagent.training.nightly.settings import PRESETS, check_repos, load_settings
from ctxagent.viewer.reports import MEASURES, headline, write_reports

Repos = Annotated[list[str] | None, Option("--repo", metavar="REPO", help="A folder, or a git URL. Repeatable.")]
Preset = Annotated[
    str | None, Option(metavar="NAME", help=f"One of {', '.join(PRESETS)}. By default `gpu` if there is one, or `cpu`.")
]
Model = Annotated[
    str | None, Option(metavar="NAME", help="The model or adapter before any promotion.", rich_help_panel=MODEL)
]
BaseUrl = Annotated[
    str | None,
    Option(metavar="URL", help="Your vLLM. A running `ctxagent serve` is found without it.", rich_help_panel=MODEL),
]
Hours = Annotated[float | None, Option(metavar="H", help="The time budget. 8 by default.")]


def nightly(
    context: typer.Context,
    repos: Repos = None,
    preset: Preset = None,
    model: Model = None,
    base_url: BaseUrl = None,
    hours: Hours = None,
    candidate: Annotated[
        Path | None, Option(metavar="DIR", help="Put this adapter through the gate, and train nothing.")
    ] = None,
    sandbox: options.Sandbox = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Train the policy on your repositories, and promote it only if it is shown to be better.

    Run it again to finish a night that was cut off. Exits 0 whatever the decision, 2 on bad input,
    3 when something fails, and 4 while another night is running.
    """
    with reported_errors(as_json=as_json):
        if context.invoked_subcommand:
            if any(context.params.values()):
                raise InputError(f"Put the options after `{context.invoked_subcommand}`.")
            return
        require("trl", "train")
        chosen = load_settings(preset, config_file, _overrides(locals()))
        try:
            with stray_output_to_stderr(), LiveView(messages, chosen.model.secrets) as view:
                night = run_interruptibly(run_night(chosen, view, candidate))
        except CtxagentError:
            with contextlib.suppress(OSError, CtxagentError):  # The morning's page must not be yesterday's.
                if ledger := read_ledger():
                    write_reports(ledger)
            raise
        report = write_reports(read_ledger())
    if as_json:
        print(
            json.dumps(night.model_dump(mode="json", exclude={"settings", "candidate_files"}) | {"report": str(report)})
        )
    else:
        print(printable(_summary(night, report)))


def schedule(
    kind: Annotated[schedules.Kind, Argument(help="What to print.")] = "systemd",
    at: Annotated[str, Option(metavar="HH:MM", help="When a night starts, in the scheduler's time zone.")] = "23:00",
    repos: Repos = None,
    preset: Preset = None,
    model: Model = None,
    base_url: BaseUrl = None,
    hours: Hours = None,
    image: Annotated[str, Option(help="For Kubernetes: the Dockerfile's `train` target.")] = "ctxagent-train",
    sandbox: options.Sandbox = None,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Print a systemd timer, a cron line or a Kubernetes CronJob that runs `nightly` with these options."""
    with reported_errors():
        chosen = load_settings(preset, config_file, _overrides(locals()))
        check_repos(chosen)
        named = {
            "--preset": preset or ("gpu" if kind == "kubernetes" else None),
            "--model": os.path.abspath(model) if model and os.path.isdir(model) else model,
            "--base-url": base_url,
            "--hours": hours and f"{hours:g}",
            "--sandbox": sandbox,
            "--config": config_file and config_file.expanduser().resolve(),
        }
        pairs = [*(("--repo", repo) for repo in chosen.nightly.repos if repos), *named.items()]
        pairs += [("--set", setting) for setting in settings or []]
        arguments = [str(word) for pair in pairs if pair[1] for word in pair]
        print(schedules.schedule(kind, at, arguments, chosen, image), end="")


def _overrides(arguments: dict[str, Any]) -> dict[str, Any]:
    return options.overrides(
        arguments["settings"],
        model={"name": arguments["model"], "base_url": arguments["base_url"]},
        sandbox={"kind": arguments["sandbox"]},
        nightly={"repos": arguments["repos"] or None, "hours": arguments["hours"]},
    )


def _summary(night: Night, report: Path) -> str:
    scores = [
        f"  {MEASURES[name]:<32}{c.incumbent.value:>7.1%} -> {c.candidate.value:>6.1%}  (n = {c.candidate.items})"
        for name, c in night.comparisons.items()
    ]
    return "\n".join([f"Night {night.number}: {night.decision}. {headline(night)}", night.reason, *scores, str(report)])
