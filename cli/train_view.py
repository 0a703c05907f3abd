"""Showing a training run."""

import time
from pathlib import Path

from rich.console import Console

from ctxagent.cli.live import LiveView
from ctxagent.common.events import Notice
from ctxagent.common.extras import optional
from ctxagent.store.training import StepMetrics, read_metrics
from ctxagent.training.train import TrainResult

_SHOWN = {
    "reward": "reward",
    "rollouts/accuracy": "right answers",
    "rollouts/crashed": "crashed",
    "rollouts/too_long": "too long",
    "selection/accuracy": "selection",
    "selection/margin": "margin",
    "grad_norm": "gradient",
}
_SECONDS_BETWEEN_PLOTS = 120


class TrainView(LiveView):
    def __init__(self, console: Console, secrets: list[str], folder: Path) -> None:
        super().__init__(console, secrets)
        self._folder = folder
        self._plotted = time.monotonic()

    def step(self, step: StepMetrics) -> None:
        names = _SHOWN if step.stage == "rl" else {"loss": "loss", "grad_norm": "gradient"}
        shown = {label: step.values[name] for name, label in names.items() if name in step.values}
        parts = [
            f"{label} {value:.3g}" for label, value in shown.items() if value or label not in ("crashed", "too long")
        ]
        self(Notice(f"{step.stage} step {step.step}/{step.steps}: {', '.join(parts)} ({step.seconds:.0f} s)"))
        if time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS:
            draw_curves(self._folder)
            self._plotted = time.monotonic()


def draw_curves(folder: Path) -> None:
    if steps := read_metrics(folder):
        optional("ctxagent.viewer.plots", "train").plot_curves(steps, folder / "curves.png")


def summary(trained: TrainResult) -> str:
    data = ", ".join(f"{count} {kind}" for kind, count in trained.counts.items() if count)
    if not (memory := trained.memory):
        return f"Trained on {data}. The model and its curves are in {trained.out}\nUse it with: --model {trained.out}"
    parts = {name: getattr(memory, name) for name in ("weights", "optimiser", "gradients", "activations", "sampler")}
    verdict = "It should fit." if memory.needed < memory.available else "It will probably not fit."
    lines = [f"Data: {data}", *(f"  left out: {count} {reason}" for reason, count in trained.left_out.items())]
    lines += [f"{name.capitalize()}: {found}" for name, found in trained.checks.items()]
    lines.append(
        f"Memory: about {memory.needed:.1f} GB for each process, of {memory.available:.0f} GB ({memory.device})"
    )
    lines.append(f"  {', '.join(f'{name} {size:.1f}' for name, size in parts.items() if size)}. {verdict}")
    return "\n".join(lines)
