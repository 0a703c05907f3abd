"""Comparing an output with its record, where some of it cannot come out the same twice.

Each mask is narrow, since whatever it matches can be forged at the cost of a remark. What no mask knows is left to
`experiment.py`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ctxagent.common.text import REDACTED, SHORTEST_SECRET

MASK = "…"
LONGEST_MASKED_LINE = 2000

# On a line that compares values, a time or a duration is the value under test.
_STATES_A_RESULT = re.compile(
    r"^E  |\b(?:assert|expected|received|actual|got|want)\b(?![-_.])|^\s*(?:left|right):|Error:|[^=]==[^=]|!=",
    re.IGNORECASE,
)
_TEST_TITLE = re.compile(r"\s*[✓✔√✕×✗✖❯↓○] ")  # noqa: RUF001
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_DURATION = r"(?:\d+m ?)?\d+(?:\.\d+)? ?(?:[mµun]?s|sec|seconds)\b"
_ESTIMATE = rf"(?:, estimated {_DURATION})?"  # jest adds it only if the run was quicker than it expected.
_RELEASE = r"[\w.-]+-\d[\w.+]*"

# A mask is a line on which it may apply, and the part of that line which it hides.
_MEASURES = {
    "clock times": [
        (r"", r"\b\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?"),
        (r"", rf"\b(?:\w{{3}} )?{_MONTH} +\d+ \d\d:\d\d(?::\d\d)?"),
        (r"", r"(?<![\w:])\d\d:\d\d:\d\d(?:[.,]\d+)?(?![\w:])"),
    ],
    "timings": [
        (r"", rf"\b(?:in|took) {_DURATION}(?: \(\d+:\d\d:\d\d\))?"),
        (r"^\W*(?:Duration|Time:|Total Test time|(?:real|user|sys)\s)", rf" *\b{_DURATION}{_ESTIMATE}"),
        (r"\bTest +#\d+: |^(?:ok|FAIL)\s|^Test time =|sec\*proc", rf" *\b{_DURATION}"),
        (r"^\S+ (?:setup|call|teardown) ", rf"^{_DURATION}"),
        (r"^\W*duration_ms", r"[\d.]+$"),
    ],
}
_MARKS = {
    "addresses": [(r"", r"\b0x[0-9a-f]{9,16}\b|(?<= id=')\d{9,}")],
    "file listings": [(r"", rf"^total \d+$|^[-dl][-rwxsStT]{{9}}[.+]? +\d+ \S+ +\S+ +\d+ {_MONTH} +\d+ +[\d:]{{4,5}}")],
    "temporary names": [(r"", r"(?<=/tmp/)(?:tmp\.?\w{6,10}|pytest-of-\w+/pytest-\d+(?:/popen-gw\d+)?)")],
    "thread and process ids": [
        (r"^thread '", r"(?<=') \(\d+\)(?= panicked)"),
        (r"", r"(?<=\(node:)\d+|(?<=ThreadId\()\d+|(?<=\[gw)\d+(?=\])|(?<=\b(?i:pid)[ =])\d+"),
    ],
    "the order of tests": [(r"", r" *\[ *\d+%\]|^ *\d+(?=/\d+ Test +#)|(?<=⎯\[)\d+(?=/\d+\]⎯)")],
    "Python's location": [(r"", r"""(?<![^\s"'(])/[^\s"'()]*?/lib/python3\.\d+(?=/)""")],
    "tool versions": [
        (r"^platform linux -- Python ", rf"3\.\d+\.\w+(?:, {_RELEASE})*"),
        (r"^plugins: ", rf"{_RELEASE}(?:, {_RELEASE})*"),
        (r"^ RUN +v\d", r"v\d+\.\d+\.\d+"),
        (r"", r"(?<=/deps/)\w+-[0-9a-f]{16}\b"),
    ],
    "the sandbox's commit": [(r"", r"[0-9a-f]{7,40}(?= (?:\(HEAD -> main\) )?The repository as the issue found it)")],
}
_MASKS = [
    (reason, re.compile(line), re.compile(part))
    for reason, masks in (_MARKS | _MEASURES).items()
    for line, part in masks
]
# Runners put this after a test or a step, and some leave it out when it is short.
_BRACKETED_TIMING = re.compile(rf" \({_DURATION}\)$")
_TRAILING_TIMING = re.compile(rf" {_DURATION}$")
_RULE = re.compile(rf"^={{3,}}(?= .*{MASK})|(?<={MASK}) ={{3,}}$")  # pytest centres its last line, timing included.

LEFT_OUT = re.compile(r"\[\.\.\. [\d,]+ bytes left out \.\.\.\]|The list is cut short\. Use `bash` to search it\.")
GO_ON = re.compile(r"(lines \d+)-(\d{1,9})( of \d+)( \(go on with start=\d+\))?")
# One sign for each test, in the order in which they ended.
_PROGRESS = re.compile(rf"(?:(\S+\.py) )?([.FEsxX]+){MASK}?")
_LEAST_KEPT_BYTES = 100  # No window is small enough to leave less of either end.
Key = Callable[[str], str]


def masked(text: str) -> str:
    """The same lines, with what is known to vary replaced by `…`."""
    return "\n".join(_mask(line)[0] for line in text.split("\n"))


def reasons_between(recorded: str, replayed: str) -> list[str]:
    """The kinds of masked part in which the two texts differ."""
    old, new = (Counter(hit for line in text.split("\n") for hit in _mask(line)[1]) for text in (recorded, replayed))
    return sorted({reason for reason, _ in (old - new) + (new - old)})


def states_a_result(line: str) -> bool:
    """Whether the line compares values or reports an error. A test's title may use the same words."""
    return bool(_STATES_A_RESULT.search(line)) and not _TEST_TITLE.match(line)


def _mask(line: str) -> tuple[str, list[tuple[str, str]]]:
    """The masked line, and each part that was hidden with its kind."""
    hidden: list[tuple[str, str]] = []
    if len(line) > LONGEST_MASKED_LINE:
        return line, hidden

    def hide(reason: str, part: re.Pattern[str], replacement: str) -> None:
        nonlocal line
        hidden.extend((reason, hit) for hit in part.findall(line))
        line = part.sub(replacement, line)

    is_result = states_a_result(line)
    if not is_result:
        hide("timings", _BRACKETED_TIMING, "")
    if _TEST_TITLE.match(line):
        hide("timings", _TRAILING_TIMING, "")
    for reason, context, part in _MASKS:
        if not (is_result and reason in _MEASURES) and context.search(line):
            hide(reason, part, "" if reason == "thread and process ids" else MASK)
    return _RULE.sub("=", line), hidden


class OutputDifference(NamedTuple):
    """With no lines, the `reasons` explain all of it."""

    reasons: list[str]
    recorded: list[str]
    replayed: list[str]

    @property
    def is_explained(self) -> bool:
        return not (self.recorded or self.replayed)


def difference(recorded: str, replayed: str, *, exact: bool = False, key: Key = masked) -> OutputDifference | None:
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
        return OutputDifference([], added, missing)
    if exact:
        return OutputDifference([], old, new)
    reasons = reasons_between("\n".join(old), "\n".join(new))
    if list(map(key, old)) != list(map(key, new)):
        reasons.append("the order of lines")
    return OutputDifference(reasons, [], [])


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
