"""A sign-flip test over functions that stays exact when it is repeated night after night.

If a version is no better on functions like the held-out ones, then swapping its results at one function with the
incumbent's, for all nights at once, gives a history that is as likely as the true one. The test puts the true history
among many such flipped ones. Each night it rejects those with the highest net wins, until their share of all histories
reaches what may have been spent by then. So the true history is ever rejected with a chance of at most the threshold.

Two things keep a further look cheap. A history that was rejected before is not paid for again, and one that lacks the
evidence for a promotion is not paid for at all.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ctxagent.common.digests import digest_of_value
from ctxagent.training.nightly.settings import PromotionConfig

# There are so many histories that this number of them may be rejected in all.
REJECTED_HISTORIES = 200
MOST_HISTORIES = 1 << 20
_FUNCTIONS_AT_ONCE = 16


def repeated_p(
    looks: Sequence[Mapping[str, int]], suffices: Callable[[int, int], bool], config: PromotionConfig
) -> float:
    """Give a p-value that may be held against the threshold, whatever the earlier nights' were.

    `looks` has, for each night, the net wins so far at each function. `suffices(look, net_wins)` says whether a
    history has the evidence for a promotion at that look.
    """
    size = min(math.ceil(REJECTED_HISTORIES / config.threshold), MOST_HISTORIES)
    rejected, p = np.zeros(size, bool), 1.0
    for look, sums in enumerate(_net_wins_of_histories(looks, size)):
        # Rejecting the histories from one sum up costs those among them that are not rejected yet.
        lowest, spent = int(sums.min()), int(rejected.sum())
        counts = np.bincount(sums[~rejected] - lowest)
        p_values = (spent + counts[::-1].cumsum()[::-1]) / size / config.share_spent(look)
        p = min(1.0, float(p_values[sums[0] - lowest]))
        within = (lowest + int(place) for place in np.flatnonzero(p_values <= config.threshold))
        rejected |= sums >= next((total for total in within if suffices(look, total)), math.inf)
        if rejected[0]:
            break
    return p


def _net_wins_of_histories(looks: Sequence[Mapping[str, int]], size: int) -> np.ndarray:
    """Sum each history's net wins at each look, as [looks, histories]. Floats multiply faster, and are exact here."""
    functions, flipped = list(looks[-1]), np.zeros((len(looks), size), np.float32)
    nets = np.array([[look.get(function, 0) for function in functions] for look in looks], np.float32)
    for start in range(0, len(functions), _FUNCTIONS_AT_ONCE):
        part = slice(start, start + _FUNCTIONS_AT_ONCE)
        flipped += nets[:, part] @ np.array([_flips(function, size) for function in functions[part]], np.float32)
    return np.asarray(nets.sum(1, keepdims=True) - 2 * flipped, np.int32)


def _flips(function: str, size: int) -> np.ndarray:
    """Draw one bit for each history, the same on every night. The first history is the true one."""
    bits = np.random.default_rng(int(digest_of_value(function, 16), 16)).integers(
        256, size=size // 8 + 1, dtype=np.uint8
    )
    bits[0] &= 0x7F
    return np.unpackbits(bits, count=size)
