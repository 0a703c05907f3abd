"""`ctxagent solve`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Argument, Option

from ctxagent.agent import Delivery, Result, resume_async, solve_async
from ctxagent.agent.api import resumed_config, stored_run
from ctxagent.agent.result import interrupted_result
from ctxagent.agent.run_folder import PATCH_NAME, new_run_folder
from ctxagent.cli import options
from ctxagent.cli.issue_argument import issue_source
from ctxagent.cli.live import LiveView
from ctxagent.cli.options import MODEL, OUTPUT
from ctxagent.cli.running import Interrupted, messages, print_error, print_failure, reported_errors, run_interruptibly
from ctxagent.cli.summary import Summary
from ctxagent.common.text import redacted_json
from ctxagent.store import InputError, load_config
from ctxagent.store.secrets import redactor_for


def solve(
    repo: Annotated[str | None, Argument(metavar="REPO", help="A folder, or a git URL.")] = None,
    issue: Annotated[
        str | None, Argument(metavar="ISSUE", help="Text, a file, `-` for standard input, or a GitHub URL or number.")
    ] = None,
    attach: Annotated[
        list[Path] | None, Option(metavar="IMAGE", help="A screenshot or other image of the issue. Repeatable.")
    ] = None,
    base_url: options.BaseUrl = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="The model, or `manual` to type the actions yourself.", rich_help_panel=MODEL),
    ] = None,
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
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For patch.diff and trajectory.jsonl.", rich_help_panel=OUTPUT)
    ] = None,
    apply: Annotated[
        bool, Option("--apply", help="Write the patch into the checkout.", rich_help_panel=OUTPUT)
    ] = False,
    branch: Annotated[
        str | None, Option(metavar="NAME", help="Commit the patch on a new branch.", rich_help_panel=OUTPUT)
    ] = None,
    pr: Annotated[bool, Option("--pr", help="Open a pull request with the evidence.", rich_help_panel=OUTPUT)] = False,
    as_json: options.Json = False,
    resume: Annotated[Path | None, Option(metavar="DIR", help="Continue this run, in place of REPO and ISSUE.")] = None,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Fix ISSUE in a sandboxed copy of REPO.

    Exits 0 when the fix is proven, 1 when it is unproven or there is no patch, 2 on bad input,
    and 3 when the sandbox or the model server fails.
    """
    with reported_errors(as_json=as_json):
        overrides = options.run_overrides(locals())
        if (repo or issue or out or attach) if resume else (repo is None or issue is None):
            raise InputError("Give a repository and an issue (`ctxagent solve . issue.md`), or --resume DIR alone.")
        if resume:
            config = resumed_config(stored_run(resume), config_file, overrides)
        else:
            config = load_config(config_file, overrides)
        is_manual = config.model.name == "manual"
        if is_manual and issue == "-":
            raise InputError("--model manual reads actions from standard input, so the issue cannot come from there.")
        folder = resume or out or new_run_folder()
        delivery = Delivery(apply=apply, branch=branch, pull_request=pr)
        secrets = redactor_for(config).values
        view = LiveView(messages, secrets, show_steps=not is_manual)
        if resume:
            work = resume_async(resume, config=config, delivery=delivery, on_event=view)
        else:
            source = issue_source(issue or "")
            work = solve_async(
                repo or "", source, attach=attach or (), config=config, out=folder, delivery=delivery, on_event=view
            )
        try:
            with view:
                result = run_interruptibly(work)
        except Interrupted as interruption:
            if stored := interrupted_result(folder):
                _report(stored, delivery, secrets, as_json)
            else:
                kept = folder / PATCH_NAME
                when = f"outside a run. The last patch is kept in {kept}" if kept.is_file() else "before the run began"
                print_failure(f"Interrupted {when}.", as_json=as_json)
            raise typer.Exit(interruption.exit_code) from None
        _report(result, delivery, secrets, as_json)
        raise typer.Exit(result.exit_code)


def _report(result: Result, delivery: Delivery, secrets: list[str], as_json: bool) -> None:
    if as_json:
        print(redacted_json(result.to_json(), secrets))
    elif result.steps or not result.error:
        Summary(Console(highlight=False), secrets).show(result, delivery)
    if result.error:
        print_error(result.error)
