"""One training process, as `ctxagent train` starts it. Why it failed is left in the folder for that command."""

import asyncio
import os
import signal
import sys
import traceback
from pathlib import Path

import torch

from ctxagent.store.errors import CtxagentError, explained_os_errors
from ctxagent.store.text import redact, shortened
from ctxagent.training.data import load_data
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.launch import OUT_OF_MEMORY, received_recipe
from ctxagent.training.start import starting_model


def main() -> None:
    recipe, folder = received_recipe(), TrainingFolder(Path(sys.argv[1]))
    # A shell starts background programs with Ctrl-C ignored, and the command passes one on as SIGTERM.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    # cuDNN's attention keeps a graph for each length, and rollouts are of every length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with explained_os_errors():
            from ctxagent.training.learner.stages import learn

            start = starting_model(recipe)
            learn(recipe, start, asyncio.run(load_data(recipe, start.tokenizer, start.images)), folder)
    except KeyboardInterrupt:
        os._exit(130)  # An orderly exit would wait for the other processes.
    except Exception as error:
        traceback.print_exc()
        if not folder.hear("failure"):  # The other processes then fail for want of this one.
            folder.tell("failure", redact(_cause(error), recipe.model.secrets))
        os._exit(1)
    if torch.distributed.is_initialized() and recipe.rollouts.sampler != "colocate":  # vLLM ends it by itself.
        torch.distributed.destroy_process_group()


def _cause(error: Exception) -> str:
    if isinstance(error, CtxagentError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
        return OUT_OF_MEMORY
    if "No space left" in str(error) or "file write failed" in str(error):
        return "The disk is full. Free some space, or lower `rollouts.keep`."
    return f"Training failed with {type(error).__name__}: {shortened(' '.join(str(error).split()), 400)}"


if __name__ == "__main__":
    main()
