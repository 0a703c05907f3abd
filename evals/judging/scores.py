"""An item's marks, and the report. The item is the unit of every interval."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from ctxagent.evals.statistics import wilson_interval
from ctxagent.store.judge_data import Cell
from ctxagent.store.judgement import Opinion


@dataclass(frozen=True)
class Result:
    """The gold order is 0, 1, 2 and so on. `opinions` are one for each order shown, or one for each answer."""

    id: str
    task: str
    length: str
    models: str
    is_pair: bool
    answers: int
    opinions: list[Opinion]

    @property
    def scores(self) -> list[float]:
        return [opinion.score for opinion in self.opinions if opinion.score is not None]

    @property
    def marks(self) -> tuple[float, float]:
        """Position match and exact match. What was not parsed scores 0."""
        if len(self.scores) == self.answers:
            return marks_of_scores(self.scores)
        right = [sum(place == answer for place, answer in enumerate(each.order or [])) for each in self.opinions]
        return fmean(right) / self.answers, fmean(count == self.answers for count in right)


def marks_of_scores(scores: Sequence[float]) -> tuple[float, float]:
    """Ties earn what breaking them at random would, on average."""
    equal = Counter(scores)
    above = [sum(other > score for other in scores) for score in scores]
    can_be_right = [above[place] <= place < above[place] + equal[score] for place, score in enumerate(scores)]
    positions = fmean(can / equal[score] for can, score in zip(can_be_right, scores, strict=True))
    return positions, all(can_be_right) / math.prod(map(math.factorial, equal.values()))


def cell(results: Sequence[Result]) -> Cell:
    accuracy, exact = map(fmean, zip(*(result.marks for result in results), strict=True))
    return Cell(
        items=len(results),
        accuracy=accuracy,
        interval=wilson_interval(accuracy, len(results)),
        chance=fmean(1 / result.answers for result in results),
        exact=exact,
        exact_interval=wilson_interval(exact, len(results)),
        exact_chance=fmean(1 / math.factorial(result.answers) for result in results),
        unparsed=fmean(opinion.outcome == "unparsed" for result in results for opinion in result.opinions),
        tied=sum(len(set(result.scores)) < len(result.scores) for result in results),
        cut=sum(any(opinion.left_out for opinion in result.opinions) for result in results),
    )


def cells(
    results: Sequence[Result], name: Callable[[Result], str], order: Callable[[list[str]], list[str]] = sorted
) -> dict[str, Cell]:
    names = order(list(set(filter(None, map(name, results)))))
    return {each: cell([result for result in results if name(result) == each]) for each in names}
