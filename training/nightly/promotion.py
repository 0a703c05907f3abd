"""The promotion test: pure functions from paired results to a verdict. Its settings are the section `[gate]`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from statistics import NormalDist, fmean, pstdev
from typing import Literal, NamedTuple

from ctxagent.evals.statistics import paired_interval, sign_flip_p, wilson_interval
from ctxagent.store.night import Comparison
from ctxagent.store.policy import Measure, Score
from ctxagent.training.nightly.settings import PromotionConfig

POWER = 0.8
# A candidate that is better on the held-out tasks gets so many times the attempts at the general ones.
CONFIRMING_ATTEMPTS = 3
LABELS: dict[Measure, str] = {
    "held_out": "the held-out tasks",
    "general": "the general tasks",
    "since_start": "the general tasks, against the start",
    "grounding": "grounding",
    "probe": "the probe",
}
# Differences are rounded to this, which keeps the exact test quick. Rounding is symmetric, so the test stays exact.
_STEPS = 120


class Paired(NamedTuple):
    """One item's two results, each from 0 to 1. Items of one `unit` are not independent."""

    unit: str
    incumbent: Fraction
    candidate: Fraction


class PromotionVerdict(NamedTuple):
    """Only `better` is promoted. The next night trains on from `no_worse`."""

    standing: Literal["better", "no_worse", "worse"]
    reason: str


def by_unit(items: Iterable[Paired]) -> list[Paired]:
    """Average the items of each unit. Bugs in one function rise and fall together, so each function counts once."""
    groups = defaultdict(list)
    for item in items:
        groups[item.unit].append(item)
    return [
        Paired(unit, _mean([each.incumbent for each in group]), _mean([each.candidate for each in group]))
        for unit, group in groups.items()
    ]


def compare(units: Sequence[Paired], config: PromotionConfig) -> Comparison:
    """Compare the sides on one measure. It is worse if the fall is significant, or is past the tolerance."""
    differences = [Fraction(round((each.candidate - each.incumbent) * _STEPS), _STEPS) for each in units]
    total, p = sum(differences), sign_flip_p(differences) / 2
    incumbent, candidate = _score([each.incumbent for each in units]), _score([each.candidate for each in units])
    difference = float(_mean([each.candidate - each.incumbent for each in units]))
    p_better, p_worse = (p if total > 0 else 1), (p if total < 0 else 1)
    return Comparison(
        incumbent=incumbent,
        candidate=candidate,
        difference=difference,
        interval=paired_interval(differences),
        at_least=difference - NormalDist().inv_cdf(0.9) * pstdev(map(float, differences)) / math.sqrt(len(units)),
        p_better=p_better,
        p_worse=p_worse,
        is_worse=p_worse <= config.alpha or difference < -config.tolerance,
    )


def assess(comparisons: Mapping[Measure, Comparison], config: PromotionConfig) -> PromotionVerdict:
    """Decide whether the candidate is shown to be better on the held-out tasks, and no worse on the other measures."""
    if worse := [f"{LABELS[name]} ({_points(each)})" for name, each in comparisons.items() if each.is_worse]:
        return PromotionVerdict("worse", f"It is worse on {' and '.join(worse)}.")
    if not (held_out := comparisons.get("held_out")):
        cure = "More tested functions would give some."
        return PromotionVerdict(
            "no_worse", f"There is no held-out task on which it could be shown to be better. {cure}"
        )
    test = f"{_points(held_out)}, p = {held_out.p_better:.2g} against {config.threshold:.2g}"
    if held_out.p_better > config.threshold:
        return PromotionVerdict("no_worse", f"It is not shown to be better on the held-out tasks ({test}).")
    if missing := [label for name, label in LABELS.items() if name not in {*comparisons, "since_start"}]:
        return PromotionVerdict(
            "no_worse", f"It is better ({test}), but {' and '.join(missing)} could not be measured."
        )
    guards = {name: each for name, each in comparisons.items() if name != "held_out"}
    if doubts := [LABELS[name] for name, each in guards.items() if each.at_least < -config.tolerance]:
        fall = f"a fall of over {config.tolerance * 100:g} points on {' and '.join(doubts)}"
        return PromotionVerdict("no_worse", f"It is better ({test}), but {fall} could not be ruled out.")
    return PromotionVerdict("better", f"It is better on the held-out tasks ({test}), and no worse on the rest.")


def detectable_gain(units: Sequence[Paired], attempts: int, config: PromotionConfig) -> float | None:
    """Estimate the true gain that tonight's test would pass four times in five. None if no gain is large enough.

    It is the normal approximation at tonight's noise, and no less than what so few changed results allow.
    """
    z = NormalDist().inv_cdf(1 - config.threshold) + NormalDist().inv_cdf(POWER)
    if len(units) < config.least_functions:
        return None
    noise = fmean(float(each.candidate - each.incumbent) ** 2 for each in units)
    gain = max(z * math.sqrt(noise / len(units)), z**2 / (attempts * len(units)))
    return gain if gain <= 1 - fmean(each.incumbent for each in units) else None


def _mean(values: Sequence[Fraction]) -> Fraction:
    return sum(values, Fraction()) / len(values)


def _score(values: Sequence[Fraction]) -> Score:
    return Score(value=fmean(values), interval=wilson_interval(fmean(values), len(values)), items=len(values))


def _points(comparison: Comparison) -> str:
    return f"{comparison.difference * 100:+.1f} points"
