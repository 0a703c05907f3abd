"""Comparing an output with its record, where some of it cannot come out the same twice."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
# Each is narrow, since whatever it matches can be forged at the cost of a remark. None spans lines.
_VARYING = {
    "addresses": r"\b0x[0-9a-f]{9,16}\b|(?<= id=')\d{9,}",
    "file listings": rf"(?m)^total \d+$|^[-dl][-rwxsStT]{{9}}[.+]? +\d+ \S+ +\S+ +\d+ {_MONTH} +\d+ +[\d:]{{4,5}}",
    "clock times": rf"\b\d{{4}}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?|\b\w{{3}} {_MONTH} +\d+ \d\d:\d\d:\d\d",
    "timings": r"(?<![\d.])(?:\d+m)?\d+\.\d+ ?(?:[mµun]?s|sec|seconds)\b(?: \(\d+:\d\d:\d\d\))?|\b\d+ ?ms\b",
    "temporary names": r"(?<=/tmp/)(?:tmp\.?\w{6,10}|pytest-of-\w+/pytest-\d+)",
    "Python's location": r"""(?<![^\s"'(])/[^\s"'()]*?/lib/python3\.\d+(?=/)""",
    "tool versions": r"(?m)(?<=^platform linux -- Python )3\.[-\w., ]+|(?<=^plugins: )[-\w., ]+",
    "the sandbox's commit": r"[0-9a-f]{7,40}(?= (?:\(HEAD -> main\) )?The repository as the issue found it)",
}
_PATTERNS = {reason: re.compile(pattern) for reason, pattern in _VARYING.items()}
_RULE = re.compile(r"(?m)^={3,}(?= .*…)|(?<=…) ={3,}$")  # pytest centres its last line, timing included.
_LEFT_OUT = re.compile(r"\[\.\.\. [\d,]+ bytes left out \.\.\.\]|The list is cut short\. Use `bash` to search it\.")
_GO_ON = re.compile(r"(lines \d+)-(\d{1,9})( of \d+)( \(go on with start=\d+\))?")
_LONGEST_MASKED_LINE = 2000
_LEAST_KEPT_BYTES = 100  # No window is small enough to leave less of either end.


class Difference(NamedTuple):
    """With no lines, the `reasons` explain all of it."""

    reasons: list[str]
    recorded: list[str]
    replayed: list[str]

    @property
    def is_explained(self) -> bool:
        return not (self.recorded or self.replayed)


def masked(text: str) -> str:
    """The same lines, with what varies replaced by `…`."""
    return "\n".join(map(_masked_line, text.split("\n")))


def reasons_between(recorded: str, replayed: str) -> list[str]:
    return [name for name, found in _PATTERNS.items() if _found(found, recorded) - _found(found, replayed)]


def difference(recorded: str, replayed: str, *, exact: bool = False) -> Difference | None:
    """None if they agree. The record may be cut shorter than the replay, since that depends on the model's window."""
    if recorded == replayed:
        return None
    old, new = _cut_alike(recorded, replayed)
    key = str if exact else _masked_line
    added, missing = _lacking(old, new, key), _lacking(new, old, key)
    if added or missing:
        return Difference([], added, missing)
    reasons = reasons_between("\n".join(old), "\n".join(new))
    if list(map(key, old)) == list(map(key, new)):
        return Difference(reasons, [], []) if reasons else None
    return Difference([], old, new) if exact else Difference([*reasons, "the order of lines"], [], [])


def _masked_line(line: str) -> str:
    if len(line) > _LONGEST_MASKED_LINE:
        return line
    for pattern in _PATTERNS.values():
        line = pattern.sub("…", line)
    return _RULE.sub("=", line)


def _found(pattern: re.Pattern[str], text: str) -> Counter[str]:
    return Counter(hit for line in text.split("\n") for hit in pattern.findall(line[:_LONGEST_MASKED_LINE]))


def _lacking(lines: list[str], others: list[str], key: Callable[[str], str]) -> list[str]:
    available = Counter(map(key, others))
    lacking = []
    for line in lines:
        available[known := key(line)] -= 1
        lacking += [line] if available[known] < 0 else []
    return lacking


def _cut_alike(recorded: str, replayed: str) -> tuple[list[str], list[str]]:
    """The non-blank lines of each. Where the record is cut, the replay loses the same stretch."""
    old, new = ([line for line in text.split("\n") if line.strip()] or [""] for text in (recorded, replayed))
    if (heading := _GO_ON.search(old[0])) and heading[4]:
        old[0], new[0] = (_GO_ON.sub(r"\1\3", line) for line in (old[0], new[0]))
        numbers = ((line, re.match(r"(\d{1,9})\t", line)) for line in new)
        return old, [line for line, number in numbers if not number or int(number[1]) <= int(heading[2])]
    cut = next((index for index, line in enumerate(old) if _LEFT_OUT.fullmatch(line)), None)
    if cut is None:
        return old, new
    head, tail = old[:cut], old[cut + 1 :]
    ends = [head, tail] if old[cut].startswith("[") else [head]
    if any(len("\n".join(end).encode()) < _LEAST_KEPT_BYTES for end in ends):
        return old, new
    # A line at the cut may be part of one. If the replay is cut too, a longer timing may have pushed it out of sight.
    is_cut_too = any(map(_LEFT_OUT.fullmatch, new))
    head = head[:-1] if is_cut_too or head[-1] in replayed else head
    tail = tail[1:] if tail and (is_cut_too or tail[0] in replayed) else tail
    return head + tail, new[: len(head)] + new[len(new) - len(tail) :]
