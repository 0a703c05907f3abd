"""`ctxagent solve`, and the summary at the end of a run: its patch and verdict, and what it took."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table
from typer import Argument

from ctxagent.agent import Delivery, Result, resume_async, solve_async
from ctxagent.agent.api import resumed_config, stored_run
from ctxagent.agent.best_of.choice import HEADINGS, standings
from ctxagent.agent.delivery.apply import apply_command
from ctxagent.agent.result import interrupted_result
from ctxagent.agent.run_folder import PATCH_NAME, new_run_folder
from ctxagent.cli import options
from ctxagent.cli.options import MODEL, OUTPUT, flag, option
from ctxagent.cli.output import Printer, describe_usage, print_error, print_failure
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.result import show_patch, show_status, show_verdict
from ctxagent.cli.running import Interrupted, reported_errors, run_interruptibly
from ctxagent.common.text import counted, redacted_json, shortened, some_of
from ctxagent.store import InputError, load_config
from ctxagent.store.best_of import BestOfRecord
from ctxagent.store.secrets import redactor_for

# Why a run stopped, and the option that lets it go on.
_STOPS = {
    "steps": ("It reached the step limit.", " --max-steps N"),
    "tokens": ("It reached the token limit.", " --max-tokens N"),
    "cost": ("It reached the cost limit.", " --max-cost DOLLARS"),
    "time": ("It reached the time limit.", " --max-time SECONDS"),
    "window": ("The conversation no longer fits the model's window.", " --model NAME"),
    "repeating": ("The model kept repeating itself.", ""),
    "interrupted": ("It was interrupted.", ""),
    "error": ("It was stopped by an error.", ""),
}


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
    model: Annotated[str | None, option("NAME", "The model, or `manual` to type the actions yourself.", MODEL)] = None,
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
    out: Annotated[Path | None, option("DIR", "The run's folder, for patch.diff and trajectory.jsonl.", OUTPUT)] = None,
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
        is_manual = config.model.name == "manual"
        if is_manual and issue == "-":
            raise InputError("--model manual reads actions from standard input, so the issue cannot come from there.")
        folder = resume or out or new_run_folder()
        delivery = Delivery(apply=apply, branch=branch, pull_request=pr)
        secrets = redactor_for(config).values
        progress = ProgressDisplay(secrets, interactive=is_manual)
        if resume:
            work = resume_async(resume, config=config, delivery=delivery, on_event=progress)
        else:
            source = options.issue_source(issue or "")
            work = solve_async(
                repo or "", source, attach=attach or (), config=config, out=folder, delivery=delivery, on_event=progress
            )
        try:
            with progress:
                result = run_interruptibly(work)
        except Interrupted as interruption:
            _report_interruption(folder, delivery, secrets, as_json)
            raise typer.Exit(interruption.exit_code) from None
        _report(result, delivery, secrets, as_json)
        raise typer.Exit(result.exit_code)


def _report_interruption(folder: Path, delivery: Delivery, secrets: list[str], as_json: bool) -> None:
    if stored := interrupted_result(folder):
        _report(stored, delivery, secrets, as_json)
    elif (patch := folder / PATCH_NAME).is_file():
        print_failure(f"Interrupted outside a run. The last patch is kept in {patch}.", as_json=as_json)
    else:
        print_failure("Interrupted before the run began.", as_json=as_json)


def _report(result: Result, delivery: Delivery, secrets: list[str], as_json: bool) -> None:
    if as_json:
        print(redacted_json(result.to_json(), secrets))
    elif result.steps or not result.error:
        _show_summary(Printer(secrets), result, delivery)
    if result.error:
        print_error(result.error)


def _show_summary(out: Printer, result: Result, delivery: Delivery) -> None:
    if result.patch:
        show_patch(out, result)
    if result.summary:
        out.field("Summary", result.summary)
    if result.patch:
        show_verdict(out, result.verdict, result.proof, result.kind)
    if result.best_of and result.best_of.decided_by:
        _show_best_of(out, result.best_of)
    counts = [counted(result.steps, "step"), counted(len(result.refusals), "refusal")]
    totals = ", ".join(filter(None, [*counts, describe_usage(result.usage), f"{result.seconds:.0f} s"]))
    show_status(out, result, totals)
    if result.stop_reason in _STOPS:
        why, cure = _STOPS[result.stop_reason]
        undelivered = [] if result.applied or result.branch else delivery.options
        out.field(
            "Stopped", f"{why} To go on: ctxagent solve --resume {shlex.join([str(result.out), *undelivered])}{cure}"
        )
    for reason in dict.fromkeys(file.reason for file in result.left_out):
        paths = [file.path for file in result.left_out if file.reason == reason]
        out.field("Left out", f"{some_of(paths)}: {reason}.")
    if result.images_left_out:
        out.field("Left out", f"The model was not shown these images: {', '.join(result.images_left_out)}")
    out.field("Run", str(result.out))
    if result.applied:
        out.field("Applied", "The patch is in your checkout.")
    elif result.patch and not result.branch:
        out.field("To apply", apply_command(result))
    if result.branch:
        out.field("Branch", result.branch)
    if result.pull_request:
        out.field("Opened", result.pull_request)


def _show_best_of(out: Printer, record: BestOfRecord) -> None:
    out.line()
    table = Table(*HEADINGS, box=None, pad_edge=False)
    for entry, row in zip(record.entries, standings(record), strict=True):
        table.add_row(*row, style="bold" if entry.attempt == record.winner else "")
    out.console.print(table)
    out.field("Winner", record.reason)
    if judge := record.judge:
        for text in filter(None, [judge.explanations.get(record.winner or 0), judge.problem]):
            out.field("Judge", shortened(" ".join(text.split()), 600))
