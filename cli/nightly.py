"""`ctxagent nightly`, and `nightly schedule`."""

import contextlib
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ctxagent.cli import options
from ctxagent.cli.options import MODEL, option
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.running import reported_errors, run_interruptibly, stray_output_to_stderr
from ctxagent.common.extras import require
from ctxagent.common.text import printable
from ctxagent.store import CtxagentError, InputError
from ctxagent.store.night import Night, read_ledger
from ctxagent.training.nightly import schedule as schedules
from ctxagent.training.nightly.night import run_night
from ctxagent.training.nightly.settings import PRESETS, check_repos, load_settings
from ctxagent.viewer.reports import MEASURES, headline, write_reports

Repos = Annotated[
    list[str] | None,
    Option("--repo", metavar="REPO", help="A repository to train on: a folder, or a git URL. Repeatable."),
]
Preset = Annotated[
    str | None, option("NAME", f"One of {', '.join(PRESETS)}. By default `gpu` if there is one, or `cpu`.")
]
Model = Annotated[str | None, option("NAME", "The model or adapter before any promotion.", MODEL)]
BaseUrl = Annotated[
    str | None, option("URL", "Your own vLLM server. A running `ctxagent serve` is found without it.", MODEL)
]
Hours = Annotated[float | None, option("H", "The time budget, in hours. By default 8.")]


def nightly(
    context: typer.Context,
    repos: Repos = None,
    preset: Preset = None,
    model: Model = None,
    base_url: BaseUrl = None,
    hours: Hours = None,
    candidate: Annotated[
        Path | None, option("DIR", "Put this adapter through the promotion test, and train nothing.")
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
        chosen = load_settings(preset, config_file, _overrides(settings, repos, model, base_url, hours, sandbox))
        try:
            with stray_output_to_stderr(), ProgressDisplay(chosen.model.secrets) as progress:
                night = run_interruptibly(run_night(chosen, progress, candidate))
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
    kind: Annotated[schedules.Kind, Argument(help="The scheduler to print for.")] = "systemd",
    at: Annotated[str, option("HH:MM", "When a night starts, in the scheduler's time zone.")] = "23:00",
    repos: Repos = None,
    preset: Preset = None,
    model: Model = None,
    base_url: BaseUrl = None,
    hours: Hours = None,
    image: Annotated[
        str, option("NAME", "For Kubernetes: an image of the Dockerfile's `train` target.")
    ] = "ctxagent-train",
    sandbox: options.Sandbox = None,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Print a systemd timer, a cron line or a Kubernetes CronJob that runs `nightly` with these options."""
    with reported_errors():
        chosen = load_settings(preset, config_file, _overrides(settings, repos, model, base_url, hours, sandbox))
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


def _overrides(
    settings: list[str] | None,
    repos: list[str] | None,
    model: str | None,
    url: str | None,
    hours: float | None,
    sandbox: str | None,
) -> dict[str, Any]:
    return options.overrides(
        settings,
        model={"name": model, "base_url": url},
        sandbox={"kind": sandbox},
        nightly={"repos": repos or None, "hours": hours},
    )


def _summary(night: Night, report: Path) -> str:
    scores = [
        f"  {MEASURES[name]:<32}{c.incumbent.value:>7.1%} -> {c.candidate.value:>6.1%}  (n = {c.candidate.items})"
        for name, c in night.comparisons.items()
    ]
    return "\n".join([f"Night {night.number}: {night.decision}. {headline(night)}", night.reason, *scores, str(report)])
