"""What citations are measured against: the places that the reference fix changes, and the failure of the bug."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ctxagent.agent.gate.quotes import SHORTEST_QUOTE, ShownLine
from ctxagent.agent.gate.source import Source
from ctxagent.agent.gate.tracker import bare
from ctxagent.agent.proof.paths import is_test
from ctxagent.agent.proof.text_only import runs_no_program
from ctxagent.common.diffs import DiffHunk, read_hunks

# How far a line may stand from its number in the patch, after earlier edits or in a nearby release.
DRIFT = 40

_PROSE = re.compile(r"(^|/)docs?/|\.(md|rst)$|(^|/)(CHANGE|NEWS|HISTORY|AUTHORS)[^/]*$")
_DEFINED = re.compile(r"\b(?:def|function|func|fn)\s+(\w+)")


class OldLine(NamedTuple):
    """A line before the fix. It `is_touched` if the fix replaces or deletes it, or inserts next to it."""

    number: int
    text: str
    is_touched: bool


@dataclass(frozen=True)
class FixPlace:
    """One hunk: the non-blank lines of its old side."""

    path: str
    heading: str
    lines: tuple[OldLine, ...]

    @property
    def touched(self) -> list[OldLine]:
        return [line for line in self.lines if line.is_touched]

    def holds(self, source: Source, index: int) -> bool:
        """Whether the shown line `index` is a touched line, and not the same text somewhere else."""
        return self.path in source.paths_near(index) and any(
            line.is_touched and line.text in source.lines[index].readings and self._is_at(position, source.lines, index)
            for position, line in enumerate(self.lines)
        )

    def is_in_frame(self, path: str, number: int, function: str) -> bool:
        """Whether a traceback's frame is in the code around this place."""
        if path != self.path and not path.endswith(f"/{self.path}"):
            return False
        named = _DEFINED.findall("\n".join([self.heading, *(line.text for line in self.lines)]))
        return function in named or any(abs(number - line.number) <= DRIFT for line in self.touched)

    def _is_at(self, position: int, shown: list[ShownLine], index: int) -> bool:
        line, numbers = self.lines[position], shown[index].numbers
        if line.number in numbers:
            return True
        sides = [
            (self.lines[position + step], shown[index + step])
            for step in (-1, 1)
            if 0 <= position + step < len(self.lines) and 0 <= index + step < len(shown)
        ]
        if any(ours.text in theirs.readings for ours, theirs in sides):
            return True
        if not numbers:
            return sum(line.text in other.readings for other in shown) == 1
        # A search shows a line without its neighbours. A listing that shows other neighbours is of another place.
        is_listing = any(abs(a - b) == 1 for _, theirs in sides for a in theirs.numbers for b in numbers)
        return not is_listing and any(abs(number - line.number) <= DRIFT for number in numbers)


def is_code(path: str) -> bool:
    return not is_test(path) and not _PROSE.search(path)


def places_of(patch: str, *, undone: bool = False) -> list[FixPlace]:
    """Where the patch changes code, or failing that, anything. With `undone`, the fix is to take the patch back."""
    places = [_place(hunk, undone) for hunk in read_hunks(patch)]
    return [place for place in places if is_code(place.path)] or places


def _place(hunk: DiffHunk, undone: bool) -> FixPlace:
    marks = {"+": "-", "-": "+"} if undone else {}
    body = [(marks.get(line[0], line[0]), bare(line[1:])) for line in hunk.lines]
    return FixPlace(hunk.path, hunk.heading, _old_side(body, hunk.new_start if undone else hunk.old_start))


def _old_side(body: list[tuple[str, str]], first_number: int) -> tuple[OldLine, ...]:
    marked, number = [], first_number
    for mark, text in body:
        if text:
            marked.append((mark, number, text))
        number += mark != "+"
    marks = "".join(mark if mark in "+-" else " " for mark, _, _ in marked)
    touched = {index for index, mark in enumerate(marks) if mark == "-"}
    for change in re.finditer(r"[-+]+", marks):
        if "-" not in change[0]:
            for side in (range(change.start() - 1, -1, -1), range(change.end(), len(marked))):
                # A neighbour such as `try:` or `)` says nothing, so the line beyond it counts too.
                telling = next((index for index in side if len(marked[index][2]) >= SHORTEST_QUOTE), None)
                touched.update(side[: side.index(telling) + 1] if telling is not None else side[:1])
    return tuple(OldLine(n, text, index in touched) for index, (mark, n, text) in enumerate(marked) if mark != "+")


_REPORTS_FAILURE = re.compile(r"E\s|>\s|assert\b|self\.assert|[\w.]*(Error|Exception)\b|(FAILED|FAIL|ERROR)\b")
_NAMES_A_TEST = re.compile(r"_{3,} .+ _{3,}$|(FAILED|FAIL|ERROR)\b|\S+::\S+ (FAILED|ERROR)\b")
_FRAME = re.compile(r'(?:File ")?(?P<path>[^"\s]+?)(?:", line |:)(?P<number>\d+)[,:](?: in (?P<function>\S+))?')
_SHORTEST_MESSAGE = 20


@dataclass(frozen=True)
class BugFailure:
    """The bug's failure is that of one of `tests`, one that passes through the fix's code, or one in the issue."""

    places: Sequence[FixPlace]
    tests: Sequence[str]
    issue: str

    def reported_at(self, source: Source, index: int, own_words: str) -> bool:
        """Whether the line reports this failure. Text that the model typed (`own_words`) shows nothing."""
        lines = [line.raw for line in source.lines]
        if not source.command or runs_no_program(source.command) or not _REPORTS_FAILURE.match(lines[index]):
            return False
        message = lines[index].removeprefix("E ").strip()
        if len(message) >= _SHORTEST_MESSAGE and message in self.issue and message.split(": ", 1)[-1] not in own_words:
            return True
        names = {
            name for name in map(_function_of, self.tests) if not re.search(rf"def {re.escape(name)}\b", own_words)
        }
        return any(self._ties(line, names) for line in _report_around(lines, index) if line not in own_words)

    def _ties(self, line: str, test_names: set[str]) -> bool:
        if frame := _FRAME.match(line):
            where = (frame["path"], int(frame["number"][:9]), frame["function"] or "")
            return frame["function"] in test_names or any(place.is_in_frame(*where) for place in self.places)
        return _NAMES_A_TEST.match(line) is not None and not test_names.isdisjoint(re.findall(r"\w+", line))


def _report_around(lines: list[str], index: int) -> list[str]:
    """One test's part of the output."""
    starts = [number for number, line in enumerate(lines) if _NAMES_A_TEST.match(line)]
    start = max((number for number in starts if number <= index), default=0)
    return lines[start : min((number for number in starts if number > index), default=len(lines))]


def _function_of(test: str) -> str:
    """Name a test's function: both `a.py::Case::test_b[1]` and `test_b (a.Case)` give `test_b`."""
    return re.split(r"::|\.", re.split(r"\[| \(", test)[0])[-1]
