"""`ctxagent eval grounding`."""

import json
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from ctxagent.cli import options
from ctxagent.cli.pairs_view import shown_progress
from ctxagent.cli.running import reported_errors, stopped_by_signals, stray_output_to_stderr
from ctxagent.common.errors import InputError
from ctxagent.common.text import printable, shortened
from ctxagent.evals.grounding import report as reports

REFERENCE = "Reference fix"

_ROWS_SHOWN = 20
_COUNTS = ("cited", "valid", "supporting", "related")
_STYLES = {"supporting": "green", "related": "yellow", "invalid": "red"}


def grounding(
    paths: Annotated[
        list[Path], Argument(metavar="RUN...", help="The --out folder of `eval swebench`, or of single runs.")
    ],
    tasks: Annotated[
        str | None, Option(metavar="FILE|DATASET", help="Tasks, as for `eval swebench`.", rich_help_panel=REFERENCE)
    ] = None,
    instance: Annotated[
        str | None, Option(metavar="ID", help="A single run's task, if its issue differs.", rich_help_panel=REFERENCE)
    ] = None,
    patch: Annotated[Path | None, Option(metavar="FILE", help="A unified diff.", rich_help_panel=REFERENCE)] = None,
    as_json: options.Json = False,
) -> None:
    """Score whether runs cited the lines that the reference fix touches, or the failure that they cause.

    Exits 0 whatever the score, and 2 if no run could be scored.
    """
    with (
        reported_errors(as_json=as_json),
        stopped_by_signals("Nothing was changed.", as_json=as_json),
        stray_output_to_stderr(),
        shown_progress() as progress,
    ):
        runs = list(reports.find_runs(paths))
        if patch and len({run.task for run in runs if run.task}) > 1:
            raise InputError("--patch is the fix of one task, and these runs are of several. Give --tasks instead.")
        references = reports.References(patch=patch, tasks=tasks, instance=instance)
        rows, skipped = [], []
        for done, run in enumerate(runs):
            progress("Scoring", done, len(runs))
            try:
                rows.append(reports.score(run, references))
            except InputError as error:
                skipped.append({"path": str(run.path), "reason": str(error)})
        report = reports.summarise(rows, skipped)
    if as_json:
        print(json.dumps(report))
    else:
        _show(Console(highlight=False), report)


def _show(console: Console, report: dict[str, Any]) -> None:
    runs = report["runs"]
    for each in runs[0]["citations"] if len(runs) == 1 else ():
        said = (
            f" {each['reply']} cites {shortened(each['source'], 20)}: {shortened(' '.join(each['text'].split()), 160)}"
        )
        console.print(Text.assemble((f"{each['grade']:<10}", _STYLES.get(each["grade"], "dim")), printable(said)))
    table = Table("Run", *map(str.capitalize, _COUNTS), "Score", box=None)
    for run in sorted(runs, key=lambda run: run["score"])[:_ROWS_SHOWN]:
        name = Text(printable(run["task"] or run["path"]), overflow="fold")
        table.add_row(name, *(str(run[count]) for count in _COUNTS), f"{run['score']:+.2f}")
    if len(runs) > _ROWS_SHOWN:
        table.add_row(f"{len(runs) - _ROWS_SHOWN} more, with higher scores", style="dim")
    if len(runs) > 1:
        table.add_row("All", *(str(report[count]) for count in _COUNTS), f"{report['mean_score']:+.2f}", style="bold")
    console.print(table, "")
    cells = report["table"]
    outcomes = ["resolved", "unresolved", *["not_graded"] * any(row["not_graded"] for row in cells.values())]
    square = Table("", *(outcome.replace("_", " ").capitalize() for outcome in outcomes), box=None)
    for name, row in cells.items():
        square.add_row(name.capitalize(), *(str(row[outcome]) for outcome in outcomes))
    console.print(square, "")
    for each in report["skipped"][:_ROWS_SHOWN]:
        console.print(Text(printable(f"Skipped {each['path']}: {each['reason']}"), "yellow"), soft_wrap=True)
    low, high = report["interval"]
    counts = f"{len(runs)} scored, {len(report['skipped'])} skipped"
    console.print(Text(f"Grounded: {report['grounded_rate']:.1%} [{low:.1%}, {high:.1%}] ({counts})"))
