"""Figures as PNG files: a training run's curves, and a probe's accuracy. Importing this needs matplotlib."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ctxagent.common.files import write_atomically
from ctxagent.common.text import printable
from ctxagent.store.probe import Group, ProbeReport, Rate
from ctxagent.store.training import StepMetrics
from ctxagent.viewer.charts import PANELS, trailing_means

# Here all stages share one figure, so the loss of any but `rl` goes by its stage's name.
_PANELS = PANELS | {"Cross-entropy": {"sft": "loss", "letters": "loss"}, "Loss": {"logo": "LOGO", "scalar": "pairwise"}}
_COLUMNS = 3


def plot_curves(steps: Sequence[StepMetrics], path: Path) -> None:
    """Plot single steps as dots, and their trailing means as lines."""
    series: dict[str, list[tuple[int, float]]] = {}
    for step in steps:
        values = step.values if step.stage == "rl" else {step.stage: step.values.get("loss", 0)}
        for name, value in values.items():
            series.setdefault(name, []).append((step.step, value))
    panels = {title: names for title, names in _PANELS.items() if series.keys() & names}
    columns, rows = min(_COLUMNS, len(panels)), -(-len(panels) // _COLUMNS)
    figure = Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
    for place, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=title, xlabel="step")
        for name in (name for name in names if name in series):
            numbers, heights = zip(*series[name], strict=True)
            (line,) = axes.plot(numbers, trailing_means(heights), label=names[name])
            axes.plot(numbers, heights, ".", color=line.get_color(), alpha=0.3)
        axes.locator_params(axis="x", integer=True)
        axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    write_atomically(path, image.getvalue())


_MARKERS = "osD^vPX"  # Colour alone does not tell models apart in print, or for every eye.
_LONGEST_LABEL = 60


def plot_probe(report: ProbeReport) -> bytes:
    """Plot each model's accuracy by kind and by length, and its position bias."""
    # Names are text: `$` in one is no formula, and a letter that the font lacks is no reason to warn.
    with rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings(action="ignore"):
        image = io.BytesIO()
        _figure(report).savefig(image, format="png", dpi=150)
    return image.getvalue()


def _figure(report: ProbeReport) -> Figure:
    models = report.models
    kinds = [{"all": model, **(model.by_kind if len(model.by_kind) > 1 else {})} for model in models]
    lengths = [model.by_length for model in models]
    widths = [min(len(kinds[0]), 12) + 1, len(lengths[0]) * 0.7 + 1.3, 1.5]
    figure = Figure(figsize=(max(8, sum(widths) * 0.9), 4 + 0.2 * len(models)), layout="constrained")
    by_kind, by_length, bias = figure.subplots(1, 3, sharey=True, width_ratios=widths)
    _draw_groups(by_kind, "Accuracy by kind", kinds, joined=False)
    _draw_groups(by_length, "By length (tokens)", lengths, joined=True)
    _draw(bias, "Position bias", ["chose A"], [[model.chose_a] for model in models], joined=False)
    by_kind.set_ylim(-0.03, 1.03)
    by_kind.yaxis.set_major_formatter(PercentFormatter(1))
    labels = [f"{_label(model.model)} ({model.method})" for model in models]
    figure.legend(by_kind.containers, labels, loc="outside lower center", frameon=False)
    figure.suptitle(f"Selection on {report.pairs} pairs, with 95% intervals. The dashed line is chance.")
    return figure


def _draw_groups(axes: Axes, title: str, models: Sequence[dict[str, Group]], *, joined: bool) -> None:
    names = [f"{_label(name)[-16:]}\nn = {group.pairs}" for name, group in models[0].items()]
    _draw(axes, title, names, [[group.accuracy for group in groups.values()] for groups in models], joined=joined)


def _draw(axes: Axes, title: str, names: list[str], models: Sequence[Sequence[Rate | None]], *, joined: bool) -> None:
    """Draw each model's rates with their intervals. A group that a model could not read has no point."""
    for number, rates in enumerate(models):
        shift = 0.6 * ((number + 0.5) / len(models) - 0.5)
        points = [(index + shift, rate) for index, rate in enumerate(rates) if rate]
        below = [max(0, rate.value - rate.interval[0]) for _, rate in points]
        above = [max(0, rate.interval[1] - rate.value) for _, rate in points]
        style = f"C{number % 10}{_MARKERS[number % len(_MARKERS)]}{'-' if joined else ''}"
        values = [rate.value for _, rate in points]
        axes.errorbar([x for x, _ in points], values, [below, above], fmt=style, capsize=2, linewidth=1, markersize=4)
    axes.axhline(0.5, color="grey", linestyle="--", linewidth=0.8, zorder=0)
    axes.set(title=title, xlim=(-0.5, len(names) - 0.5))
    axes.set_xticks(range(len(names)), names)
    axes.grid(axis="y", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _label(name: str) -> str:
    """Shorten a name from its start, since paths differ at their ends."""
    text = " ".join(printable(name).split())
    return text if len(text) <= _LONGEST_LABEL else "…" + text[1 - _LONGEST_LABEL :]
