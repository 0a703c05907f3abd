"""The reference fix as places in the unfixed code, and whether a shown line stands at one."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ctxagent.agent.gate.ledger import bare
from ctxagent.agent.gate.quotes import SHORTEST_QUOTE
from ctxagent.agent.gate.shown import ShownLine
from ctxagent.agent.gate.source import Source
from ctxagent.agent.proof.forks import is_test
from ctxagent.common.diffs import DiffHunk, read_hunks

# How far a line may stand from its number in the patch, after earlier edits or in a nearby release.
DRIFT = 40

_PROSE = re.compile(r"(^|/)docs?/|\.(md|rst)$|(^|/)(CHANGE|NEWS|HISTORY|AUTHORS)[^/]*$")
_DEFINED = re.compile(r"\b(?:def|function|func|fn)\s+(\w+)")


class OldLine(NamedTuple):
    """`is_touched` marks a line that the fix replaces or deletes, and each neighbour of an insertion."""

    number: int
    text: str
    is_touched: bool


@dataclass(frozen=True)
class Place:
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


def places_of(patch: str, *, undone: bool = False) -> list[Place]:
    """Where the patch changes code, or failing that, anything. With `undone`, the fix is to take the patch back."""
    places = [_place(hunk, undone) for hunk in read_hunks(patch)]
    return [place for place in places if is_code(place.path)] or places


def _place(hunk: DiffHunk, undone: bool) -> Place:
    marks = {"+": "-", "-": "+"} if undone else {}
    body = [(marks.get(line[0], line[0]), bare(line[1:])) for line in hunk.lines]
    return Place(hunk.path, hunk.heading, _old_side(body, hunk.new_start if undone else hunk.old_start))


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
