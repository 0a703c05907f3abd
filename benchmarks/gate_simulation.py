"""The promotion test on simulated months: how often it promotes an equal candidate, and how soon a better one.

Each function's chance of being fixed is drawn once a month from Beta(0.5, 0.5), so most are nearly always or nearly
never fixed. The held-out set stays the same all month, as in use. The test is the real one.
"""

import argparse
import math
from fractions import Fraction
from statistics import fmean, median

import numpy as np

from ctxagent.evals.statistics import wilson_interval
from ctxagent.training.nightly import promotion
from ctxagent.training.nightly.promotion import Paired
from ctxagent.training.nightly.settings import PromotionConfig

NIGHTS = 30


def chances(count: int, gain: float, differs: bool, chance: np.random.Generator) -> np.ndarray:
    """[count, 2]: the incumbent's and the candidate's. One that `differs` has a fifth of them drawn afresh."""
    own, fresh = chance.beta(0.5, 0.5, (2, count))
    other = np.where(chance.random(count) < 0.2 * differs, fresh, own)
    return np.stack(
        [own, other + 2 * gain * (1 - other if gain > 0 else other)], axis=1
    )  # Half of the room is left on average.


def paired(solved: np.ndarray, attempts: int) -> list[Paired]:
    return [Paired("", Fraction(a, attempts), Fraction(b, attempts)) for a, b in solved.tolist()]


def first_promotion(
    config: PromotionConfig, gain: float, differs: bool, fall: float, chance: np.random.Generator
) -> float:
    """The night, or infinity. `fall` is on the general tasks."""
    sizes = {"general": config.general_tasks, "grounding": config.tasks, "probe": config.probe_pairs // 2}
    guards = {name: chances(size, -fall * (name == "general"), False, chance) for name, size in sizes.items()}
    attempts = config.attempts
    nights = chance.binomial(attempts, chances(config.tasks, gain, differs, chance), (NIGHTS, config.tasks, 2))
    differences = nights[..., 1] - nights[..., 0]
    # Under 2.5 standard errors the exact p-value is several times the threshold, so the night can be passed over.
    for night in np.flatnonzero(differences.sum(1) > 2.5 * np.linalg.norm(differences, axis=1)):
        comparisons = {"held_out": promotion.compare(paired(nights[night], attempts), config)}
        for name, tasks in guards.items():
            tries = attempts * promotion.CONFIRMING_ATTEMPTS if name == "general" else attempts
            comparisons[name] = promotion.compare(paired(chance.binomial(tries, tasks), tries), config)
        if promotion.assess(comparisons, config).standing == "better":
            return night + 1
    return math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--months", type=int, default=5000)
    parser.add_argument("--tasks", type=int, default=PromotionConfig().tasks)
    arguments = parser.parse_args()
    config, chance = PromotionConfig(tasks=arguments.tasks), np.random.default_rng(0)
    for gain, differs, fall in [(0, False, 0), (0, True, 0), (0.03, False, 0), (0.07, False, 0), (0.03, False, 0.08)]:
        count = arguments.months // (10 if gain else 1)
        nights = [first_promotion(config, gain, differs, fall, chance) for _ in range(count)]
        rate = fmean(night <= NIGHTS for night in nights)
        low, high = wilson_interval(rate, count)
        print(
            f"gain {gain:.0%}, fall {fall:.0%}{', different task by task' * differs}: promoted in {rate:.1%} "
            f"[{low:.1%}, {high:.1%}] of {count} months, "
            f"on the first night in {fmean(night == 1 for night in nights):.1%}, "
            f"median night {median(nights)}",
            flush=True,
        )
    solved = chance.binomial(config.attempts, chances(config.tasks, 0, False, chance))
    detectable = promotion.detectable_gain(paired(solved, config.attempts), config.attempts, config)
    print(f"reported detectable gain: {detectable}")


if __name__ == "__main__":
    main()
