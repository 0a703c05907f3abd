"""The papers' losses, as pure functions on tensors. Each gives a batch mean."""

import torch
from torch.nn.functional import logsigmoid

__all__ = ["logo_loss", "selection_loss"]


def selection_loss(margin: torch.Tensor, clip: float = 5.0) -> torch.Tensor:
    """Compute ContextRL's selection loss (arXiv 2606.17053).

    `margin`, [B], is the right letter's logit less the wrong one's.
    A margin of 0 gives 0.6931. Past the clip on either side there is no gradient.
    """
    return -logsigmoid(_at_least_fp32(margin).clamp(-clip, clip)).mean()


def logo_loss(
    win: torch.Tensor, lose: torch.Tensor, beta: float = 2.5, gamma: float = 0.5, alpha: float = 0.05
) -> torch.Tensor:
    """Compute LongRM's LOGO loss (arXiv 2510.06915).

    `win`, [B], and `lose`, [B, V], are the mean token log-probabilities of the winner and of the losers.
    """
    win, lose = _at_least_fp32(win), _at_least_fp32(lose)
    return (-logsigmoid(beta * (win - lose.mean(-1)) - gamma) - alpha * win).mean()


def _at_least_fp32(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
