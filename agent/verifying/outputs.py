"""Comparing an output with its record, where some of it cannot come out the same twice."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ctxagent.agent.verifying.masks import MASK, masked, reasons_between
from ctxagent.store.text import REDACTED, SHORTEST_SECRET

LEFT_OUT = re.compile(r"\[\.\.\. [\d,]+ bytes left out \.\.\.\]|The list is cut short\. Use `bash` to search it\.")
GO_ON = re.compile(r"(lines \d+)-(\d{1,9})( of \d+)( \(go on with start=\d+\))?")

# One sign for each test, in the order in which they ended.
_PROGRESS = re.compile(rf"(?:(\S+\.py) )?([.FEsxX]+){MASK}?")
_LEAST_KEPT_BYTES = 100  # No window is small enough to leave less of either end.

Key = Callable[[str], str]


class Difference(NamedTuple):
    """With no lines, the `reasons` explain all of it."""

    reasons: list[str]
    recorded: list[str]
    replayed: list[str]

    @property
    def is_explained(self) -> bool:
        return not (self.recorded or self.replayed)


def difference(recorded: str, replayed: str, *, exact: bool = False, key: Key = masked) -> Difference | None:
    """How two outputs differ, or None if they agree. Lines with the same `key` count as the same.

    The record may be cut shorter than the replay, since that depends on the model's window.
    """
    if recorded == replayed:
        return None
    key = str if exact else key
    old, new = _cut_alike(recorded, replayed, key)
    new = _with_same_secrets_hidden(old, new)
    if old == new:
        return None
    added, missing = lacking(old, new, key), lacking(new, old, key)
    if added or missing:
        return Difference([], added, missing)
    if exact:
        return Difference([], old, new)
    reasons = reasons_between("\n".join(old), "\n".join(new))
    if list(map(key, old)) != list(map(key, new)):
        reasons.append("the order of lines")
    return Difference(reasons, [], [])


def same_but_for_secrets(recorded: str, original: str) -> bool:
    """Whether `recorded` is `original`, with some long words hidden. The author's machine knew secrets of its own."""
    first, *others = map(re.escape, f"{recorded}\0".split(REDACTED))
    # Atomic groups keep the time linear, whatever the record holds.
    pattern = first + "".join(rf"(?>\S{{{SHORTEST_SECRET},}}?{text})" for text in others)
    return recorded == original or (bool(others) and re.fullmatch(pattern, f"{original}\0") is not None)


def lines_of(text: str) -> list[str]:
    """The lines that are not blank."""
    return [line for line in text.split("\n") if line.strip()]


def lacking(lines: Iterable[str], others: Iterable[str], key: Key) -> list[str]:
    """Those of `lines` that `others` does not have, or has less often."""
    available = Counter(unit for line in others for unit in _units(key(line)))
    found = []
    for line in lines:
        available.subtract(units := _units(key(line)))
        if any(available[unit] < 0 for unit in units):
            found.append(line)
    return found


def _with_same_secrets_hidden(old: list[str], new: list[str]) -> list[str]:
    """`new`, but with the recorded line wherever the two differ only in which secrets they hide."""
    known, hiding = set(old), [line for line in old if REDACTED in line]

    def as_recorded(line: str) -> str:
        alike = old if REDACTED in line else hiding
        return next((one for one in alike if same_but_for_secrets(one, line) or same_but_for_secrets(line, one)), line)

    return [line if line in known else as_recorded(line) for line in new]


def _units(line: str) -> list[str]:
    """What is counted of a line. A row of progress signs counts sign by sign, as parallel tests shuffle them."""
    if progress := _PROGRESS.fullmatch(line):
        return [f"{progress[1]}\n{sign}" for sign in progress[2]]
    return [line]


def _cut_alike(recorded: str, replayed: str, key: Key) -> tuple[list[str], list[str]]:
    """The non-blank lines of each. Where the record is cut, the replay loses the same stretch."""
    old, new = lines_of(recorded) or [""], lines_of(replayed) or [""]
    if (heading := GO_ON.search(old[0])) and heading[4]:
        old[0], new[0] = (GO_ON.sub(r"\1\3", line) for line in (old[0], new[0]))
        numbers = ((line, re.match(r"(\d{1,9})\t", line)) for line in new)
        return old, [line for line, number in numbers if not number or int(number[1]) <= int(heading[2])]
    cut = next((index for index, line in enumerate(old) if LEFT_OUT.fullmatch(line)), None)
    if cut is None:
        return old, new
    head, tail = old[:cut], old[cut + 1 :]
    ends = [head, tail] if old[cut].startswith("[") else [head]
    if any(len("\n".join(end).encode()) < _LEAST_KEPT_BYTES for end in ends):
        return old, new

    def is_part_of_replay(line: str) -> bool:
        """A line at the cut may be part of a longer one, and may begin or end in half a character."""
        line = line.strip("\ufffd")
        return line in replayed or any(key(line) in key(whole) for whole in new)

    head = head[:-1] if is_part_of_replay(head[-1]) else head
    tail = tail[1:] if tail and is_part_of_replay(tail[0]) else tail
    return head + tail, new[: len(head)] + new[len(new) - len(tail) :]
