"""The promotion test: pure functions from paired results to a verdict. Its settings are the section `[gate]`.

A version is better if it passes two tests at the threshold `alpha / nights`:

- The e-value of its wins and losses reaches 1 / threshold. If it is no better on the held-out tasks, Ville's inequality
  makes the chance that this ever happens at most the threshold, however many nights add attempts and look again.
- A sign-flip test over the functions agrees, so that the gain is not that of a few functions. It too holds the
  threshold over all the nights together, as `sign_flips.py` explains.

Each night brings one new version, so the chance of any false promotion among `nights` of them is at most `alpha`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from statistics import NormalDist, fmean, pstdev
from typing import Literal, NamedTuple, Self, TypeVar

from ctxagent.common.records import updated
from ctxagent.evals.statistics import paired_interval, sign_flip_p, wilson_interval
from ctxagent.store.night import Comparison
from ctxagent.store.policy import Measure, Score
from ctxagent.training.nightly.settings import PromotionConfig
from ctxagent.training.nightly.sign_flips import repeated_p

POWER = 0.8
# A candidate that is better on the held-out tasks gets so many times the attempts at the general ones.
CONFIRMING_ATTEMPTS = 3
# The shares of its capital that the e-value bets on each attempt. Small stakes suit small gains.
STAKES = (0.05, 0.1, 0.2, 0.4, 0.8)
# In standard errors. A new best version starts its evidence from nothing, so a lead within the noise is not worth it.
REPLACING_LEAD = 1
LABELS: dict[Measure, str] = {
    "held_out": "the held-out tasks",
    "general": "the general tasks",
    "since_start": "the general tasks, against the start",
    "grounding": "grounding",
    "probe": "the probe",
}
# Differences are rounded to this, which keeps the exact test quick. Rounding is symmetric, so the test stays exact.
_STEPS = 120

V = TypeVar("V")
Look = Mapping[str, tuple[int, int]]
"""A version's wins and losses at each function, from its first night up to one night."""


class Paired(NamedTuple):
    """One item's two mean results, each from 0 to 1. Items of one `unit` are not independent.

    Of the `attempts` that both sides made, the candidate did better in `wins` and worse in `losses`.
    """

    unit: str
    incumbent: Fraction
    candidate: Fraction
    wins: int
    losses: int
    attempts: int

    @classmethod
    def of(cls, unit: str, results: Sequence[tuple[Fraction | bool, Fraction | bool]]) -> Self:
        incumbent, candidate = (_mean([Fraction(each) for each in side]) for side in zip(*results, strict=True))
        wins, losses = sum(b > a for a, b in results), sum(b < a for a, b in results)
        return cls(unit, incumbent, candidate, wins, losses, len(results))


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
        Paired(
            unit,
            _mean([each.incumbent for each in group]),
            _mean([each.candidate for each in group]),
            *_totals(group),
        )
        for unit, group in groups.items()
    ]


def evidence(wins: int, losses: int) -> float:
    """Give the e-value: the mean fortune of gamblers who start with 1, and bet on the candidate at each attempt."""
    logs = (wins * math.log1p(stake) + losses * math.log1p(-stake) for stake in STAKES)
    return fmean(math.exp(min(log, 100)) for log in logs)


def p_worse(wins: int, losses: int) -> float:
    """Give the one-sided p-value of so many more losses than wins, by the normal approximation."""
    return NormalDist().cdf((wins - losses) / math.sqrt(wins + losses or 1))


def lead(differences: Sequence[float]) -> float:
    """Express the mean of some tasks' differences in standard errors."""
    return sum(differences) / (math.hypot(*differences) or 1)


def replaces_best(lead: float, nights: int) -> bool:
    """Whether a candidate takes the place of a best version that so many `nights` have measured.

    Every night gives noise another chance to throw that evidence away, so the nth night gives it an nth of the first's.
    The bar rises slowly, and gains that add up soon pass it.
    """
    return NormalDist().cdf(-lead) * max(nights, 1) <= NormalDist().cdf(-REPLACING_LEAD)


def best_so_far(best: V | None, candidate: V | None, lead: float, nights: int) -> V | None:
    """Choose the version to measure again. Either is None if it is not promising."""
    return candidate if candidate and (not best or replaces_best(lead, nights)) else best


def is_fall(wins: int, losses: int, config: PromotionConfig) -> bool:
    return p_worse(wins, losses) <= _level_of_falls(config)


def falls_behind(lead: float, config: PromotionConfig) -> bool:
    return NormalDist().cdf(lead) <= _level_of_falls(config)


def _level_of_falls(config: PromotionConfig) -> float:
    """The measures share `alpha`, so that chance alone seldom makes a night's training count as a setback."""
    return config.alpha / len(LABELS)


def compare(units: Sequence[Paired], config: PromotionConfig) -> Comparison:
    """Compare the sides on one measure."""
    differences = [Fraction(round((each.candidate - each.incumbent) * _STEPS), _STEPS) for each in units]
    difference = float(_mean([each.candidate - each.incumbent for each in units]))
    wins, losses, attempts = _totals(units)
    return Comparison(
        incumbent=score([each.incumbent for each in units]),
        candidate=score([each.candidate for each in units]),
        difference=difference,
        interval=paired_interval(differences),
        at_least=difference - NormalDist().inv_cdf(0.9) * pstdev(map(float, differences)) / math.sqrt(len(units)),
        p_better=sign_flip_p(differences) / 2 if sum(differences) > 0 else 1,
        p_worse=p_worse(wins, losses),
        is_worse=is_fall(wins, losses, config),
        evidence=evidence(wins, losses),
        attempts=attempts,
    )


def pooled(held_out: Comparison, looks: Sequence[Look], config: PromotionConfig) -> Comparison:
    """Give a comparison the evidence and the p-value of all the nights that have measured its version."""
    tallies = [(sum(wins for wins, _ in look.values()), sum(losses for _, losses in look.values())) for look in looks]

    def suffices(look: int, net_wins: int) -> bool:
        decided = sum(tallies[look])
        return evidence((decided + net_wins) // 2, (decided - net_wins) // 2) * config.threshold >= 1

    net_wins = [{function: wins - losses for function, (wins, losses) in look.items()} for look in looks]
    return updated(held_out, evidence=evidence(*tallies[-1]), p_better=repeated_p(net_wins, suffices, config))


def is_better(held_out: Comparison, config: PromotionConfig) -> bool:
    """Whether a `pooled` comparison passes both tests."""
    return (held_out.evidence or 0) * config.threshold >= 1 and held_out.p_better <= config.threshold


def is_promising(comparisons: Mapping[Measure, Comparison], config: PromotionConfig) -> bool:
    """Whether a version is worth more attempts: it is ahead on the held-out tasks, and worse on nothing.

    The probe gives the same answers every night, so more attempts could never rule out a fall that it leaves open.
    """
    is_ahead = "held_out" in comparisons and comparisons["held_out"].difference > 0
    is_stuck = "probe" in comparisons and comparisons["probe"].at_least < -config.tolerance
    return is_ahead and not is_stuck and not any(each.is_worse for each in comparisons.values())


def assess(comparisons: Mapping[Measure, Comparison], config: PromotionConfig) -> PromotionVerdict:
    """Decide whether the candidate is shown to be better on the held-out tasks, and no worse on the other measures."""
    if worse := [f"{LABELS[name]} ({_points(each)})" for name, each in comparisons.items() if each.is_worse]:
        return PromotionVerdict("worse", f"It is worse on {' and '.join(worse)}.")
    if not (held_out := comparisons.get("held_out")):
        cure = "More tested functions would give some."
        return PromotionVerdict(
            "no_worse", f"There is no held-out task on which it could be shown to be better. {cure}"
        )
    strength = f"evidence {_rounded(held_out.evidence or 0)} where {_rounded(1 / config.threshold)} is needed"
    test = f"{_points(held_out)}, {strength}, p = {held_out.p_better:.2g} against {config.threshold:.2g}"
    if not is_better(held_out, config):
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


def detectable_gain(units: Sequence[Paired], config: PromotionConfig) -> float | None:
    """Estimate the true gain that tonight's test would pass four times in five. None if no gain is large enough.

    It is the normal approximation at tonight's noise, and no less than what so few changed results allow.
    """
    # At z standard errors the best stake wins exp(z^2 / 2), and the mean of all stakes about half of that.
    z = math.sqrt(2 * math.log(2 / config.threshold)) + NormalDist().inv_cdf(POWER)
    if len(units) < config.least_functions:
        return None
    noise = fmean(float(each.candidate - each.incumbent) ** 2 for each in units)
    gain = max(z * math.sqrt(noise / len(units)), z**2 / sum(each.attempts for each in units))
    return gain if gain <= 1 - fmean(each.incumbent for each in units) else None


def _totals(items: Sequence[Paired]) -> tuple[int, int, int]:
    return sum(each.wins for each in items), sum(each.losses for each in items), sum(each.attempts for each in items)


def _mean(values: Sequence[Fraction]) -> Fraction:
    return sum(values, Fraction()) / len(values)


def score(values: Sequence[Fraction]) -> Score:
    return Score(value=fmean(values), interval=wilson_interval(fmean(values), len(values)), items=len(values))


def _points(comparison: Comparison) -> str:
    return f"{comparison.difference * 100:+.1f} points"


def _rounded(evidence: float) -> str:
    return "over a million" if evidence > 1e6 else f"{int(evidence):,}" if evidence >= 1000 else f"{evidence:.3g}"
