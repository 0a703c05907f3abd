"""Training curves, laid out for inline SVG, so that they need no plotting library."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ctxagent.store.training import StepMetrics

PANELS = {
    "Reward": {"reward": "reward", "rollouts/resolved": "resolved", "rollouts/right_letter": "right letter"},
    "Answers": {"rollouts/accuracy": "right", "rollouts/format": "in form"},
    "Evidence": {"rollouts/valid_citations": "valid citations", "rollouts/grounding": "grounding"},
    "Selection": {"selection/accuracy": "accuracy", "selection/loss": "loss"},
    "Selection margin": {"selection/margin": "margin"},
    "Gradient norm": {"grad_norm/policy": "policy term", "grad_norm/selection": "selection term, weighted"},
    "Groups without a gradient": {"rollouts/equal_groups": "share"},
    "Bad rollouts": {"rollouts/crashed": "crashed", "rollouts/too_long": "too long", "rollouts/overfit": "overfit"},
}
_MOST_POINTS = 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 350, 8, 140

Series = list[tuple[int, float]]


class Curve(NamedTuple):
    """One series. `dots` and `line` are SVG paths, and `last` is the value at which the line ends."""

    label: str
    dots: str
    line: str
    last: float


class Panel(NamedTuple):
    """One chart. `across` and `up` are its axes' ticks, each a position and its value."""

    title: str
    curves: list[Curve]
    across: list[tuple[float, float]]
    up: list[tuple[float, float]]


class StageCharts(NamedTuple):
    """A stage's main `panels`, and one of the `others` for each metric that those leave out."""

    last: StepMetrics
    panels: list[Panel]
    others: list[Panel]


def stage_charts(steps: Sequence[StepMetrics]) -> Iterator[StageCharts]:
    for stage, last in {step.stage: step for step in steps}.items():
        series: dict[str, Series] = {}
        for step in (step for step in steps if step.stage == stage):
            for name, value in step.values.items():
                if math.isfinite(value):
                    series.setdefault(name, []).append((step.step, value))
        main = PANELS if stage == "rl" else {"Loss": {"loss": "loss"}, "Gradient norm": {"grad_norm": "norm"}}
        chosen = {title: {names[n]: series.pop(n) for n in names if n in series} for title, names in main.items()}
        panels = [_panel(title, curves) for title, curves in chosen.items() if curves]
        yield StageCharts(last, panels, [_panel(name, {"": series[name]}) for name in sorted(series)])


def trailing_means(values: Sequence[float]) -> list[float]:
    """Smooth `values` with a trailing mean over a tenth of the run."""
    span, sums = max(1, len(values) // 10), [0.0, *accumulate(values)]
    return [(sums[end] - sums[max(0, end - span)]) / min(end, span) for end in range(1, len(sums))]


def _panel(title: str, series: dict[str, Series]) -> Panel:
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    low, high = min(values), max(values)
    low = 0 if -high / 50 < low < 0 else low  # A dot just under zero has room, and is not worth another tick.
    up, first, last = _ticks(low, high), min(steps) - 1, max(steps)

    def x(step: float) -> float:
        return float(round(_LEFT + (_RIGHT - _LEFT) * (step - first) / (last - first), 1))

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - up[0]) / (up[-1] - up[0]), 1)

    curves = []
    for label, points in series.items():
        means, stride = trailing_means([value for _, value in points]), math.ceil(len(points) / _MOST_POINTS)
        line = "L".join(f"{x(points[at][0])} {y(means[at])}" for at in range(len(points) - 1, -1, -stride))
        dots = "".join(f"M{x(step)} {y(value)}h0" for step, value in _extremes(points, stride))
        curves.append(Curve(label, dots, f"M{line}h0", means[-1]))
    across = [(x(tick), tick) for tick in _ticks(first, last) if first <= tick <= last and tick == int(tick)]
    return Panel(title, curves, across, [(y(tick), tick) for tick in up])


def _extremes(points: Series, stride: int) -> Iterator[tuple[int, float]]:
    """The lowest and the highest of each stride, so that thinning a long run hides no spike."""
    for start in range(0, len(points), stride):
        ranked = sorted(points[start : start + stride], key=lambda point: point[1])
        yield from dict.fromkeys((ranked[0], ranked[-1]))


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that take in both ends, and differ in their first three digits."""
    least = max(abs(low), abs(high)) / 10
    if high - low <= least:
        low, high = (low - least / 2, high + least / 2) if least > 1e-300 else (0, 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 4.5 >= high - low)
    return [number * step for number in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]
