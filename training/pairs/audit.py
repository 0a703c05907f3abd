"""How often each shortcut would pick the supporting context.

Its measures of leaked text are its own, and not the mask's: a mask that missed a kind of leak could not hide it.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ctxagent.evals.probe.question import Question
from ctxagent.evals.statistics import wilson_interval
from ctxagent.store.images import file_digest, read_picture
from ctxagent.store.pair import ImagePair, Pair
from ctxagent.training.pairs.runs.masking import MASKS

LIMIT = 0.6
_SHORTEST_LINE, _QUOTED_WORDS = 12, 8

Measure = Callable[[Pair, str], float]


@dataclass(frozen=True)
class Predictor:
    """How well one measure predicts the label. A tie counts a half.

    `accuracy` is that of the better of "more" and "less", so it is never under a half.
    """

    name: str
    is_shortcut: bool
    accuracy: float
    interval: tuple[float, float]
    favours: str
    ties: int

    @property
    def fails(self) -> bool:
        return self.is_shortcut and self.accuracy > LIMIT


@dataclass(frozen=True)
class Audit:
    """What an audit found. `couples` counts each mirrored pair once, and is the intervals' sample size."""

    pairs: int
    couples: int
    predictors: list[Predictor]
    splits: dict[str, int]
    evaluation: int
    duplicates: int
    in_several_splits: list[str]

    @property
    def passed(self) -> bool:
        return not (self.duplicates or self.in_several_splits or any(each.fails for each in self.predictors))


def audit_pairs(items: Iterable[Pair | Question], progress: Callable[[int], None] = lambda _: None) -> Audit:
    """Measure each shortcut. Of a released row, whose contexts cannot be told apart, only the position is known."""
    votes: dict[str, Counter[int]] = {}
    splits: Counter[str] = Counter()
    splits_of: dict[str, set[str]] = {}
    contents, mirrored, pairs, evaluation = set[int](), set[int](), 0, 0
    for item in items:
        pairs += 1
        progress(pairs)
        letter = item.correct if isinstance(item, Question) else item.position
        votes.setdefault("position", Counter())[{"A": 1, "B": -1, None: 0}[letter]] += 1
        if isinstance(item, Question):
            contents.add(hash(item))
            mirrored.add(hash(item))
            continue
        sides, measures = _measured(item)
        for name, (right, wrong) in measures.items():
            votes.setdefault(name, Counter())[(right > wrong) - (right < wrong)] += 1
        contents.add(hash((item.query, item.answer, *sides)))
        mirrored.add(hash(frozenset(sides)))
        splits[item.split] += 1
        evaluation += item.evaluation
        names = [name for side in (item.supporting_from, item.near_miss_from) for name in (side.task, side.run)]
        for name in filter(None, names + (sides if isinstance(item, ImagePair) else [])):
            splits_of.setdefault(name, set()).add(item.split)
    predictors = [_predictor(name, counts, len(mirrored)) for name, counts in votes.items()]
    shared = sorted(name for name, among in splits_of.items() if len(among) > 1)
    return Audit(pairs, len(mirrored), predictors, dict(splits), evaluation, pairs - len(contents), shared)


def _measured(pair: Pair) -> tuple[list[str], dict[str, tuple[float, float]]]:
    """What each side holds, and each measure of the two. An image is known by its bytes, whatever its name."""
    sides = [pair.supporting, pair.near_miss]
    if not isinstance(pair, ImagePair):
        measures = (SHORTCUTS | DIFFICULTY).items()
        return sides, {name: (measure(pair, sides[0]), measure(pair, sides[1])) for name, measure in measures}
    right, wrong = (_image_traits(Path(side)) for side in sides)
    return [file_digest(side) for side in sides], {name: (right[name], wrong[name]) for name in right}


def _predictor(name: str, votes: Counter[int], sample_size: int) -> Predictor:
    rate = (votes[1] + votes[0] / 2) / votes.total()
    more, less = ("A", "B") if name == "position" else ("more", "less")
    favours = more if votes[1] > votes[-1] else less if votes[1] < votes[-1] else "neither"
    accuracy = max(rate, 1 - rate)
    interval = wilson_interval(accuracy, min(sample_size, votes.total()))
    return Predictor(name, name not in DIFFICULTY, accuracy, interval, favours, votes[0])


def _changed_lines(answer: str, mark: str) -> set[str]:
    lines = (line for line in answer.split("\n") if line.startswith(mark) and not line.startswith(("+++ ", "--- ")))
    return {tight for line in lines if len(tight := "".join(line[1:].split())) >= _SHORTEST_LINE}


def _added_lines(pair: Pair, context: str) -> float:
    """Count the fix's new lines in `context`. One that is part of the line it replaces was there before."""
    text, added = "".join(context.split()), _changed_lines(pair.answer, "+")
    faulty = _changed_lines(pair.answer, "-") - added
    return sum(line in text and not any(line in old for old in faulty) for line in added)


def _removed_lines(pair: Pair, context: str) -> float:
    text = "".join(context.split())
    return sum(line in text for line in _changed_lines(pair.answer, "-"))


def _quoted_query(pair: Pair, context: str) -> float:
    """Count the query's whole lines and runs of words in `context`."""
    words, text = pair.query.split(), " ".join(context.split())
    quotes = {" ".join(words[start : start + _QUOTED_WORDS]) for start in range(len(words) - _QUOTED_WORDS + 1)}
    quotes |= {" ".join(line.split()) for line in pair.query.split("\n") if len(line.split()) > 2}
    return sum(quote in text for quote in quotes if len(quote) >= 2 * _SHORTEST_LINE)


def _word_overlap(pair: Pair, context: str) -> float:
    """The cosine of the two sets of words."""
    asked, shown = (set(re.findall(r"\w+", text.lower())) for text in (f"{pair.query} {pair.answer}", context))
    return len(asked & shown) / math.sqrt(len(asked) * len(shown) or 1)


def _image_traits(path: Path) -> dict[str, float]:
    """Measure what could tell images apart without a look at what they show.

    An edited image tends to be smoother than its original, and so smaller on disk.
    """
    from PIL import ImageFilter, ImageStat  # Late, since text pairs need none of it.

    grey = read_picture(path).convert("L")
    return {
        "file size": path.stat().st_size,
        "pixels": grey.width * grey.height,
        "brightness": ImageStat.Stat(grey).mean[0],
        "sharpness": ImageStat.Stat(grey.filter(ImageFilter.FIND_EDGES)).mean[0],
    }


SHORTCUTS: dict[str, Measure] = {
    "length": lambda _, context: len(context),
    "masks": lambda _, context: sum(map(context.count, MASKS)),
    "leaked patch text": _added_lines,
    "leaked issue text": _quoted_query,
}
DIFFICULTY: dict[str, Measure] = {"word overlap": _word_overlap, "faulty lines shown": _removed_lines}
