"""What to train on tonight: what the policy sometimes solves, with some of it from earlier nights."""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

Solved = Mapping[str, tuple[int, int]]
"""Each task's resolved and graded attempts."""

# Where all of a group's rewards are equal GRPO learns nothing, but a few attempts can miss a rare success.
EXPLORED_SHARE = 0.2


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
