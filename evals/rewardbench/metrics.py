"""How well an answer matches the gold one, from 0 to 1. These set the order of a built item's answers."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal

Metric = Literal["f1", "rouge", "exact"]

# Chinese and Japanese are written without spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|-?\d+(?:\.\d+)?(?![^\W\u3040-\u9fff])|[^\W\u3040-\u9fff]+")
_ARTICLES = {"a", "an", "the"}


def words(text: str) -> list[str]:
    found = _WORD.findall(re.sub(r"(?<=\d),(?=\d{3})", "", text.lower()))
    return [word for word in found if word not in _ARTICLES] or found


def grade(answer: str, golds: Sequence[str], metric: Metric) -> float:
    return max(_METRICS[metric](words(answer), words(gold)) for gold in golds)


def _f1(answer: list[str], gold: list[str]) -> float:
    return 2 * (Counter(answer) & Counter(gold)).total() / (len(answer) + len(gold) or 1)


def _rouge_l(answer: list[str], gold: list[str]) -> float:
    """The longest common subsequence, by Hyyrö's bit-parallel rows."""
    places: dict[str, int] = {}
    for index, word in enumerate(gold):
        places[word] = places.get(word, 0) | 1 << index
    row = full = (1 << len(gold)) - 1
    for word in answer:
        matches = row & places.get(word, 0)
        row = ((row + matches) | (row - matches)) & full
    return 2 * (len(gold) - row.bit_count()) / (len(answer) + len(gold) or 1)


def _exact(answer: list[str], gold: list[str]) -> float:
    """Whether the answer ends with the gold one, since working may come before it."""
    return float(bool(gold) and answer[-len(gold) :] == gold)


_METRICS: dict[Metric, Callable[[list[str], list[str]], float]] = {"f1": _f1, "rouge": _rouge_l, "exact": _exact}
