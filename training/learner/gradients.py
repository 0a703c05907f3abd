"""Measuring gradients, whole or sharded."""

from collections.abc import Iterable

import torch
from torch.distributed.tensor import DTensor


def gradient_norm(parameters: Iterable[torch.Tensor]) -> float:
    """With sharded parameters, every process must call this."""
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
    return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
