"""One training process, as `ctxagent judge train` starts it."""

import asyncio
import sys
from pathlib import Path

import torch

from ctxagent.training.folder import TrainingFolder
from ctxagent.training.judge.examples import load_examples
from ctxagent.training.judge.recipe import JudgeRecipe
from ctxagent.training.launch import received_recipe
from ctxagent.training.starting_model import starting_model
from ctxagent.training.worker import reporting_to

_MEMORY = "Memory ran out. Lower `train.max_tokens`, raise `launch.context_parallel`, or choose a smaller model."

if __name__ == "__main__":
    recipe, folder = received_recipe(JudgeRecipe), TrainingFolder(Path(sys.argv[1]))
    with reporting_to(folder, recipe.model.secrets, memory=_MEMORY, disk="The disk is full. Free some space."):
        from ctxagent.training.judge.trainer import learn

        start = starting_model(recipe.shared())
        learn(recipe, start, asyncio.run(load_examples(recipe, start.tokenizer)).examples, folder)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
