"""What the selection term adds to a step, and what the LM head on the last position saves, in one run.

python benchmarks/training_step.py [--preset gpu] [--tokens 32768] [--rounds 3]

Rollouts are random tokens, so that only the trainer is timed. Sampling would add the same time to both methods.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ctxagent.store.training import read_metrics
from ctxagent.training.data.questions import Asked, SelectionQuestions
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.losses import selection_loss
from ctxagent.training.model import load_trainable
from ctxagent.training.recipe import load_recipe
from ctxagent.training.rl.rollouts import Rollout
from ctxagent.training.rl.trainer import ContextRLTrainer, SelectionTerm, selection_margins
from ctxagent.training.starting_model import starting_model

ROLLOUTS = 2
ON_GPU = torch.cuda.is_available()


def clock() -> float:
    """On a CPU, this process's own time, which other programs disturb less."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() if ON_GPU else time.process_time()


def memory(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().split("\n") if line.startswith(field))
    return int(line.split()[1]) * 1024


def measured(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the peak of memory in GB above what was in use before."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    before, began = torch.cuda.memory_allocated() if ON_GPU else memory("VmRSS"), clock()
    work()
    return clock() - began, ((torch.cuda.max_memory_allocated() if ON_GPU else memory("VmHWM")) - before) / 2**30


def main(preset: str, tokens: int, rounds: int) -> None:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    settings = {
        "train": {"steps": rounds + 1, "save_steps": 10_000},
        "rollouts": {"sampler": "local", "tasks": 1, "group": ROLLOUTS, "steps": 1},
        "selection": {"pairs": 1},
    }
    recipe = load_recipe(preset, None, settings)
    start = starting_model(recipe)
    model = load_trainable(start, recipe)
    ids = random.Random(0).choices(range(1000, 9000), k=tokens)
    questions = SelectionQuestions([(asked := Asked(ids, "A"),)], {"A": [50], "B": [51]})
    rollouts = [Rollout(ids, [n % 3 == 1 for n in range(tokens)], [0.0] * tokens, reward) for reward in range(ROLLOUTS)]
    seconds: dict[str, list[float]] = {name: [] for name in ("step", "term", "pair")}
    peaks: list[float] = []

    def pair_alone(keep: int) -> None:
        """The least that a pair's tokens can cost. With `keep` 0, on full logits."""
        with trainer.accelerator.autocast():
            logits = model(input_ids=torch.tensor([ids], device=model.device), logits_to_keep=keep, use_cache=False)
        selection_loss((logits.logits[:, -1, 50] - logits.logits[:, -1, 51]).float() * 0).backward()

    class TimedTerm(SelectionTerm):
        def add_gradient(self, *arguments: Any) -> dict[str, float]:
            seconds["step"].append(clock() - began[-1])
            values: dict[str, float] = {}
            seconds["term"].append(measured(lambda: values.update(SelectionTerm.add_gradient(self, *arguments)))[0])
            seconds["pair"].append(measured(lambda: pair_alone(1))[0])
            return values

    def collect(*_: object) -> list[Rollout]:
        began.append(clock())
        return rollouts

    began: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        term = TimedTerm(questions, recipe.selection, 0)
        trainer = ContextRLTrainer(model, start.tokenizer, recipe, TrainingFolder(Path(folder)), collect, term)
        peaks.append(measured(trainer.train)[1])
        assert len(read_metrics(Path(folder))) == rounds + 1

    steps, terms, pairs = (values[1:] for values in seconds.values())  # The first round warms up.
    ratios = [(step + term - pair) / step for step, term, pair in zip(steps, terms, pairs, strict=True)]
    print(f"{start.base}, {tokens} tokens, {rounds} rounds, on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}")
    print(f"GRPO: {ROLLOUTS * tokens / statistics.median(steps):.0f} tokens a second. Peak: {peaks[0]:.2f} GB")
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"ContextRL less its pair's tokens, over GRPO: {statistics.median(ratios):.3f} ({spread})")
    letters, device = questions.letters, model.device
    last = measured(lambda: selection_loss(selection_margins(model, [asked], letters, device)).backward())
    full = measured(lambda: pair_alone(0))
    print(f"Selection on the last position: {tokens / last[0]:.0f} tokens a second, {last[1]:.2f} GB")
    print(f"On full logits: {full[0] / last[0]:.2f} times the time, and {full[1]:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="gpu" if ON_GPU else "cpu")
    parser.add_argument("--tokens", type=int, default=32_768 if ON_GPU else 256)
    parser.add_argument("--rounds", type=int, default=3 if ON_GPU else 7)
    main(**vars(parser.parse_args()))
