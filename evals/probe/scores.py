"""From answers to rates. The pair is the unit, since its two orders are not independent."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import fmean

from ctxagent.evals.probe.items import ProbeItem
from ctxagent.evals.statistics import paired_interval, sign_flip_p, wilson_interval
from ctxagent.store.probe import Answer, Difference, Group, ModelScore, Rate

LENGTHS = {f"≤{size}k": size * 1024 for size in (1, 2, 4, 8, 16, 32, 64, 128)}


@dataclass(frozen=True)
class AnsweredItem:
    """An item, with a model's answer to each of its questions."""

    item: ProbeItem
    answers: Sequence[Answer]

    @property
    def fits(self) -> bool:
        return all(answer.choice != "too_long" for answer in self.answers)

    @property
    def accuracy(self) -> Fraction:
        """The share of right answers. An unparsed reply is wrong, and equal logits are half right."""
        asked = zip(self.item.questions, self.answers, strict=True)
        halves = sum(2 * (answer.choice == question.correct) + (answer.choice == "tie") for question, answer in asked)
        return Fraction(halves, 2 * len(self.answers))

    @property
    def margin(self) -> float | None:
        """The right letter's logit less the wrong one's. Over both orders, a liking for one letter cancels."""
        signs = [1 if question.correct == "A" else -1 for question in self.item.questions]
        margins = [sign * a.margin for sign, a in zip(signs, self.answers, strict=True) if a.margin is not None]
        return fmean(margins) if len(margins) == len(signs) else None


def score_model(label: str, results: Sequence[AnsweredItem], first: Sequence[AnsweredItem] | None) -> ModelScore:
    """Rate one model. `first` holds the first model's results on the same items, unless this is the first."""
    read = [result for result in results if result.fits]
    choices = [answer.choice for result in read for answer in result.answers]
    twice = [result for result in read if len(result.answers) == 2]
    margins = [result.margin for result in twice]
    # A margin is unknown where the model was surest, so those that remain would be a biased sample.
    known = [] if None in margins else [margin or 0 for margin in margins]
    letters = list(filter(None, map(_letters, read)))
    chose_a = _rate(fmean(chosen == "A" for chosen, _ in each) for each in letters)
    due_a = _rate(fmean(correct == "A" for _, correct in each) for each in letters)
    return ModelScore(
        **dict(_group(results)),
        model=label,
        method=" and ".join(sorted({answer.method for result in results for answer in result.answers})),
        unparsed=choices.count("unparsed"),
        ties=choices.count("tie"),
        both_orders=_rate(result.accuracy == 1 for result in twice),
        order_free=_rate((margin > 0) + (margin == 0) / 2 for margin in known),
        chose_a=chose_a,
        position_bias=chose_a.value - due_a.value if chose_a and due_a else None,
        mean_margin=fmean(known) if known else None,
        versus_first=_difference(first, results) if first else None,
        by_kind=_grouped(sorted(results, key=lambda result: result.item.kind), lambda item: item.kind),
        by_length=_grouped(sorted(results, key=_by_length), _length),
    )


def _letters(result: AnsweredItem) -> list[tuple[str, str]]:
    """The chosen and the right letter, for each question that got a letter."""
    asked = zip(result.answers, result.item.questions, strict=True)
    return [(answer.choice, question.correct) for answer, question in asked if answer.choice in ("A", "B")]


def _rate(values: Iterable[float | Fraction]) -> Rate | None:
    if not (shares := list(values)):
        return None
    return Rate(value=fmean(shares), interval=wilson_interval(fmean(shares), len(shares)), pairs=len(shares))


def _group(results: Sequence[AnsweredItem]) -> Group:
    accuracies = [result.accuracy for result in results if result.fits]
    return Group(pairs=len(results), too_long=len(results) - len(accuracies), accuracy=_rate(accuracies))


def _grouped(results: Sequence[AnsweredItem], name_of: Callable[[ProbeItem], str]) -> dict[str, Group]:
    groups = defaultdict(list)
    for result in results:
        groups[name_of(result.item)].append(result)
    return {name: _group(members) for name, members in groups.items()}


def _by_length(result: AnsweredItem) -> tuple[bool, int]:
    return bool(result.item.questions[0].images), result.item.tokens


def _length(item: ProbeItem) -> str:
    if item.questions[0].images:
        return "images"
    return next((name for name, most in LENGTHS.items() if item.tokens <= most), ">128k")


def _difference(first: Sequence[AnsweredItem], second: Sequence[AnsweredItem]) -> Difference | None:
    changes = [b.accuracy - a.accuracy for a, b in zip(first, second, strict=True) if a.fits and b.fits]
    if not changes:
        return None
    interval = paired_interval(changes)
    return Difference(value=fmean(changes), interval=interval, pairs=len(changes), p_value=sign_flip_p(changes))
