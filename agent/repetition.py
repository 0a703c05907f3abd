"""Noticing a model that goes round in circles."""

import re

from ctxagent.store.trajectory import Step

_LONGEST_CYCLE = 4
_VARYING = re.compile(r"\bo\d+\b|\d+\.\d+ ?m?s\b|0x[0-9a-f]+")  # Reply ids, durations and addresses.


def fingerprint(step: Step) -> int:
    """Equal for the same calls with the same results. A command whose output changes is making progress."""
    calls = tuple((call.name, call.arguments) for call in step.turn.calls)
    results = tuple(
        (_VARYING.sub("", reply.shown_output), reply.exit_code, reply.undone or repr(reply.changes))
        for reply in step.replies
    )
    return hash((calls, results))


def repeats(fingerprints: list[int]) -> int:
    """How many times in a row the latest step, or the latest few, have happened."""
    most = 0
    for length in range(1, min(_LONGEST_CYCLE, len(fingerprints)) + 1):
        cycle, times = fingerprints[-length:], 1
        while fingerprints[-(times + 1) * length : -times * length] == cycle:
            times += 1
        most = max(most, times)
    return most
