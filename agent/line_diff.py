"""Files as lines, and the differences between them."""

import difflib
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

Encoding = Literal["utf-8", "latin-1"]

# Past this many lines difflib needs its shortcut, which ignores very common lines.
_EXACT_DIFF_LINES = 4000


class Hunk(NamedTuple):
    """The lines `old` of the earlier text became the lines `new` of the later one."""

    old: range
    new: range


def encoding_of(*contents: bytes) -> Encoding:
    """Latin-1 stands for any other encoding, since it turns every byte into a character and back."""
    try:
        for data in contents:
            data.decode()
    except UnicodeDecodeError:
        return "latin-1"
    return "utf-8"


def split_lines(text: str) -> list[str]:
    """Lines with their ends, counted as git and grep count them."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def hunks(old: Sequence[str], new: Sequence[str]) -> list[Hunk]:
    head = tail = 0
    shorter = min(len(old), len(new))
    while head < shorter and old[head] == new[head]:
        head += 1
    while tail < shorter - head and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=len(new) > _EXACT_DIFF_LINES)
    return [
        Hunk(range(head + i1, head + i2), range(head + j1, head + j2))
        for tag, i1, i2, j1, j2 in matcher.get_opcodes()
        if tag != "equal"
    ]


def nearest_text(wanted: str, lines: Sequence[str]) -> str | None:
    """The run of `lines` most like `wanted`, if any is much like it."""
    wanted_lines = [line.strip()[:300] for line in wanted.strip().split("\n")[:40]]
    anchor = max(wanted_lines, key=len)
    close = difflib.get_close_matches(anchor, {line.strip()[:300] for line in lines[:20_000]}, n=3, cutoff=0.5)
    found = [index for index, line in enumerate(lines) if line.strip()[:300] in close][:20]
    starts = [max(0, index - wanted_lines.index(anchor)) for index in found]
    runs = ["\n".join(line[:300] for line in lines[start : start + len(wanted_lines)]) for start in starts]
    return max(runs, key=lambda run: difflib.SequenceMatcher(None, run, wanted[:4000]).ratio(), default=None)
