"""Which task or question each group of rollouts is for. It is fixed by the seed, so a resumed run meets the same."""

import random
from collections.abc import Iterator
from itertools import count
from typing import Literal, NamedTuple

from ctxagent.training.recipe import Recipe


class Group(NamedTuple):
    """`place` is among the tasks, or in the stream of questions."""

    kind: Literal["task", "question"]
    place: int


def schedule(recipe: Recipe, tasks: int) -> list[Group]:
    """Every method meets the tasks in one order. `da-rl` gives an evenly spread share of the groups to questions."""
    share = recipe.selection.rl_share if recipe.train.method == "da-rl" else 0
    order, questions = _task_order(recipe.train.seed, tasks), count()
    return [
        Group("question", next(questions)) if int((n + 1) * share) > int(n * share) else Group("task", next(order))
        for n in range(recipe.train.steps // recipe.rollouts.steps * recipe.rollouts.tasks)
    ]


def _task_order(seed: int, tasks: int) -> Iterator[int]:
    for epoch in count():
        yield from random.Random(f"tasks {seed} {epoch}").sample(range(tasks), tasks)
