"""How often each shortcut would pick the supporting context.

Its measures of leaked text are its own, and not the mask's: a mask that missed a kind of leak could not hide it.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ctxagent.evals.probe.question import Question
from ctxagent.evals.statistics import wilson_interval
from ctxagent.store.images import file_digest, read_picture
from ctxagent.store.pair import ImagePair, Pair
from ctxagent.training.pairs.mirroring import MirroredPair
from ctxagent.training.pairs.runs.masking import MASKS, PATCH_MASKED

LIMIT = 0.6
# Pairs are chosen to stay well under the limit, so that training may still drop a few.
_CHOSEN_LIMIT = 0.55
_SHORTEST_LINE, _QUOTED_WORDS = 12, 8
_POSITION_VOTES = {"A": 1, "B": -1, None: 0}
_IDENTIFIER = re.compile(r"[A-Za-z_]\w{2,}")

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
        if isinstance(item, Question):
            votes.setdefault("position", Counter())[_POSITION_VOTES[item.correct]] += 1
            contents.add(hash(item))
            mirrored.add(hash(item))
            continue
        sides, own = _votes_on(item)
        for name, vote in own.items():
            votes.setdefault(name, Counter())[vote] += 1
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


def without_shortcuts(mirrored_pairs: Iterable[MirroredPair], count: int) -> list[Pair]:
    """Take up to `count` pairs, in their order where possible, on which no predictor at all does well."""
    chosen: list[Pair] = []
    totals: Counter[str] = Counter()
    waiting = [(mirrored, _votes(mirrored)) for mirrored in mirrored_pairs]
    for _ in range(2):  # Those that came too early for their slant may fit once there are more.
        left = []
        for mirrored, votes in waiting:
            if len(chosen) >= count:
                return chosen
            allowed = (2 * _CHOSEN_LIMIT - 1) * (len(chosen) + len(mirrored))
            if all(abs(totals[name] + vote) <= allowed for name, vote in votes.items()):
                chosen += mirrored
                totals.update(votes)
            else:
                left.append((mirrored, votes))
        waiting = left
    return chosen


def _votes(pairs: Iterable[Pair]) -> Counter[str]:
    """Count for each measure how often it is larger on the supporting side, less how often it is smaller."""
    votes: Counter[str] = Counter()
    for pair in pairs:
        votes.update(_votes_on(pair)[1])
    return votes


def _votes_on(pair: Pair) -> tuple[list[str], dict[str, int]]:
    """What each side holds, and for each measure 1 if it is larger on the supporting side, -1 if smaller, else 0."""
    sides, measures = _measured(pair)
    votes = {name: (right > wrong) - (right < wrong) for name, (right, wrong) in measures.items()}
    return sides, {"position": _POSITION_VOTES[pair.position], **votes}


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


def _word_overlap(asked: str, context: str) -> float:
    """The cosine of the two sets of words."""
    ours, theirs = (set(re.findall(r"\w+", text.lower())) for text in (asked, context))
    return len(ours & theirs) / math.sqrt(len(ours) * len(theirs) or 1)


def _shared_identifiers(pair: Pair, context: str) -> float:
    return len(set(_IDENTIFIER.findall(pair.answer)) & set(_IDENTIFIER.findall(context)))


def _masks_at_the_fix(pair: Pair, context: str) -> float:
    """Count the masks that stand beside a line which the patch has beside its changes."""
    patch, shown = pair.answer.split("\n"), context.split("\n")
    neighbours = (both for both in (*pairwise(patch), *pairwise(patch[::-1])) if both[0][:1] in ("+", "-"))
    beside = {"".join(line.split()) for _, line in neighbours if line.startswith(" ")} - {""}
    around_masks = (line for mask, line in (*pairwise(shown), *pairwise(shown[::-1])) if PATCH_MASKED in mask)
    return sum("".join(line.split()).endswith(tuple(beside)) for line in around_masks)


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
DIFFICULTY: dict[str, Measure] = {
    "word overlap": lambda pair, context: _word_overlap(f"{pair.query} {pair.answer}", context),
    "the issue alone": lambda pair, context: _word_overlap(pair.query, context),
    "shared identifiers": _shared_identifiers,
    "faulty lines shown": _removed_lines,
    "the mask's place": _masks_at_the_fix,
}
