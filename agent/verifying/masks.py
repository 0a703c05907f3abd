"""The parts of an output that are known to vary between honest runs.

Each mask is narrow, since whatever it matches can be forged at the cost of a remark. What no mask knows is left to
`experiment.py`.
"""

import re
from collections import Counter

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
        (r"^\W*(?:Duration|Time:|Total Test time|(?:real|user|sys)\s)", rf"(?:, estimated)? *\b{_DURATION}"),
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
