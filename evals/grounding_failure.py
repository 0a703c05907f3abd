"""Whether a line of output reports the failure that the bug causes, as opposed to any failure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ctxagent.agent.gate.source import Source
from ctxagent.agent.proof.text_only import runs_no_program
from ctxagent.evals.grounding_fix import Place

_REPORTS_FAILURE = re.compile(r"E\s|>\s|assert\b|self\.assert|[\w.]*(Error|Exception)\b|(FAILED|FAIL|ERROR)\b")
_NAMES_A_TEST = re.compile(r"_{3,} .+ _{3,}$|(FAILED|FAIL|ERROR)\b|\S+::\S+ (FAILED|ERROR)\b")
_FRAME = re.compile(r'(?:File ")?(?P<path>[^"\s]+?)(?:", line |:)(?P<number>\d+)[,:](?: in (?P<function>\S+))?')
_SHORTEST_MESSAGE = 20


@dataclass(frozen=True)
class Failure:
    """The bug's failure is that of one of `tests`, one that passes through the fix's code, or one in the issue."""

    places: Sequence[Place]
    tests: Sequence[str]
    issue: str

    def reported_at(self, source: Source, index: int, own_words: str) -> bool:
        """`own_words` is all that the model has typed. A report that it wrote itself shows nothing."""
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
    """Both `a.py::Case::test_b[1]` and `test_b (a.Case)` give `test_b`."""
    return re.split(r"::|\.", re.split(r"\[| \(", test)[0])[-1]
