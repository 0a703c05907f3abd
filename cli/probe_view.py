"""A probe's progress, and its report as one table."""

import time
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ctxagent.cli.batch_view import BatchView
from ctxagent.common.text import printable
from ctxagent.store.probe import Difference, Group, ProbeReport, Rate

_SECONDS_BETWEEN_LINES = 30


class ProbeView(BatchView):
    """A bar on a terminal, and elsewhere a line now and then."""

    _last_line = 0.0

    def answered(self, label: str, done: int, total: int) -> None:
        self._progress.update(self._bar, completed=done, total=total, description=printable(label))
        is_due = not self._console.is_terminal and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if is_due or done == total:
            self._last_line = time.monotonic()
            self._console.print(Text(printable(f"[{done}/{total}] {label}"), "dim"), soft_wrap=True)


def show_report(console: Console, report: ProbeReport) -> None:
    models = report.models
    columns = (Column(Text(printable(model.model), overflow="fold"), overflow="fold") for model in models)
    table = Table("% [95% interval]", Column("Pairs", justify="right"), *columns, box=None)

    def row(name: str, cells: Iterable[str], pairs: int | str = "", style: str = "") -> None:
        if any(filled := list(cells)):
            table.add_row(Text(printable(name)), str(pairs), *map(Text, filled), style=style)

    def breakdown(title: str, groups: Sequence[dict[str, Group]]) -> None:
        table.add_row(title, style="dim")
        for name, group in groups[0].items():
            row(f"  {name}", (_accuracy(own[name]) for own in groups), group.pairs)

    row("Method", (model.method for model in models))
    row("Accuracy", map(_accuracy, models), report.pairs, "bold")
    row("Less the first's", (_difference(model.versus_first) for model in models))
    row("Right in both orders", (_rate(model.both_orders) for model in models))
    row("Order-free", (_rate(model.order_free) for model in models))
    row("Chose A", (_rate(model.chose_a) for model in models))
    row("Position bias", ("" if m.position_bias is None else f"{100 * m.position_bias:+.1f}" for m in models))
    row("Unparsed replies", (str(model.unparsed) for model in models))
    row("Pairs past the window", (str(model.too_long) for model in models))
    breakdown("By kind", [model.by_kind for model in models])
    breakdown("By estimated tokens", [model.by_length for model in models])
    console.print(table)


def _accuracy(group: Group) -> str:
    if not group.accuracy:
        return "past the window"
    return _rate(group.accuracy) + f" of {group.accuracy.pairs}" * bool(group.too_long)


def _rate(rate: Rate | None) -> str:
    return "{:.1f} [{:.1f}, {:.1f}]".format(*(100 * share for share in (rate.value, *rate.interval))) if rate else ""


def _difference(change: Difference | None) -> str:
    if not change:
        return ""
    value, low, high = (100 * share for share in (change.value, *change.interval))
    return f"{value:+.1f} [{low:+.1f}, {high:+.1f}] p={change.p_value:.2g}"
