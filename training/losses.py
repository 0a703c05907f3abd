"""The papers' losses, as pure functions on tensors. Each gives a batch mean."""

import torch
from torch.nn.functional import logsigmoid

__all__ = ["logo_loss", "selection_loss"]


def selection_loss(margin: torch.Tensor, clip: float = 5.0) -> torch.Tensor:
    """ContextRL's (arXiv 2606.17053). `margin`, [B], is the right letter's logit less the wrong one's.

    A margin of 0 gives 0.6931. Past the clip on either side there is no gradient.
    """
    return -logsigmoid(_widened(margin).clamp(-clip, clip)).mean()


def logo_loss(
    win: torch.Tensor, lose: torch.Tensor, beta: float = 2.5, gamma: float = 0.5, alpha: float = 0.05
) -> torch.Tensor:
    """LongRM's (arXiv 2510.06915), on mean token log-probabilities: the winner's, [B], and the losers', [B, V]."""
    win, lose = _widened(win), _widened(lose)
    return (-logsigmoid(beta * (win - lose.mean(-1)) - gamma) - alpha * win).mean()


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
