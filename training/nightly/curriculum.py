"""What to train on tonight: what the policy sometimes solves, with some of it from earlier nights."""

import math
import random
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from ctxagent.evals.tasks.making.search import MIX
from ctxagent.store.task import TaskKind

T = TypeVar("T")

Solved = Mapping[str, tuple[int, int]]
"""Each task's resolved and graded attempts."""

# Where all of a group's rewards are equal GRPO learns nothing, but a few attempts can miss a rare success.
EXPLORED_SHARE = 0.2
# A night has headroom if at least this share of the tasks that it tried are sometimes solved.
LEAST_MIXED_SHARE = 0.1
# A policy that meets a task more often than this in one night learns that task, and little else.
MOST_GROUPS_A_TASK = 8
# A kind keeps a little of its share, or no night would find out that it has become useful.
LEAST_FAVOUR = 0.02


def next_mix(kinds: Collection[TaskKind], nights: Sequence[Solved]) -> dict[TaskKind, float]:
    """Share out tonight's new tasks. A kind counts most if the recent `nights` resolved half of its rollouts.

    At a rate of 20% or 80% it keeps two fifths of its usual weight, and at 5% or 95% a thirtieth.
    """
    weights = {}
    for kind in kinds:
        resolved, graded = (sum(night.get(kind, (0, 0))[part] for night in nights) for part in (0, 1))
        rate = (resolved + 1) / (graded + 2)
        weights[kind] = MIX[kind] * max(LEAST_FAVOUR, (4 * rate * (1 - rate)) ** 2)
    return {kind: weight / sum(weights.values()) for kind, weight in weights.items()}


def lack_of_headroom(tonight: Solved) -> str | None:
    """Say why reinforcement would teach nothing, if too few of tonight's tasks are sometimes solved."""
    mixed, needed = len(sometimes_solved(tonight)), math.ceil(LEAST_MIXED_SHARE * len(tonight))
    if mixed >= needed:
        return None
    always = sum(resolved == graded for resolved, graded in tonight.values())
    never = sum(not resolved for resolved, _ in tonight.values())
    cure = "Add harder tasks with `nightly.task_files`" if always > never else "Name a `nightly.teacher`"
    return (
        f"There is no headroom: the policy always solves {always} of tonight's {len(tonight)} tasks and never solves "
        f"{never}. Training takes {needed} that it sometimes solves, and there are {mixed}. {cure}, or let the next "
        "night try another mix of kinds."
    )


def latest_results(nights: Iterable[Solved]) -> dict[str, tuple[int, int]]:
    """Take each task's result from the last night that graded it, since the policy changes."""
    return {name: result for night in nights for name, result in night.items() if result[1]}


def with_replay(new: Sequence[T], old: Sequence[T], size: int, replay: float, chance: random.Random) -> list[T]:
    """Draw up to `size` items. Old ones get the share `replay` of that, and any room that the new ones leave."""
    from_old = min(len(old), max(round(size * replay), size - len(new))) if replay else 0
    return chance.sample(new, min(len(new), size - from_old)) + chance.sample(old, from_old)


def sometimes_solved(solved: Solved) -> list[str]:
    """List the tasks that some attempts resolved and others did not."""
    return sorted(name for name, (resolved, graded) in solved.items() if 0 < resolved < graded)


def choose_tasks(
    solved: Solved, tonight: Iterable[str], size: int, least: int, replay: float, chance: random.Random
) -> list[str]:
    """Choose at most `size` tasks, and `least` if there are so many. Training goes round a short list again."""
    new, mixed = set(tonight), sometimes_solved(solved)
    room = size - int(size * EXPLORED_SHARE)
    chosen = with_replay([n for n in mixed if n in new], [n for n in mixed if n not in new], room, replay, chance)
    others = sorted(set(solved) - set(mixed))
    chance.shuffle(others)
    others.sort(key=lambda name: (solved[name][0] > 0, name not in new))
    explored = max(int(len(chosen) * EXPLORED_SHARE / (1 - EXPLORED_SHARE)), least - len(chosen))
    return chosen + others[: min(explored, size - len(chosen))]
