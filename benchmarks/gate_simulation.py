"""The promotion test on simulated months: how often it promotes an equal candidate, and how soon a better one.

Each function's chance of being fixed is drawn once a month from Beta(0.5, 0.5), so most are nearly always or nearly
never fixed. The splits, the tests and the choice of the best version so far are the real ones, at the default sizes.
"""

import argparse
import math
from dataclasses import dataclass, field
from fractions import Fraction
from statistics import fmean, median

import numpy as np

from ctxagent.evals.statistics import wilson_interval
from ctxagent.store.night import Comparison
from ctxagent.store.policy import Measure
from ctxagent.training.nightly import promotion
from ctxagent.training.nightly.promotion import Paired
from ctxagent.training.nightly.settings import PromotionConfig
from ctxagent.training.nightly.tasks import ENOUGH_FUNCTIONS

NIGHTS, CONFIG = 30, PromotionConfig()
# Whether a version is better depends on the pooled figures alone, so the slow rest can wait until it is.
_BLANK = promotion.compare([Paired.of("", [(False, False)])], CONFIG)
# The gain on the held-out tasks, the share of functions that a candidate draws afresh, and the fall on general tasks.
CASES = {
    "equal": (0, 0, 0),
    "equal on average, different on a fifth of the functions": (0, 0.2, 0),
    "3 points better": (0.03, 0, 0),
    "7 points better": (0.07, 0, 0),
    "3 points better, 8 points worse on the general tasks": (0.03, 0, 0.08),
}


@dataclass
class Policy:
    """`chances` and the `attempts` so far, [attempts, tasks], for each measure."""

    chances: dict[Measure, np.ndarray]
    attempts: dict[Measure, np.ndarray] = field(default_factory=dict)
    can_pass: bool | None = None  # The probe, which gives the same answers every night.

    def first(self, name: Measure, count: int, chance: np.random.Generator) -> np.ndarray:
        """Give the first `count` attempts, making those that are missing."""
        made = self.attempts.get(name, np.empty((0, len(self.chances[name])), bool))
        if len(made) < count:
            made = np.concatenate([made, chance.random((count - len(made), made.shape[1])) < self.chances[name]])
        self.attempts[name] = made
        return made[:count]


class Month:
    def __init__(self, tested: int, chance: np.random.Generator) -> None:
        dev, test, _ = chance.multinomial(tested, [0.15, 0.15, 0.7])
        self.functions = int(min(CONFIG.tasks, dev if dev >= ENOUGH_FUNCTIONS else dev + test))
        self._function_of = np.arange(CONFIG.tasks) % self.functions
        self._chance, self._names = chance, [str(name) for name in chance.integers(1 << 62, size=self.functions)]
        sizes: dict[Measure, int] = {"general": CONFIG.general_tasks, "probe": CONFIG.probe_pairs // 2}
        chances = {name: chance.beta(0.5, 0.5, size) for name, size in sizes.items()}
        for name in ("held_out", "grounding"):
            chances[name] = chance.beta(0.5, 0.5, self.functions)[self._function_of]
        self._incumbent = Policy(chances)

    def run(self, gain: float, differs: float, fall: float) -> tuple[float, float]:
        """Give the night of the first promotion or infinity, and the share of nights that counted as setbacks."""
        best, setbacks = None, []
        for night in range(1, NIGHTS + 1 if self.functions >= CONFIG.least_functions else 0):
            candidate = self._candidate(gain, differs, fall)
            is_better, is_worse, is_ahead = self._measure(candidate)
            if is_better:
                return night, fmean(setbacks or [0])
            ours = candidate.attempts["held_out"].mean(0)
            lead = promotion.lead((ours - best.attempts["held_out"].mean(0)).tolist()) if best else 0
            setbacks.append(is_worse or promotion.falls_behind(lead, CONFIG))
            nights = len(best.attempts["held_out"]) // CONFIG.attempts if best else 0
            if best and not promotion.replaces_best(lead, nights):
                best_is_better, best_is_worse, best_is_ahead = self._measure(best)
                if best_is_better:
                    return night, fmean(setbacks)
                best = best if best_is_ahead and not best_is_worse else None
            best = promotion.best_so_far(best, candidate if is_ahead and not is_worse else None, lead, nights)
        return math.inf, fmean(setbacks or [0])

    def _candidate(self, gain: float, differs: float, fall: float) -> Policy:
        chances, chance = dict(self._incumbent.chances), self._chance
        is_fresh, fresh = chance.random(self.functions) < differs, chance.beta(0.5, 0.5, self.functions)
        own = np.where(is_fresh[self._function_of], fresh[self._function_of], chances["held_out"])
        chances["held_out"] = own + gain * (1 - own) / (1 - own).mean()
        chances["general"] = chances["general"] * (1 - fall / chances["general"].mean())
        return Policy(chances)

    def _measure(self, policy: Policy) -> tuple[bool, bool, bool]:
        """Add a night's attempts, and say whether the policy is better, is worse, and is ahead."""
        tallies = {name: self._add(policy, name, CONFIG.attempts) for name in policy.chances}
        is_worse = any(promotion.is_fall(*tally, CONFIG) for tally in tallies.values())
        wins, losses = tallies["held_out"]
        if policy.can_pass is None:
            policy.can_pass = self._compare(policy, "probe").at_least >= -CONFIG.tolerance
        # The sign-flip test is slow, and cannot promote unless the e-value has reached its bar.
        has_evidence = promotion.evidence(wins, losses) * CONFIG.threshold >= 1
        if not (has_evidence and promotion.is_better(self._pooled(policy, _BLANK), CONFIG)):
            return False, is_worse, wins > losses and policy.can_pass
        self._add(policy, "general", (promotion.CONFIRMING_ATTEMPTS - 1) * CONFIG.attempts)
        guards = {name: self._compare(policy, name) for name in tallies if name != "held_out"}
        held_out = self._pooled(policy, self._compare(policy, "held_out"))
        standing = promotion.assess({"held_out": held_out, **guards}, CONFIG).standing
        return standing == "better", standing == "worse", policy.can_pass

    def _add(self, policy: Policy, name: Measure, count: int) -> tuple[int, int]:
        total = count if name == "probe" else len(policy.attempts.get(name, ())) + count
        theirs, ours = (side.first(name, total, self._chance) for side in (self._incumbent, policy))
        return int((ours > theirs).sum()), int((ours < theirs).sum())

    def _pooled(self, policy: Policy, comparison: Comparison) -> Comparison:
        ours, looks = policy.attempts["held_out"], []
        theirs = self._incumbent.first("held_out", len(ours), self._chance)
        for end in range(CONFIG.attempts, len(ours) + 1, CONFIG.attempts):
            sides = (np.bincount(self._function_of, won[:end].sum(0)) for won in (ours > theirs, ours < theirs))
            looks.append(
                dict(zip(self._names, zip(*(side.astype(int).tolist() for side in sides), strict=True), strict=True))
            )
        return promotion.pooled(comparison, looks, CONFIG)

    def _compare(self, policy: Policy, name: Measure) -> Comparison:
        ours = policy.attempts[name]
        theirs, count = self._incumbent.first(name, len(ours), self._chance), len(ours)
        units = self._function_of if name in ("held_out", "grounding") else range(ours.shape[1])
        sums = (side.sum(0).tolist() for side in (theirs, ours, ours > theirs, ours < theirs))
        items = (
            Paired(str(unit), Fraction(a, count), Fraction(b, count), wins, losses, count)
            for unit, a, b, wins, losses in zip(units, *sums, strict=True)
        )
        return promotion.compare(promotion.by_unit(items), CONFIG)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--months", type=int, default=300, help="for an equal candidate; a third of that for others")
    parser.add_argument("--functions", type=int, nargs="+", default=[60, 1300], help="how many are tested")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="their numbers, from 0")
    arguments = parser.parse_args()
    for tested in arguments.functions:
        for number in arguments.cases:
            (label, case), chance = list(CASES.items())[number], np.random.default_rng([tested, number])
            count = arguments.months // (3 if case[0] else 1)
            nights, setbacks = zip(*(Month(tested, chance).run(*case) for _ in range(count)), strict=True)
            low, high = wilson_interval(rate := fmean(night <= NIGHTS for night in nights), count)
            print(
                f"{tested} functions, {label}: promoted in {rate:.1%} [{low:.1%}, {high:.1%}] of {count} months, "
                f"median night {median(nights)}, setbacks on {fmean(setbacks):.1%} of nights",
                flush=True,
            )


if __name__ == "__main__":
    main()
