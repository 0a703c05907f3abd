"""The real trainer, data and sampler on a small random vision model. As a module, one of two processes."""

import asyncio
import os
import random
import sys
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from ctxagent.store.config_sources import merge_settings
from ctxagent.training.data.load import load_data
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.model import load_trainable, vision_of
from ctxagent.training.recipe import load_recipe
from ctxagent.training.rl.rollouts import RolloutCollector
from ctxagent.training.rl.trainer import ContextRLTrainer, SelectionTerm
from ctxagent.training.starting_model import starting_model
from support.learning import SETTINGS, flat
from support.tasks import save_rows
from support.vision_models import noise

SIZES = [(40, 24), (16, 48), (32, 32), (40, 24)]
VISUAL = {"rollouts": {"kind": "visual"}, "visual": {"reply": "short"}, "model": {"max_reply_tokens": 5}}


def write_pairs(folder, changes=({},) * 4):
    """Each is also a question, whose answer is the number of its supporting image."""
    for number, size in enumerate(SIZES):
        noise(number, size).save(folder / f"{number}.png")
    sides = [{"answer": str(n), "supporting": f"{n}.png", "near_miss": f"{n ^ 1}.png"} for n in range(len(changes))]
    rows = [{"medium": "image", "query": "Which?"} | own | change for own, change in zip(sides, changes, strict=True)]
    return save_rows(folder / "pairs.jsonl", rows)


def prepared(model, pairs, **sections):
    given = {"model": {"name": str(model)}, "data": {"tasks": [str(pairs)], "pairs": [str(pairs)]}}
    recipe = load_recipe(
        "smoke", None, merge_settings(merge_settings(merge_settings(SETTINGS, VISUAL), given), sections)
    )
    start = starting_model(recipe)
    return recipe, start, asyncio.run(load_data(recipe, start.tokenizer, start.images))


class VisualFit(transformers.TrainerCallback):
    """Trains at once. A random model answers nothing, so `reward` goes by the rollout's number."""

    def __init__(self, model, pairs, out, reward=lambda number: random.Random(number).random(), **sections):
        recipe, start, self.data = prepared(model, pairs, **sections)
        self.tokens, self.gradients, self.rollouts, folder = start.images, [], [], TrainingFolder(out)
        self.model = load_trainable(start, recipe)
        vision, collector = vision_of(self.model, start, recipe), RolloutCollector(recipe, self.data, folder)

        def collect(trainer, numbers):
            sampled = zip(collector(trainer, numbers), numbers, strict=True)
            self.rollouts += (rollouts := [replace(each, reward=float(reward(number))) for each, number in sampled])
            return rollouts

        term = SelectionTerm(self.data.questions, recipe.selection, 0, vision)
        trainer = ContextRLTrainer(self.model, start.tokenizer, recipe, folder, collect, term, vision)
        trainer.add_callback(self)
        trainer.train()

    def on_pre_optimizer_step(self, *_, **__):
        self.gradients.append(flat(each.grad for each in self.model.parameters() if each.requires_grad))


if __name__ == "__main__":
    model, pairs, out = map(Path, sys.argv[1:])
    gradients = VisualFit(model, pairs, out, launch={"processes": 2}).gradients
    torch.save(gradients, out / f"gradients-{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
