"""The number format of weights that are not being trained."""

import os

import torch


def cpu_dtype() -> torch.dtype:
    """bf16 is a choice: it is many times slower on a CPU that lacks it, and results would differ between machines."""
    return torch.bfloat16 if os.environ.get("CTXAGENT_BF16") == "1" else torch.float32


def frozen_dtype() -> torch.dtype:
    """For a model that goes to the GPU if there is one."""
    return torch.bfloat16 if torch.cuda.is_available() else cpu_dtype()
