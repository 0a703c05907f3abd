"""Which lines a change touches, and whether the model has seen them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ctxagent.agent.gate.syntax import Token
from ctxagent.agent.gate.tracker import Line
from ctxagent.sandbox.line_diff import Hunk

_FURTHEST_SLIDE = 200


def is_own_work(hunk: Hunk, old: list[Line], new: list[Line]) -> bool:
    """Whether the hunk only reworks lines that the model added, or puts back lines that it took away."""
    if hunk.old:
        return any(all(old[index].is_own for index in place) for place in places(hunk, old, new))
    if all(new[index].origin is None for index in hunk.new):
        return True
    around = old[max(0, hunk.old.start - 1) : hunk.old.start + 1]
    return len(around) == min(2, len(old)) > 0 and all(line.is_own for line in around)


def unseen_lines(hunks: list[Hunk], old: list[Line], new: list[Line], seen: set[Line]) -> dict[Hunk, list[int]]:
    """Give the 1-based numbers of the lines that the model would have had to see and has not, by their hunk.

    Blank lines do not count.
    """

    def unseen(indexes: range | list[int]) -> list[int]:
        return [i for i in indexes if old[i].text.strip() and old[i] not in seen and not old[i].is_own]

    # A diff shows moving A past B as moving B past A, so a line that is added back is not a target.
    added_back = Counter(new[index].text for hunk in hunks for index in hunk.new)
    missing = {}
    for hunk in hunks:
        options = []
        for place in places(hunk, old, new):
            if any(old[index].text.strip() for index in place):
                options.append([index for index in unseen(place) if not added_back[old[index].text]])
            else:
                around = _neighbours(place, old)
                options.append(around if unseen(around) == around else [])
        if fewest := min(options, key=len):
            missing[hunk] = [index + 1 for index in fewest]
    return missing


def places(hunk: Hunk, old: Sequence[Line | Token], new: Sequence[Line | Token]) -> Iterator[range]:
    """The hunk's old lines, and where else they could lie: among repeated lines a diff's choice is arbitrary."""
    yield hunk.old
    if hunk.old and hunk.new:
        return
    lines, span = (old, hunk.old) if hunk.old else (new, hunk.new)
    for step in (-1, 1):
        for distance in range(1, _FURTHEST_SLIDE):
            edge = span.start - distance if step < 0 else span.start + distance - 1
            moved = range(hunk.old.start + step * distance, hunk.old.stop + step * distance)
            in_bounds = edge >= 0 and edge + len(span) < len(lines) and moved.start >= 0 and moved.stop <= len(old)
            if not in_bounds or lines[edge].text != lines[edge + len(span)].text:
                break
            yield moved


def _neighbours(place: range, old: list[Line]) -> list[int]:
    above = next((index for index in reversed(range(place.start)) if old[index].text.strip()), None)
    below = next((index for index in range(place.stop, len(old)) if old[index].text.strip()), None)
    return [index for index in (above, below) if index is not None]
