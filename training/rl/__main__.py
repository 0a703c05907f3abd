"""One training process, as `ctxagent train` starts it."""

import asyncio
import sys
from pathlib import Path

import torch

from ctxagent.training.data.load import load_data
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.launch import OUT_OF_MEMORY, received_recipe
from ctxagent.training.starting_model import starting_model
from ctxagent.training.worker import reporting_to

_DISK_FULL = "The disk is full. Free some space, or lower `rollouts.keep`."


def main() -> None:
    recipe, folder = received_recipe(), TrainingFolder(Path(sys.argv[1]))
    with reporting_to(folder, recipe.model.secrets, memory=OUT_OF_MEMORY, disk=_DISK_FULL):
        from ctxagent.training.rl.methods import learn

        start = starting_model(recipe)
        learn(recipe, start, asyncio.run(load_data(recipe, start.tokenizer, start.images)), folder)
    if torch.distributed.is_initialized() and recipe.rollouts.sampler != "colocate":  # vLLM ends it by itself.
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
