import math

import pytest
import torch

from ctxagent.training.losses import logo_loss, selection_loss


@pytest.mark.parametrize(("margin", "loss"), [(0, 0.6931), (5, 0.0067), (80, 0.0067), (-5, 5.0067), (-80, 5.0067)])
def test_the_selection_loss_has_the_papers_values(margin, loss):
    assert selection_loss(torch.tensor([margin] * 3, dtype=torch.bfloat16)).item() == pytest.approx(loss, abs=1e-4)


def test_there_is_no_gradient_outside_the_clip():
    margin = torch.tensor([-6.0, 0, 6], requires_grad=True)
    selection_loss(margin).backward()
    assert margin.grad.tolist() == pytest.approx([0, -0.5 / 3, 0])


def test_logo_weighs_the_winner_against_the_mean_loser():
    win, lose = torch.tensor([-1.0, -2.0]), torch.tensor([[-2.0, -4.0], [-1.0, -1.0]])
    expected = (math.log1p(math.exp(-4.5)) + 0.05 + math.log1p(math.exp(3)) + 0.1) / 2
    assert logo_loss(win, lose).item() == pytest.approx(expected)
