"""The promotion gate on simulated months: how often it promotes an equal candidate, and how soon a better one.

Each function's chance of being fixed is drawn once a month from Beta(0.5, 0.5), so most are nearly always or nearly
never fixed. The held-out set stays the same all month, as in use. The gate is the real one.
"""

import argparse
import math
import random
from fractions import Fraction
from statistics import fmean, median

from ctxagent.evals.statistics import wilson_interval
from ctxagent.training.nightly import gate
from ctxagent.training.nightly.gate import Paired
from ctxagent.training.nightly.settings import GateConfig

NIGHTS = 30
Chances = list[tuple[float, float]]


def chances(count: int, gain: float, differs: bool, chance: random.Random) -> Chances:
    """The incumbent's and the candidate's. One that `differs` is better at some functions and worse at others."""
    result = []
    for _ in range(count):
        own = chance.betavariate(0.5, 0.5)
        other = chance.betavariate(0.5, 0.5) if differs and chance.random() < 0.2 else own
        result.append((own, other + 2 * gain * (1 - other)))  # Half of the room is left on average.
    return result


def attempted(tasks: Chances, attempts: int, chance: random.Random) -> list[Paired]:
    shares = [Fraction(solved, attempts) for solved in range(attempts + 1)]
    return [Paired("", *(shares[sum(chance.random() < p for _ in range(attempts))] for p in task)) for task in tasks]


def month(config: GateConfig, gain: float, differs: bool, chance: random.Random) -> tuple[float, float | None]:
    """The first night with a promotion, or infinity; and the first night's detectable gain."""
    sizes = {"general": config.general_tasks, "grounding": config.tasks, "probe": config.probe_pairs // 2}
    held_out, detectable = chances(config.tasks, gain, differs, chance), None
    for night in range(1, NIGHTS + 1):
        units = attempted(held_out, config.attempts, chance)
        detectable = detectable or gate.detectable_gain(units, config.attempts, config)
        if not _is_close(units):
            continue
        comparisons = {"held_out": gate.compare(units, config)}
        for name, size in sizes.items():  # On these the candidate is equal, so they can only hold it back.
            comparisons[name] = gate.compare(
                attempted(chances(size, 0, False, chance), config.attempts, chance), config
            )
        if gate.judge(comparisons, config).standing == "better":
            return night, detectable
    return math.inf, detectable


def _is_close(units: list[Paired]) -> bool:
    """Under two standard errors the exact p-value is far above the threshold, so the night can be passed over."""
    differences = [float(each.candidate) - float(each.incumbent) for each in units]
    return sum(differences) > 2 * math.hypot(*differences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--months", type=int, default=500)
    parser.add_argument("--tasks", type=int, default=GateConfig().tasks)
    arguments = parser.parse_args()
    config = GateConfig(tasks=arguments.tasks)
    for gain, differs in [(0, False), (0, True), (0.03, False), (0.06, False)]:
        count = arguments.months // (5 if gain else 1)
        nights, detectable = zip(*(month(config, gain, differs, random.Random(n)) for n in range(count)), strict=True)
        rate = fmean(night <= NIGHTS for night in nights)
        low, high = wilson_interval(rate, count)
        print(
            f"gain {gain:.0%}{', task by task different' * differs}: promoted in {rate:.1%} [{low:.1%}, {high:.1%}] of "
            f"{count} months, on the first night in {fmean(night == 1 for night in nights):.0%}, median night "
            f"{median(nights)}, reported detectable gain {median(filter(None, detectable)):.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
