"""Selection questions as token ids, and the order in which training meets them."""

import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ctxagent.evals.probe.question import Letter


class Asked(NamedTuple):
    """A selection question's prompt, and the letter of the supporting context."""

    ids: Sequence[int]
    correct: Letter

    @property
    def files(self) -> tuple[Path, ...]:
        return ()


class AskedOfImages(NamedTuple):
    """`ids` are an outline, with a place for each of `files`."""

    ids: Sequence[int]
    correct: Letter
    files: tuple[Path, ...]


@dataclass(frozen=True)
class SelectionQuestions:
    """Each pair in both orders, or in one if it came as a finished question. `letters` are each letter's spellings."""

    pairs: list[tuple[Asked | AskedOfImages, ...]]
    letters: dict[Letter, list[int]]

    def at(self, position: int, seed: int, *, both_orders: bool) -> Asked | AskedOfImages:
        """Return the question at `position` of an endless stream, which a checkpoint therefore need not store.

        Each epoch shuffles the pairs and draws their orders anew. With `both_orders`, each comes twice in a row.
        """
        epoch, place = divmod(position // 2 if both_orders else position, len(self.pairs))
        index, order = _epoch(seed, epoch, len(self.pairs))[place]
        orders = self.pairs[index]
        return orders[(order + position if both_orders else order) % len(orders)]


def compact(ids: list[int]) -> Sequence[int]:
    return array("i", ids)


@lru_cache(maxsize=2)
def _epoch(seed: int, epoch: int, size: int) -> list[tuple[int, int]]:
    chance = random.Random(f"pairs {seed} {epoch}")
    return [(index, chance.randrange(2)) for index in chance.sample(range(size), size)]
