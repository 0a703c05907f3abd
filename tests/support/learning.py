"""The real trainer on a small random model, with rollouts that a test chooses. As a script, one of two processes."""

import asyncio
import os
import random
import sys
from pathlib import Path

import torch
import transformers

from ctxagent.models.local.sampler import Sampler
from ctxagent.models.tokens import Sampling
from ctxagent.store.config_sources import merge_settings
from ctxagent.store.trajectory import Tokens
from ctxagent.training.data.questions import Asked, SelectionQuestions
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.model import load_trainable
from ctxagent.training.recipe import load_recipe
from ctxagent.training.rl.reward import Reward
from ctxagent.training.rl.rollouts import Rollout
from ctxagent.training.rl.trainer import ContextRLTrainer, SelectionTerm
from ctxagent.training.starting_model import starting_model

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

LETTERS = {"A": [49, 330], "B": [50, 389]}
QUESTIONS = SelectionQuestions(
    [(Asked([1, 100 + n, 200, 300][: 3 + n % 2], "A"), Asked([1, 200, 100 + n], "B")) for n in range(5)], LETTERS
)
SETTINGS = {
    "train": {"steps": 1, "max_grad_norm": 1e6, "learning_rate": 1e-2, "save_steps": 100},
    "rollouts": {"tasks": 2, "group": 2},
    "selection": {"weight": 0.3, "pairs": 3},
    "lora": {"rank": 0},
}


def sampled_rollouts(trainer, numbers):
    """Two turns from the model as it now is, of lengths that differ, around an observation."""

    async def roll_out(sampler, number):
        chance, ids, turns = random.Random(number), [], []
        for turn in range(2):
            context = [chance.randrange(100, 1000) for _ in range(chance.randint(2, 6))]
            answer = await sampler.sample(ids + context, Sampling(chance.randint(2, 5), seed=number * 2 + turn))
            turns.append(Tokens(offset=len(ids), context=context, sampled=answer.ids, logprobs=answer.logprobs))
            ids += context + answer.ids
        return Rollout.from_turns(turns, Reward(chance.random(), {}))

    async def roll_out_all():
        sampler = Sampler(trainer.model, trainer.processing_class)
        return [await roll_out(sampler, number) for number in numbers]

    return asyncio.run(roll_out_all())


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


class Fit(transformers.TrainerCallback):
    """Trains at once. `gradients` are those of each optimiser step, and `rollouts` this process's."""

    def __init__(self, model, out, collect=sampled_rollouts, resume=None, **sections):
        self.recipe = load_recipe("smoke", None, merge_settings({**SETTINGS, "model": {"name": str(model)}}, sections))
        self.gradients, self.rollouts, self.folder = [], [], TrainingFolder(out)
        out.mkdir(exist_ok=True)

        def collect_and_keep(trainer, numbers):
            self.rollouts += (rollouts := collect(trainer, numbers))
            return rollouts

        start, recipe = starting_model(self.recipe), self.recipe
        term = SelectionTerm(QUESTIONS, recipe.selection, 0) if recipe.train.method == "contextrl" else None
        self.model = load_trainable(start, recipe)
        trainer = ContextRLTrainer(self.model, start.tokenizer, recipe, self.folder, collect_and_keep, term)
        trainer.add_callback(self)
        trainer.train(resume_from_checkpoint=resume)
        self.weights = flat(parameter for parameter in self.model.parameters() if parameter.requires_grad)

    def on_pre_optimizer_step(self, *_, **__):
        self.gradients.append(flat(each.grad for each in self.model.parameters() if each.requires_grad))


if __name__ == "__main__":
    model, out = map(Path, sys.argv[1:])
    torch.save(Fit(model, out, launch={"processes": 2}).gradients, out / f"gradients-{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
