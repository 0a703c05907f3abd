"""`ctxagent eval judge`."""

import json
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from ctxagent.agent import Notice
from ctxagent.agent.run_folder import new_run_folder
from ctxagent.cli import options
from ctxagent.cli.judge_options import Mode, judge_config, shown_progress
from ctxagent.cli.live import describe_usage
from ctxagent.cli.running import run_interruptibly
from ctxagent.common.home import state_dir
from ctxagent.common.text import printable
from ctxagent.evals.rewardbench.evaluate import JudgeEvaluation
from ctxagent.evals.rewardbench.lengths import read_lengths
from ctxagent.evals.rewardbench.rows import OFFICIAL
from ctxagent.store.judge_data import Cell, JudgeReport
from ctxagent.store.pair import Split


def judge(
    items: Annotated[
        list[str] | None,
        Argument(metavar="[ITEMS]...", help=f"Folders or files of items. By default {OFFICIAL}, from the Hub."),
    ] = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    api: options.Api = None,
    mode: Mode = None,
    task: Annotated[list[str] | None, Option(metavar="NAME", help="Only this task, like LongQA. Repeatable.")] = None,
    lengths: Annotated[str | None, Option(metavar="LIST", help="Only these lengths, like 4k,8k.")] = None,
    split: Annotated[Split | None, Option(help="Only this split of `judge build`.")] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Of each task, length and form.")] = None,
    one_order: Annotated[bool, Option("--one-order", help="Ask in one shuffled order, as the paper does.")] = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Give it again to resume.", rich_help_panel=options.OUTPUT)
    ] = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Score a judge on Long-RewardBench, or on items from `judge build`, by task and by length.

    Exits 0 whatever the score, 2 on bad input, and 3 if the judge is down.
    """
    arguments = dict(locals())
    with shown_progress(as_json=as_json) as view:
        folder = out.expanduser() if out else state_dir("judging") / new_run_folder().name
        wanted = (items or [OFFICIAL], task or [], read_lengths(lengths) if lengths else [], split, limit, one_order)
        bench = JudgeEvaluation(*wanted, folder, judge_config(arguments), view.event, view.answered)
        if not out:
            view.event(Notice(f"To resume, pass --out {folder}"))
        report = run_interruptibly(bench.run())
    if as_json:
        print(json.dumps(report.model_dump() | {"out": str(folder)}))
    else:
        _show(Console(highlight=False), report, folder)


def _show(console: Console, report: JudgeReport, folder: Path) -> None:
    table = Table(
        "% [95%]", "Items", "Positions", "Chance", "Whole order", "Chance", "Unparsed", box=None, padding=(0, 1, 0, 0)
    )

    def row(name: str, cell: Cell, style: str = "") -> None:
        positions, exact = _rate(cell.accuracy, cell.interval), _rate(cell.exact, cell.exact_interval)
        chance, exact_chance, unparsed = (
            f"{100 * share:.1f}" for share in (cell.chance, cell.exact_chance, cell.unparsed)
        )
        cells = (printable(name), str(cell.items), positions, chance, exact, exact_chance, unparsed)
        table.add_row(*map(Text, cells), style=style)

    row("All", report.overall, "bold")
    groups = {"By form": report.by_form, "Pairs by task": report.by_task, "Pairs by length": report.by_length}
    for title, group in (groups | {"Pairs by author": report.by_models}).items():
        if group:
            table.add_row(title, style="dim")
        for name, cell in group.items():
            row(f" {name}", cell)
    console.print(table)
    counts = f"{report.overall.cut} items were cut to fit, {report.overall.tied} had ties, {report.failed} failed"
    lines = ["", f"{report.model}: {counts}.", describe_usage(report.usage), f"The report and each verdict: {folder}"]
    console.print(Text(printable("\n".join(lines))), soft_wrap=True)


def _rate(value: float, interval: tuple[float, float]) -> str:
    return f"{100 * value:.1f} [{100 * interval[0]:.0f}, {100 * interval[1]:.0f}]"
