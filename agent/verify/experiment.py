"""Finding out which parts of an output vary, by comparing replays of the same call with each other.

A seed, a port or a random file name has no fixed form. If two replays print different ones at the same place, the
record cannot be expected to match there either. Words, small numbers, counts and compared values are never excused.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ctxagent.agent.verify.outputs import (
    LEFT_OUT,
    LONGEST_MASKED_LINE,
    MASK,
    Key,
    OutputDifference,
    difference,
    lacking,
    lines_of,
    masked,
    states_a_result,
)

_COUNTED = r"(?:pass|fail|error|skip|ignor|test|total|count|found|ran\b|run\b|result|code|status|line)"
_COUNT = re.compile(rf"(?i)\b\d+ (?:{_COUNTED}|[a-z]{{3,}}s\b)|\b{_COUNTED}\w*[ :=]+\d+\b(?!\.\d)")
_TEMPORARY = r"(?<=/tmp/)[\w.+=-]{4,80}"
_MEASURE = r"\d+(?:\.\d+)? ?(?:[mµun]?s|sec|seconds)\b"
_IDENTIFIER = r"-?(?=[\w.-]{0,64}\d)(?:[0-9a-f][0-9a-f.-]{2,62}[0-9a-f]|0x[0-9a-f]{4,16}|[A-Za-z0-9]{8,64})(?![\w])"
_MAY_VARY = re.compile(rf"{_TEMPORARY}|(?<![\w.])(?:{_MEASURE}|{_IDENTIFIER})")
_MAY_VARY_IN_A_RESULT = re.compile(_TEMPORARY)
_WORD = re.compile(r"[A-Za-z]{2}")


@dataclass
class Output:
    """One output of a run: as it was recorded, and as each replay gave it."""

    where: str
    subject: str
    recorded: str
    replayed: str
    repeats: list[str] = field(default_factory=list)

    def difference(self) -> OutputDifference | None:
        """What is left of the difference from the record, once all that is known or was seen to vary is set aside."""
        found = difference(self.recorded, self.replayed)
        if not found or found.is_explained or not self.repeats:
            return found
        key = _key_without(_places_that_vary([self.replayed, *self.repeats]))
        found = difference(self.recorded, self.replayed, key=key) or found
        if found.is_explained:
            return found._replace(reasons=[*found.reasons, "values that are new in each replay"])
        if self._order_varies(key) and self._may_be_cut_elsewhere(key):
            return OutputDifference(["the order of lines, which is new in each replay"], [], [])
        return found

    def is_worth_repeating(self) -> bool:
        """Whether a difference is left that another replay could explain."""
        if not (found := self.difference()) or found.is_explained:
            return False
        at_best = difference(self.recorded, self.replayed, key=_skeleton)
        return not at_best or at_best.is_explained or self._may_be_cut_elsewhere(_skeleton)

    def _order_varies(self, key: Key) -> bool:
        first, *others = ([key(line) for line in lines_of(text)] for text in (self.replayed, *self.repeats))
        return any(other != first and not lacking(other, first, str) + lacking(first, other, str) for other in others)

    def _may_be_cut_elsewhere(self, key: Key) -> bool:
        """In another order, other lines fall into the middle that was left out. No count may go missing that way."""
        kept = [line for line in lines_of(self.recorded) if not LEFT_OUT.fullmatch(line)]
        if not LEFT_OUT.search(self.recorded) or lacking(kept, lines_of(self.replayed), key):
            return False
        return not any(map(_COUNT.search, lacking(lines_of(self.replayed)[-3:], kept, key)))


def _split(line: str) -> tuple[tuple[str, ...], list[str]]:
    """The fixed stretches of a masked line, and the values between them that may vary."""
    line = masked(line)
    if len(line) > LONGEST_MASKED_LINE:
        return (line,), []
    counts = [range(*count.span()) for count in _COUNT.finditer(line)]
    fixed, values, position = [], [], 0
    for value in (_MAY_VARY_IN_A_RESULT if states_a_result(line) else _MAY_VARY).finditer(line):
        if not (value[0].isdigit() and any(value.start() in count for count in counts)):
            fixed.append(line[position : value.start()])
            values.append(value[0])
            position = value.end()
    fixed.append(line[position:])
    # A line with no word of its own cannot be told from any other such line.
    return (tuple(fixed), values) if any(map(_WORD.search, fixed)) else ((line,), [])


def _skeleton(line: str) -> str:
    return MASK.join(_split(line)[0])


def _places_that_vary(replays: Sequence[str]) -> set[tuple[tuple[str, ...], int]]:
    """Each place is a line's fixed stretches, and the number of a value in it."""
    seen: defaultdict[tuple[tuple[str, ...], int], list[Counter[str]]] = defaultdict(
        lambda: [Counter() for _ in replays]
    )
    for number, text in enumerate(replays):
        for fixed, values in map(_split, lines_of(text)):
            for index, value in enumerate(values):
                seen[fixed, index][number][value] += 1
    return {place for place, (first, *others) in seen.items() if any(other and other != first for other in others)}


def _key_without(places: set[tuple[tuple[str, ...], int]]) -> Key:
    def key(line: str) -> str:
        fixed, values = _split(line)
        kept = (MASK if (fixed, index) in places else value for index, value in enumerate(values))
        return "".join(stretch + value for stretch, value in zip(fixed, [*kept, ""], strict=True))

    return key
