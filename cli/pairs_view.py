"""What mining, review, audit and export show."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.panel import Panel
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ctxagent.agent.events import Event
from ctxagent.cli.options import OUTPUT
from ctxagent.cli.running import messages
from ctxagent.common.events import Notice
from ctxagent.common.files import write_atomically
from ctxagent.common.home import state_dir
from ctxagent.common.text import printable
from ctxagent.evals.importing.record import Skipped
from ctxagent.store.pair import ImagePair, Pair
from ctxagent.training.pairs.audit import LIMIT, Audit
from ctxagent.training.pairs.funnel import Funnel
from ctxagent.training.pairs.saving import SavedPairs

_SECONDS_BETWEEN_LINES = 15

Out = Annotated[Path, typer.Option(metavar="FILE", help="JSON Lines. It is replaced.", rich_help_panel=OUTPUT)]


@contextlib.contextmanager
def shown_progress(first: str = "Looking for runs") -> Iterator[Callable[[str, int, int | None], None]]:
    """A bar on a terminal, and now and then a line in a log."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=messages, transient=True, redirect_stdout=False)
    bar, last_line = progress.add_task(first, total=None), time.monotonic()

    def show(stage: str, done: int, total: int | None) -> None:
        nonlocal last_line
        progress.update(bar, description=stage, completed=done, total=total)
        if not messages.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"{stage}: {done:,}" + (f" of {total:,}" if total else ""))

    with progress if messages.is_terminal else contextlib.nullcontext():
        yield show


def say(text: str, console: Console = messages) -> None:
    console.print(Text(printable(text)), soft_wrap=True)


def show_notice(event: Event) -> None:
    if isinstance(event, Notice):
        say(event.text)


def show_saved(
    saved: SavedPairs, funnel: Funnel, out: Path, status: str, problems: dict[str, list[Skipped]], as_json: bool
) -> NoReturn:
    """`problems` holds `skipped` and `warnings`."""
    show_problems(**problems)
    why = "" if saved.pairs else f"No pairs. {funnel.why_empty()}"
    if as_json:
        result = {"status": status if saved.pairs else "no_pairs", "out": str(out), **vars(saved)}
        result |= {"funnel": funnel.rows(), "explanation": why}
        print(json.dumps(result | {name: [each._asdict() for each in own] for name, own in problems.items()}))
    else:
        console = Console(highlight=False)
        show_funnel(console, funnel)
        wrote = f"Wrote {saved.pairs:,} pairs to {out}, two for each couple."
        say(why or f"{wrote} {describe_splits(saved.splits, saved.evaluation)}", console)
        if saved.uncertain:
            say(f"{saved.uncertain:,} uncertain pairs wait for `ctxagent pairs review {out}`.", console)
    raise typer.Exit(0 if saved.pairs else 1)


def show_problems(skipped: Sequence[Skipped], warnings: Sequence[Skipped]) -> None:
    for label, problems in (("Skipped", skipped), ("Warning for", warnings)):
        for place, reason in problems:
            say(f"{label} {place}: {reason}.")


def show_funnel(console: Console, funnel: Funnel) -> None:
    table = Table("Filter", "Of", box=None, pad_edge=False)
    for heading in ("Dropped", "Left"):
        table.add_column(heading, justify="right")
    for step, (kept, dropped) in funnel.counts.items():
        table.add_row(step.name, step.unit, f"{dropped:,}", f"{kept:,}")
    console.print(table)


def show_audit(console: Console, audit: Audit) -> None:
    table = Table("Predictor", "Right", "95% interval", "Favours", "Ties", "", box=None, pad_edge=False)
    for each in audit.predictors:
        verdict = Text(f"over {LIMIT:.0%}", "bold red") if each.fails else "ok" if each.is_shortcut else "difficulty"
        interval = "{:.0%} to {:.0%}".format(*each.interval)
        table.add_row(each.name, f"{each.accuracy:.1%}", interval, each.favours, f"{each.ties:,}", verdict)
    console.print(table)
    say(
        f"{audit.pairs:,} pairs of {audit.couples:,} couples. {describe_splits(audit.splits, audit.evaluation)}",
        console,
    )
    if audit.duplicates:
        say(f"{audit.duplicates:,} pairs repeat earlier ones. Remove them.", console)
    if shared := audit.in_several_splits:
        things = f"{len(shared):,} tasks, runs or images, such as {shared[0]},"
        say(f"{things} are in several splits. Make their pairs in one go.", console)


def describe_splits(splits: dict[str, int], evaluation: int) -> str:
    text = "Splits: " + ", ".join(f"{count:,} {name}" for name, count in splits.items()) + "." if splits else ""
    return text + (f" {evaluation:,} draw on an evaluation set, which training refuses." if evaluation else "")


def show_couple(console: Console, couple: Sequence[Pair]) -> None:
    """Each context once, after the issue and the patch that it should support."""
    for number, pair in enumerate(couple, 1):
        titles = ("Question", "Answer", "Image") if isinstance(pair, ImagePair) else ("Issue", "Patch", "Run")
        parts = dict(zip(titles, (pair.query, pair.answer, pair.supporting), strict=True))
        parts |= {"Near miss": pair.near_miss} if len(couple) == 1 else {}
        for title, text in parts.items():
            console.print(Panel(Text(printable(text)), title=f"{title} {number}", title_align="left"))
    for number, pair in enumerate(couple, 1):
        say(f"Pair {number}: {pair.verdict}", console)
    if images := [pair for pair in couple if isinstance(pair, ImagePair)]:
        from ctxagent.viewer.contact_sheet import contact_sheet  # Late, since text pairs need no Pillow.

        write_atomically(sheet := state_dir("reviews") / "couple.png", contact_sheet([images]))
        say(f"Both images, side by side: {sheet}", console)
