"""An observation as lines, cut where a citation begins or ends. Citations may overlap."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ctxagent.store.run_view import Evidence

_NUMBERED = re.compile(r" *(\d{1,7})\t")


class Piece(NamedTuple):
    """`evidence` lists the numbers of the citations that quote it."""

    text: str
    evidence: str


class MarkedLine(NamedTuple):
    """`number` is the one that `view`, `nl` or `cat -n` put before it."""

    number: str
    pieces: list[Piece]


def marked_lines(text: str, evidence: Sequence[Evidence]) -> Iterator[MarkedLine]:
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
