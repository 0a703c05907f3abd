"""The CPU time to sample and train on a group of eight rollouts, beside the first release, and their gradients.

    git worktree add ../first-release 126419e
    python benchmarks/group_speed.py ../first-release [--prompt-tokens N]

Each rollout is three turns of granite-4.0-350m, on the prompt and the observations of a recorded run. Each release
samples its own group, and both then train on the same one, so that their gradients can be compared.
"""

import argparse
import asyncio
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

MODEL, GROUP = "ibm-granite/granite-4.0-350m", 8
PACKAGES = ("common", "store", "sandbox", "models", "agent", "evals", "training", "viewer", "cli")
# Each name's module in this checkout, and in the first release.
MODULES = {
    "Sampler": ("models.local.sampler", "agent.policies.sampler"),
    "Sampling": ("models.tokens", "agent.policies.token_policy"),
    "Rollout": ("training.rl.rollouts", "training.rollout"),
    "ContextRLTrainer": ("training.rl.trainer", "training.learner.grpo"),
    "load_trainable": ("training.model", "training.learner.model"),
    "starting_model": ("training.starting_model", "training.start"),
    "load_recipe": ("training.recipe", "training.recipe"),
    "TrainingFolder": ("training.folder", "training.folder"),
}


def measure(side: int, prompt_tokens: int, work: Path) -> None:
    """Run one step in this process, with whichever release is on its path."""
    import torch
    import transformers

    api = {name: getattr(importlib.import_module(f"ctxagent.{where[side]}"), name) for name, where in MODULES.items()}
    turns = [json.loads(line) for line in Path(__file__).with_name("recorded_turns.jsonl").read_text().splitlines()[:3]]
    sections = {"train": {"method": "grpo", "steps": 1, "max_grad_norm": 1e6, "save_steps": 100, "max_tokens": 4096}}
    sections |= {"model": {"name": MODEL}, "rollouts": {"tasks": 1, "group": GROUP, "steps": 1}}
    sections["lora"] = {"rank": 8, "layers": 20}  # The two releases' presets differ in these.
    sections["train"]["micro_batch"] = 1
    recipe, clock = api["load_recipe"]("cpu", None, sections), [time.process_time()]
    start = api["starting_model"](recipe)
    model = api["load_trainable"](start, recipe)

    async def roll_out(sampler: Any, number: int) -> dict[str, Any]:
        ids: list[int] = []
        sampled: list[bool] = []
        logprobs: list[float] = []
        for index, turn in enumerate(turns):
            context = turn["context"][-prompt_tokens:]
            answer = await sampler.sample(
                ids + context, api["Sampling"](len(turn["sampled"]), seed=10 * number + index)
            )
            ids += context + answer.ids
            sampled += [False] * len(context) + [True] * len(answer.ids)
            logprobs += [0.0] * len(context) + answer.logprobs
        return {"ids": ids, "sampled": sampled, "logprobs": logprobs}

    async def sample_group() -> list[dict[str, Any]]:
        sampler = api["Sampler"](model, start.tokenizer)
        return await asyncio.gather(*(roll_out(sampler, number) for number in range(GROUP)))

    def collect(*_: object) -> list[Any]:
        clock.append(time.process_time())
        model.eval()
        own = asyncio.run(sample_group())
        model.train()
        clock.append(time.process_time())
        print(f"Sampled {sum(sum(each['sampled']) for each in own)} of {sum(len(each['ids']) for each in own)} tokens.")
        if not (shared := work / "group.json").exists():
            shared.write_text(json.dumps(own))
        return [api["Rollout"](*each.values(), n % 2) for n, each in enumerate(json.loads(shared.read_text()))]

    class Keep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            gradient = torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])
            torch.save((clock[2] - clock[1], time.process_time() - clock[2], gradient), work / f"{side}.pt")

    trainer = api["ContextRLTrainer"](model, start.tokenizer, recipe, api["TrainingFolder"](work), collect, None)
    trainer.add_callback(Keep())
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def compare(first_release: Path, prompt_tokens: int, work: Path) -> None:
    import torch

    for side, checkout in enumerate((Path(__file__).parents[1], first_release)):
        (package := work / f"path-{side}" / "ctxagent").mkdir(parents=True)
        (package / "__init__.py").touch()  # So that the installed package's folders do not show through.
        for folder in filter(Path.is_dir, (checkout.resolve() / name for name in PACKAGES)):
            (package / folder.name).symlink_to(folder)
        env = {"PYTHONPATH": str(package.parent), "OMP_NUM_THREADS": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
        command = [sys.executable, __file__, str(work), f"--prompt-tokens={prompt_tokens}", f"--side={side}"]
        subprocess.run(command, env=os.environ | env, check=True)
    (sampling, training, ours), (old_sampling, old_training, theirs) = (torch.load(work / f"{n}.pt") for n in (0, 1))
    rows = {"Sampling": (old_sampling, sampling), "Training": (old_training, training)}
    for name, (before, now) in (rows | {"Both": (old_sampling + old_training, sampling + training)}).items():
        print(f"{name}: {before:.1f} s in the first release and {now:.1f} s now, a ratio of {before / now:.2f}")
    print(f"The gradients differ by {(ours - theirs).norm() / theirs.norm():.1e} of their norm.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a checkout of the first release")
    parser.add_argument("--prompt-tokens", type=int, default=10_000, help="keep only the last N of the prompt's 1,675")
    parser.add_argument("--side", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side is not None:
        measure(options.side, options.prompt_tokens, options.folder)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            compare(options.folder, options.prompt_tokens, Path(temporary))
