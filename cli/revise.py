"""`ctxagent revise`."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ctxagent.agent import Delivery, revise_async
from ctxagent.agent.api import revised_config
from ctxagent.agent.delivery.sharing import find_run
from ctxagent.agent.revising.from_run import LastRound
from ctxagent.agent.run_folder import new_run_folder
from ctxagent.cli import options
from ctxagent.cli.options import OUTPUT, flag, option
from ctxagent.cli.run_summary import run_and_report
from ctxagent.cli.running import reported_errors
from ctxagent.sandbox.checkout import is_url
from ctxagent.store import InputError, load_config


def revise(
    target: Annotated[
        str, Argument(metavar="RUN|PULL_REQUEST", help="A run's folder or `last`, or a pull request's URL or number.")
    ],
    message: Annotated[
        str,
        Argument(metavar="[MESSAGE]", help="What to change: text, a file, or `-`. A pull request needs none."),
    ] = "",
    repo: Annotated[
        str | None,
        Option(
            "--repo", metavar="REPO", help="Your checkout. By default the run's own, or a clone for a pull request."
        ),
    ] = None,
    attach: Annotated[
        list[Path] | None, option("IMAGE", "A screenshot or other image of the request. Repeatable.")
    ] = None,
    kind: options.Kind = None,
    base_url: options.BaseUrl = None,
    model: options.ModelOrManual = None,
    api: options.Api = None,
    judge: options.Judge = None,
    sandbox: options.Sandbox = None,
    image: options.Image = None,
    setup: options.Setup = None,
    python: options.Python = None,
    secret: options.Secrets = None,
    let_in: options.LetIn = None,
    platform: options.Platform = None,
    evidence: options.Evidence = None,
    tries: options.Tries = None,
    best_of: options.BestOf = None,
    max_steps: options.MaxSteps = None,
    max_tokens: options.MaxTokens = None,
    max_cost: options.MaxCost = None,
    max_time: options.MaxTime = None,
    command_timeout: options.CommandTimeout = None,
    out: options.RunFolder = None,
    apply: Annotated[
        bool, flag("--apply", "Write the patch into the checkout, in place of an earlier round's.", OUTPUT)
    ] = False,
    branch: Annotated[str | None, option("NAME", "Commit the patch on a new branch.", OUTPUT)] = None,
    pr: Annotated[
        bool, flag("--pr", "Add a commit to the pull request and reply. If the run has none, open one.", OUTPUT)
    ] = False,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Go on from a finished run with MESSAGE, or from a pull request with its open reviews and failed checks.

    The result is a new run, with one patch against the same base. A run of your own keeps its settings.

    Exits 0 when the patch is proven or checked, 1 when it is unproven or there is no patch, 2 on bad input,
    and 3 when the sandbox or the model server fails.
    """
    with reported_errors(as_json=as_json):
        limits = {"max_steps": max_steps, "max_tokens": max_tokens, "max_cost": max_cost, "max_time": max_time}
        limits["command_timeout"] = command_timeout
        overrides = options.overrides(
            settings,
            model={"base_url": base_url, "name": model, "api": api},
            judge={"name": judge},
            sandbox={"kind": sandbox, "platform": platform, "let_in": let_in},
            environment={"image": image, "setup": setup, "python": python, "secrets": secret},
            agent={"evidence": evidence, "tries": tries, "best_of": best_of, "kind": kind} | limits,
        )
        source = _source(target)
        if isinstance(source, Path):
            config = revised_config(LastRound.read(source).trajectory, config_file, overrides)
        else:
            config = load_config(config_file, overrides)
        if config.model.name == "manual" and message == "-":
            raise InputError("--model manual reads actions from standard input, so the message cannot come from there.")
        folder, delivery = out or new_run_folder(), Delivery(apply=apply, branch=branch, pull_request=pr)
        work = partial(
            revise_async,
            source,
            options.message_text(message),
            repo=repo,
            attach=attach or (),
            config=config,
            out=folder,
            delivery=delivery,
        )
        run_and_report(work, config, folder, delivery, as_json=as_json)


def _source(target: str) -> Path | str | int:
    """Tell a run's folder (Path) from a pull request's URL (str) or number (int)."""
    if re.fullmatch(r"#?[0-9]{1,9}", target) and not os.path.isdir(target):
        return int(target.lstrip("#"))
    return target if is_url(target) else find_run(target)
