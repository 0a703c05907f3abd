"""Which parts of a long line a change touches, and whether the model has seen those parts."""

import re
from collections.abc import Iterable, Iterator

from ctxagent.agent.gate.quotes import SHORTEST_QUOTE, ShownLine
from ctxagent.sandbox.line_diff import hunks

LONG_LINE = 120
"""A line that is longer can be seen in parts."""

_TOKEN = re.compile(r"\w+|.", re.DOTALL)
_CUT = re.compile(r" ?\[\.\.\. [^\[\]]{1,200} \.\.\.\] ?")
_SHORTEST_HALF = 16


def changed_spans(old: str, new: str) -> list[range]:
    """Find the characters of `old` that are replaced. An insertion gives an empty range at its place."""
    before, after = _TOKEN.findall(old), _TOKEN.findall(new)
    offsets = [0]
    for token in before:
        offsets.append(offsets[-1] + len(token))
    spans = []
    for hunk in hunks(before, after):
        start, stop = offsets[hunk.old.start], offsets[hunk.old.stop]
        # A word may be longer than what can be shown, as base64 is.
        removed, added = old[start:stop], "".join(after[hunk.new.start : hunk.new.stop])
        head = common_length(removed, added)
        spans.append(range(start + head, stop - common_length(removed[head:][::-1], added[head:][::-1])))
    return spans


def common_length(one: Iterable[str], other: Iterable[str]) -> int:
    """Count the items with which both begin."""
    length = 0
    for ours, theirs in zip(one, other, strict=False):
        if ours != theirs:
            break
        length += 1
    return length


def first_unseen(spans: list[range], line: str, whole: str, outputs: Iterable[list[ShownLine]]) -> int | None:
    """Return the first offset in `spans` that none of the `outputs` showed of `line`. `whole` is the file's text."""
    shown = bytearray(len(line))

    def gap(span: range) -> int | None:
        if not span:
            return None if any(shown[max(0, span.start - 1) : span.start + 1]) else span.start
        return offset if (offset := shown.find(0, span.start, span.stop)) >= 0 else None

    for output in outputs:
        printed = "\n".join(each.raw for each in output)
        for part in {part for each in output for reading in each.readings for part in _CUT.split(reading)}:
            for piece in _pieces_in(line, part) if len(part) >= SHORTEST_QUOTE else ():
                # Text that the file holds more often than it was shown may have come from elsewhere.
                if whole.count(piece) <= printed.count(piece):
                    for found in re.finditer(re.escape(piece), line):
                        shown[found.start() : found.end()] = b"\1" * len(piece)
        if all(gap(span) is None for span in spans):
            break
    return next((offset for offset in map(gap, spans) if offset is not None), None)


def _pieces_in(line: str, part: str) -> Iterator[str]:
    """Yield `part`, or those stretches of it that still stand after an edit in its middle."""
    if part in line:
        yield part
    elif len(part) >= 2 * _SHORTEST_HALF:
        yield from _pieces_in(line, part[: len(part) // 2])
        yield from _pieces_in(line, part[len(part) // 2 :])
