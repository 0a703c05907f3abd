"""A training run's curves."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ctxagent.store.home import write_atomically
from ctxagent.store.training import StepMetrics
from ctxagent.viewer.charts import PANELS, trailing_means

# Here all stages share one figure, so the loss of any but `rl` goes by its stage's name.
_PANELS = PANELS | {"Cross-entropy": {"sft": "loss", "letters": "loss"}, "Loss": {"logo": "LOGO", "scalar": "pairwise"}}
_COLUMNS = 3


def plot_curves(steps: Sequence[StepMetrics], path: Path) -> None:
    """Dots are single steps, and lines a trailing mean over a tenth of the run."""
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
