"""`ctxagent train`, and the display of a training run."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Annotated

from ctxagent.cli import options
from ctxagent.cli.options import MODEL, OUTPUT, flag, option
from ctxagent.cli.progress import ProgressDisplay
from ctxagent.cli.running import Interrupted, fail, reported_errors, run_interruptibly
from ctxagent.common.extras import optional
from ctxagent.common.home import home
from ctxagent.common.text import printable
from ctxagent.store.training import StepMetrics, read_metrics
from ctxagent.training import train as training
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.presets import preset_names
from ctxagent.training.recipe import Method, load_recipe
from ctxagent.training.train import TrainResult

DATA = "Data"

_RL_METRICS = {
    "reward": "reward",
    "rollouts/accuracy": "right answers",
    "rollouts/crashed": "crashed",
    "rollouts/too_long": "too long",
    "selection/accuracy": "selection",
    "selection/margin": "margin",
    "grad_norm": "gradient",
}
_SUPERVISED_METRICS = {"loss": "loss", "grad_norm": "gradient"}
_HIDDEN_WHEN_ZERO = {"rollouts/crashed", "rollouts/too_long"}
_SECONDS_BETWEEN_PLOTS = 120


def train(
    preset: Annotated[str | None, option("NAME", f"One of {', '.join(preset_names())}.")] = None,
    method: Annotated[
        Method | None, option(None, "The training method: `contextrl`, unless the preset says otherwise.")
    ] = None,
    model: Annotated[str | None, option("NAME", "A Hugging Face name or a folder to start from.", MODEL)] = None,
    base_url: Annotated[str | None, option("URL", "Sample rollouts from this running vLLM.", MODEL)] = None,
    tasks: Annotated[
        list[str] | None, option("FILE|DATASET", "Tasks or visual questions to sample rollouts on. Repeatable.", DATA)
    ] = None,
    pairs: Annotated[
        list[str] | None, option("FILE|DATASET", "Contrastive pairs for the selection loss. Repeatable.", DATA)
    ] = None,
    runs: Annotated[list[str] | None, option("DIR", "Graded batches, for `sft`. Repeatable.", DATA)] = None,
    allow_evaluation: Annotated[
        bool, flag("--allow-evaluation", "Train on data from an evaluation set too.", DATA)
    ] = False,
    steps: Annotated[int | None, option("N", "Train for N optimiser steps.")] = None,
    seed: Annotated[int | None, option("N", "The random seed. By default 0.")] = None,
    sandbox: options.Sandbox = None,
    ray: Annotated[str | None, option("ADDRESS", "Run sandboxes on this Ray cluster.", options.SANDBOX)] = None,
    dry_run: Annotated[
        bool, flag("--dry-run", "Check the data, the sandbox and the server, and estimate memory.")
    ] = False,
    out: Annotated[
        Path | None, option("DIR", "The folder that becomes the model. Give it again to resume.", OUTPUT)
    ] = None,
    as_json: options.Json = False,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Fine-tune the agent's policy: with GRPO and the selection loss, or with one of the baselines.

    Exits 0 when the model is written, 2 on bad input, and 3 when training, the sandbox or the server fails.
    """
    with reported_errors(as_json=as_json):
        overrides = options.overrides(
            settings,
            train={"method": method, "steps": steps, "seed": seed},
            model={"name": model, "base_url": base_url},
            data={"tasks": tasks, "pairs": pairs, "runs": runs, "allow_evaluation": allow_evaluation or None},
            rollouts={"ray": ray, "sampler": "server" if base_url else None},
            sandbox={"kind": sandbox},
        )
        recipe = load_recipe(preset, config_file, overrides)
        folder = out or home() / "training" / f"{time.strftime('%Y%m%d-%H%M%S')}-{recipe.train.method}"
        try:
            with ProgressDisplay(recipe.model.secrets) as progress:
                on_step = StepReporter(progress, folder.expanduser())
                trained = run_interruptibly(training.train(recipe, folder, progress, on_step, dry_run=dry_run))
        except Interrupted as interruption:
            fail(
                f"Interrupted. {TrainingFolder(folder.expanduser()).resume_hint()}",
                interruption.exit_code,
                as_json=as_json,
            )
        if not dry_run:
            draw_curves(trained.out)
    print(json.dumps(dataclasses.asdict(trained), default=str) if as_json else printable(_summary(trained)))


class StepReporter:
    """Prints a line for each training step, and redraws the curves in `folder` now and then."""

    def __init__(self, progress: ProgressDisplay, folder: Path) -> None:
        self._progress = progress
        self._folder = folder
        self._plotted = time.monotonic()

    def __call__(self, step: StepMetrics) -> None:
        labels = _RL_METRICS if step.stage == "rl" else _SUPERVISED_METRICS
        values = [
            f"{label} {step.values[name]:.3g}"
            for name, label in labels.items()
            if name in step.values and (step.values[name] or name not in _HIDDEN_WHEN_ZERO)
        ]
        self._progress.line(f"{step.stage} step {step.step}/{step.steps}: {', '.join(values)} ({step.seconds:.0f} s)")
        self._progress.count("Training", step.step, step.steps)
        if time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS:
            draw_curves(self._folder)
            self._plotted = time.monotonic()


def draw_curves(folder: Path) -> None:
    if steps := read_metrics(folder):
        optional("ctxagent.viewer.plots", "train").plot_curves(steps, folder / "curves.png")


def _summary(trained: TrainResult) -> str:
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
