"""Running `solve` or `revise`, and the summary at its end: the patch and the verdict, and what it took."""

import shlex
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

import typer
from rich.table import Table

from ctxagent.agent import Delivery, Result
from ctxagent.agent.best_of.choice import HEADINGS, standings
from ctxagent.agent.delivery.apply import apply_command
from ctxagent.agent.result import interrupted_result
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.cli.output import Printer, describe_usage, print_error, print_failure
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.result import show_patch, show_round, show_status, show_verdict
from ctxagent.cli.running import Interrupted, run_interruptibly
from ctxagent.common.text import counted, redacted_json, shortened, some_of
from ctxagent.sandbox.checkout import is_url
from ctxagent.store.best_of import BestOfRecord
from ctxagent.store.config import Config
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


def run_and_report(
    work: Callable[..., Coroutine[Any, Any, Result]], config: Config, folder: Path, delivery: Delivery, *, as_json: bool
) -> NoReturn:
    """Call `work` with a display as its `on_event`, print its result, and exit with its code."""
    secrets = redactor_for(config).values
    try:
        with ProgressDisplay(secrets, interactive=config.model.name == "manual") as progress:
            result = run_interruptibly(work(on_event=progress))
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
    if result.round:
        show_round(out, result.round, result.patch)
    elif result.patch:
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
        out.field("Applied", "The patch is in your checkout." if result.patch else "Your checkout holds no patch now.")
    elif result.patch and not (result.branch or result.pushed):
        out.field("To apply", apply_command(result) + ("  # in your clone" if is_url(result.repo) else ""))
    if result.branch:
        out.field("Branch", result.branch)
    if result.pushed:
        out.field("Pushed", result.pushed)
    if result.reply:
        out.field("Replied", result.reply)
    elif result.pull_request and not result.error:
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
