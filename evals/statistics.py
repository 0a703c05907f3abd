"""Intervals and tests. The task is the unit throughout, since attempts at one task are not independent."""

import math
from collections.abc import Sequence
from fractions import Fraction

Z = 1.959964  # For 95%.


def wilson_interval(rate: float, tasks: int) -> tuple[float, float]:
    """The 95% interval of a rate. For a mean of several attempts at each task, it errs on the wide side."""
    if not tasks:
        return 0.0, 1.0
    centre = (rate + Z**2 / (2 * tasks)) / (1 + Z**2 / tasks)
    half = Z * math.sqrt(rate * (1 - rate) / tasks + Z**2 / (4 * tasks**2)) / (1 + Z**2 / tasks)
    return max(0.0, centre - half), min(1.0, centre + half)


def pass_at(k: int, attempts: int, resolved: int) -> float:
    """The unbiased estimate of the chance that one of `k` attempts resolves the task."""
    return 1 - math.comb(attempts - resolved, k) / math.comb(attempts, k)


def paired_interval(differences: Sequence[Fraction]) -> tuple[float, float]:
    """Agresti and Min's 95% interval of a mean difference. It holds even when few tasks differ."""
    count = len(differences) + 2
    mean = float(sum(differences)) / count
    variance = (float(sum(difference**2 for difference in differences)) + 1) / count - mean**2
    half = Z * math.sqrt(variance / count)
    return max(-1.0, mean - half), min(1.0, mean + half)


def sign_flip_p(differences: Sequence[Fraction]) -> float:
    """The exact two-sided p-value. With one attempt a task, this is McNemar's exact test."""
    scale = math.lcm(*(difference.denominator for difference in differences))
    steps = [int(difference * scale) for difference in differences if difference]
    if not sum(steps):
        return 1.0
    # The product of (1 + x^size), with its coefficients packed into one integer, counts the ways to each sum.
    width, ways = len(steps) + 1, 1
    for step in steps:
        ways += ways << (abs(step) * width)
    observed = max(sum(step for step in steps if step > 0), -sum(step for step in steps if step < 0))
    at_least = (ways >> (observed * width)) % ((1 << width) - 1)
    return min(1.0, at_least / (1 << (len(steps) - 1)))
