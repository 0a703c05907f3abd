"""`ctxagent solve`."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from typer import Argument, Option

from ctxagent.agent import Delivery, Result, resume_async, solve_async
from ctxagent.agent.api import resumed_config
from ctxagent.agent.issue import MAX_ISSUE_BYTES, decode_issue
from ctxagent.agent.result import interrupted_result
from ctxagent.agent.run_folder import new_run_folder
from ctxagent.cli import options
from ctxagent.cli.live import LiveView
from ctxagent.cli.options import LIMITS, MODEL, OUTPUT, SANDBOX
from ctxagent.cli.running import Interrupted, messages, print_error, print_failure, reported_errors, run_interruptibly
from ctxagent.cli.summary import Summary
from ctxagent.store import InputError, load_config, read_trajectory
from ctxagent.store.text import redacted_json


def solve(
    repo: Annotated[str | None, Argument(metavar="REPO", help="A folder, or a git URL.")] = None,
    issue: Annotated[
        str | None, Argument(metavar="ISSUE", help="Text, a file, `-` for standard input, or a GitHub URL or number.")
    ] = None,
    base_url: options.BaseUrl = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="The model, or `manual` to type the actions yourself.", rich_help_panel=MODEL),
    ] = None,
    api: Annotated[
        Literal["auto", "chat", "vllm", "anthropic"] | None,
        Option(help="How to talk to the endpoint. Detected by default.", rich_help_panel=MODEL),
    ] = None,
    sandbox: options.Sandbox = None,
    image: options.Image = None,
    setup: Annotated[
        str | None,
        Option(metavar="CMD", help="Installs dependencies: once, with network, cached.", rich_help_panel=SANDBOX),
    ] = None,
    python: Annotated[str | None, Option(metavar="3.X", help="The Python version.", rich_help_panel=SANDBOX)] = None,
    secret: Annotated[
        list[str] | None, Option(metavar="NAME", help="Give this variable to set-up alone.", rich_help_panel=SANDBOX)
    ] = None,
    platform: Annotated[str | None, Option(help="For Docker, as in linux/amd64.", rich_help_panel=SANDBOX)] = None,
    evidence: Annotated[
        Literal["enforce", "warn", "off"] | None,
        Option(help="Undo a change without good evidence (the default), only record it, or check nothing."),
    ] = None,
    max_steps: Annotated[int | None, Option(metavar="N", help="150 by default.", rich_help_panel=LIMITS)] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", help="In and out, in all.", rich_help_panel=LIMITS)] = None,
    max_cost: Annotated[float | None, Option(metavar="USD", help="Needs prices.", rich_help_panel=LIMITS)] = None,
    max_time: Annotated[float | None, Option(metavar="S", help="Set-up aside.", rich_help_panel=LIMITS)] = None,
    command_timeout: Annotated[
        float | None, Option(metavar="S", help="120 by default.", rich_help_panel=LIMITS)
    ] = None,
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
        overrides = options.overrides(
            settings,
            model={"base_url": base_url, "name": model, "api": api},
            sandbox={"kind": sandbox, "platform": platform},
            environment={"image": image, "setup": setup, "python": python, "secrets": secret or None},
            agent={"evidence": evidence, "max_steps": max_steps, "max_tokens": max_tokens, "max_cost": max_cost}
            | {"max_time": max_time, "command_timeout": command_timeout},
        )
        if (repo or issue or out) if resume else (repo is None or issue is None):
            raise InputError("Give a repository and an issue (`ctxagent solve . issue.md`), or --resume DIR alone.")
        if resume:
            config = resumed_config(read_trajectory(resume), config_file, overrides)
        else:
            config = load_config(config_file, overrides)
        is_manual = config.model.name == "manual"
        if is_manual and issue == "-":
            raise InputError("--model manual reads actions from standard input, so the issue cannot come from there.")
        folder = resume or out or new_run_folder()
        delivery = Delivery(apply=apply, branch=branch, pull_request=pr)
        view = LiveView(messages, config.model.secrets, show_steps=not is_manual)
        if resume:
            work = resume_async(resume, config=config, delivery=delivery, on_event=view)
        else:
            source = _issue_source(issue or "")
            work = solve_async(repo or "", source, config=config, out=folder, delivery=delivery, on_event=view)
        try:
            with view:
                result = run_interruptibly(work)
        except Interrupted as interruption:
            if stored := interrupted_result(folder):
                _report(stored, config.model.secrets, as_json)
            else:
                print_failure("Interrupted before the run began.", as_json=as_json)
            raise typer.Exit(interruption.exit_code) from None
        _report(result, config.model.secrets, as_json)
        raise typer.Exit(result.exit_code)


def _issue_source(argument: str) -> str | Path | int:
    if argument == "-":
        return decode_issue(sys.stdin.buffer.read(MAX_ISSUE_BYTES + 1), "Standard input")
    if re.fullmatch(r"#?[0-9]{1,9}", argument) and not os.path.isfile(argument):
        return int(argument.lstrip("#"))
    # A mistyped file name must not be taken for the issue's text.
    names_a_file = re.fullmatch(r"(?!https?://)(\S+\.(md|txt|rst)|[.~]{0,2}/\S+)", argument)
    return Path(argument) if names_a_file or (os.path.exists(argument) and not os.path.isdir(argument)) else argument


def _report(result: Result, secrets: list[str], as_json: bool) -> None:
    if as_json:
        print(redacted_json(result.to_json(), secrets))
    elif result.steps or not result.error:
        Summary(Console(highlight=False), secrets).show(result)
    if result.error:
        print_error(result.error)
