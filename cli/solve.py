"""`ctxagent solve`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

from ctxagent.agent import Delivery, resume_async, solve_async
from ctxagent.agent.api import resumed_config, stored_run
from ctxagent.agent.run_folder import new_run_folder
from ctxagent.cli import options
from ctxagent.cli.options import OUTPUT, flag, option
from ctxagent.cli.run_summary import run_and_report
from ctxagent.cli.running import reported_errors
from ctxagent.store import InputError, load_config


def solve(
    repo: Annotated[str | None, Argument(metavar="REPO", help="A folder, or a git URL.")] = None,
    issue: Annotated[
        str | None, Argument(metavar="ISSUE", help="Text, a file, `-` for standard input, or a GitHub URL or number.")
    ] = None,
    attach: Annotated[
        list[Path] | None, option("IMAGE", "A screenshot or other image of the issue. Repeatable.")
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
    apply: Annotated[bool, flag("--apply", "Write the patch into the checkout.", OUTPUT)] = False,
    branch: Annotated[str | None, option("NAME", "Commit the patch on a new branch.", OUTPUT)] = None,
    pr: Annotated[bool, flag("--pr", "Open a pull request with the evidence.", OUTPUT)] = False,
    as_json: options.Json = False,
    resume: Annotated[Path | None, option("DIR", "Continue this run, in place of REPO and ISSUE.")] = None,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Fix ISSUE in a sandboxed copy of REPO.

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
        if (repo or issue or out or attach) if resume else (repo is None or issue is None):
            raise InputError("Give a repository and an issue (`ctxagent solve . issue.md`), or --resume DIR alone.")
        if resume:
            config = resumed_config(stored_run(resume), config_file, overrides)
        else:
            config = load_config(config_file, overrides)
        if config.model.name == "manual" and issue == "-":
            raise InputError("--model manual reads actions from standard input, so the issue cannot come from there.")
        folder = resume or out or new_run_folder()
        delivery = Delivery(apply=apply, branch=branch, pull_request=pr)
        if resume:
            work = partial(resume_async, resume, config=config, delivery=delivery)
        else:
            source = options.issue_source(issue or "")
            work = partial(
                solve_async, repo or "", source, attach=attach or (), config=config, out=folder, delivery=delivery
            )
        run_and_report(work, config, folder, delivery, as_json=as_json)
