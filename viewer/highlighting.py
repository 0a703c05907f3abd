"""Text cut into pieces for highlighting: the differences between two texts, and the quotes in an observation."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, pairwise, zip_longest
from typing import Literal, NamedTuple

from ctxagent.viewer.records import Evidence

MOST_LINES = 5000
_MOST_WORDS = 800  # Comparing takes time by their square.
_EXACT_LINES = 1000
_WORDS = re.compile(r"\w+|[^\S\n]+|.|\n")
_HEADER = re.compile(r"@@ -(\d{1,9})\S* \+(\d{1,9})\S* @@(.*)")

Words = list[tuple[str, bool]]
"""A line's text, in pieces that say whether they differ."""


class DiffLine(NamedTuple):
    kind: Literal["same", "removed", "added", "remark"]
    words: Words
    old: int | Literal[""] = ""
    new: int | Literal[""] = ""


class HunkLines(NamedTuple):
    """A hunk ready to show. `left_out` counts its lines past `MOST_LINES`."""

    heading: str
    lines: list[DiffLine]
    added: int
    removed: int
    left_out: int


class AlignedBlock(NamedTuple):
    """Rows of a left and a right line, either of which may be missing."""

    same: bool
    rows: list[tuple[Words | None, Words | None]]


def hunk_lines(diff: str) -> HunkLines:
    first, *body = diff.split("\n")
    if not (header := _HEADER.match(first)):  # A move, a new mode, an empty file or a binary one.
        return HunkLines("", [], 0, 0, 0)
    if all(line.endswith("\r") or line.startswith("\\") for line in body[:-1]):
        body = [line.removesuffix("\r") for line in body]
    old, new = int(header[1]), int(header[2])
    lines: list[DiffLine] = []
    for changed, group in groupby(body[:MOST_LINES], lambda line: line.startswith(("-", "+", "\\"))):
        block = list(group)
        sides = ([line[1:] for line in block if line.startswith(sign)] for sign in "-+")
        removed, added = map(iter, mark_words(*sides) if changed else ([], []))
        for line in block:
            if line.startswith("\\"):
                lines.append(DiffLine("remark", [(line[1:].strip(), False)]))
                continue
            sign = line[:1]
            if changed:
                lines.append(
                    DiffLine("removed", next(removed), old) if sign == "-" else DiffLine("added", next(added), "", new)
                )
            else:
                lines.append(DiffLine("same", [(line[1:], False)], old, new))
            old, new = old + (sign != "+"), new + (sign != "-")
    counts = [sum(line.startswith(sign) for line in body) for sign in "+-"]
    return HunkLines(header[3].strip(), lines, counts[0], counts[1], max(0, len(body) - MOST_LINES))


def edit_lines(old: str, new: str) -> Iterator[DiffLine]:
    """Diff an edit's two texts. They may be part of a file, so the lines have no numbers."""
    for stretch in side_by_side(old, new):
        yield from (
            DiffLine("same" if stretch.same else "removed", left) for left, _ in stretch.rows if left is not None
        )
        yield from (DiffLine("added", right) for _, right in stretch.rows if right is not None and not stretch.same)


def side_by_side(left: str, right: str) -> Iterator[AlignedBlock]:
    old, new = (text.replace("\r\n", "\n").split("\n") if text else [] for text in (left, right))
    for same, olds, news in aligned(old, new):
        removed, added = old[olds], new[news]
        sides = (_plain(removed), _plain(added)) if same else mark_words(removed, added)
        yield AlignedBlock(same, list(zip_longest(*sides)))


def aligned(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[bool, slice, slice]]:
    """Yield matching slices of the two sequences, each with whether it is the same in both."""
    head = _common_start(old, new)
    tail = _common_start(old[head:][::-1], new[head:][::-1])
    old_end, new_end = len(old) - tail, len(new) - tail
    longest = max(old_end, new_end) - head
    if head:
        yield True, slice(head), slice(head)
    if longest > MOST_LINES:
        yield False, slice(head, old_end), slice(head, new_end)
    else:
        matcher = SequenceMatcher(None, old[head:old_end], new[head:new_end], autojunk=longest > _EXACT_LINES)
        for tag, i1, i2, j1, j2 in matcher.get_opcodes():
            yield tag == "equal", slice(head + i1, head + i2), slice(head + j1, head + j2)
    if tail:
        yield True, slice(old_end, None), slice(new_end, None)


def mark_words(removed: list[str], added: list[str]) -> tuple[list[Words], list[Words]]:
    """Mark the words that differ, unless the blocks have so little in common that nearly all would be."""
    old, new = (_WORDS.findall("\n".join(lines)) for lines in (removed, added))
    if not old or not new or (max(len(old), len(new)) > _MOST_WORDS and len(removed) + len(added) > 2):
        return _plain(removed), _plain(added)
    stretches = list(aligned(old, new))
    kept = sum(len("".join(old[olds]).strip()) for same, olds, _ in stretches if same)
    if kept < 0.4 * min(len("".join("".join(side).split())) for side in (old, new)):
        return _plain(removed), _plain(added)
    return (
        _into_lines([("".join(old[olds]), not same) for same, olds, _ in stretches]),
        _into_lines([("".join(new[news]), not same) for same, _, news in stretches]),
    )


def _common_start(old: Sequence[str], new: Sequence[str]) -> int:
    return next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _plain(lines: Sequence[str]) -> list[Words]:
    return [[(line, False)] for line in lines]


def _into_lines(pieces: Words) -> list[Words]:
    lines: list[Words] = [[]]
    for text, differs in pieces:
        first, *others = text.split("\n")
        lines[-1].append((first, differs))
        for other in others:  # Indentation that only follows from a new line is no difference worth a mark.
            words = other.lstrip()
            lines.append([(other.removesuffix(words) if words else other, False), (words, differs)])
    return [[piece for piece in line if piece[0]] for line in lines]


_NUMBERED = re.compile(r" *(\d{1,7})\t")


class Piece(NamedTuple):
    """Part of a line, with the numbers of the citations that quote it."""

    text: str
    evidence: str


class MarkedLine(NamedTuple):
    """A line of an observation, with the `number` that `view`, `nl` or `cat -n` put before it."""

    number: str
    pieces: list[Piece]


def marked_lines(text: str, evidence: Sequence[Evidence]) -> Iterator[MarkedLine]:
    """Split an observation into lines, cut wherever a citation begins or ends. Citations may overlap."""
    by_line = defaultdict(list)
    for each in evidence:
        for start, end in each.spans:
            by_line[text.rfind("\n", 0, start) + 1].append((start, end, each.number))
    at = 0
    for line in text.split("\n"):
        numbered, spans = _NUMBERED.match(line), by_line.get(at, ())
        first, last = at + (numbered.end() if numbered else 0), at + len(line.removesuffix("\r"))
        cuts = sorted({first, last, *(edge for span in spans for edge in span[:2] if first < edge < last)})
        pieces = [
            Piece(text[left:right], " ".join(str(n) for start, end, n in spans if start <= left and right <= end))
            for left, right in pairwise(cuts)
        ]
        yield MarkedLine(numbered[1] if numbered else "", pieces)
        at += len(line) + 1
