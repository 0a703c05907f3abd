"""Inside one training process. Why it failed is left in the folder, for the command that started it."""

import contextlib
import os
import signal
import traceback
from collections.abc import Iterator

import torch

from ctxagent.common.errors import CtxagentError, explained_os_errors
from ctxagent.common.text import one_line, redact
from ctxagent.training.folder import TrainingFolder


@contextlib.contextmanager
def reporting_to(folder: TrainingFolder, secrets: list[str], *, memory: str, disk: str) -> Iterator[None]:
    """Leave the cause of any failure in `folder`, and exit. `memory` and `disk` are what to say if either runs out."""
    # A shell starts background programs with Ctrl-C ignored, and the command passes one on as SIGTERM.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    # cuDNN's attention keeps a graph for each length, and the sequences are of every length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with explained_os_errors():
            yield
    except KeyboardInterrupt:
        os._exit(130)  # An orderly exit would wait for the other processes.
    except Exception as error:
        traceback.print_exc()
        folder.record_failure(redact(_cause(error, memory, disk), secrets))
        os._exit(1)


def _cause(error: Exception, memory: str, disk: str) -> str:
    if isinstance(error, CtxagentError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
        return memory
    if "No space left" in str(error) or "file write failed" in str(error):
        return disk
    return f"Training failed with {type(error).__name__}: {one_line(error, 400)}"
