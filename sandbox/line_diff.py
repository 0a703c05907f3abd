"""Files as lines, the differences between them, and merges."""

import contextlib
import difflib
import heapq
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ctxagent.common.diffs import read_hunks
from ctxagent.common.leases import lease_temporary
from ctxagent.sandbox.git import private_git

Encoding = Literal["utf-8", "latin-1"]

# difflib's time grows with the cube of the lines at worst. Up to here it is still quicker than starting git.
_FEW_LINES = 120
_CANDIDATES_COMPARED = 100


class Hunk(NamedTuple):
    """The lines `old` of the earlier text became the lines `new` of the later one."""

    old: range
    new: range


def encoding_of(*contents: bytes) -> Encoding:
    """UTF-8 if all the contents are. Else Latin-1, which turns every byte into a character and back."""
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
    if not old or not new:
        found = [(0, len(old), 0, len(new))] if old or new else []
    elif max(len(old), len(new)) <= _FEW_LINES:
        opcodes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        found = [(i1, i2, j1, j2) for tag, i1, i2, j1, j2 in opcodes if tag != "equal"]
    else:
        found = list(_git_hunks(old, new))
    return [Hunk(range(head + i1, head + i2), range(head + j1, head + j2)) for i1, i2, j1, j2 in found]


def merged(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """Both sides' changes to `base` in one text. None if they conflict, or if the place of one is in doubt."""
    texts = [split_lines(data.decode("latin-1")) for data in (ours, base, theirs)]
    # Among repeated lines, git settles a change's place by reading downwards. Read upwards, it must come out the same.
    downwards, upwards = _git_merge(texts), _git_merge([text[::-1] for text in texts])
    if downwards is None or upwards is None or downwards != upwards[::-1]:
        return None
    return "".join(downwards).encode("latin-1")


def nearest_text(wanted: str, lines: Sequence[str]) -> str | None:
    """The run of `lines` most like `wanted`, if any is much like it."""
    wanted_lines = [line.strip()[:300] for line in wanted.strip().split("\n")[:40]]
    anchor = max(wanted_lines, key=len)
    # An exact comparison is slow, so it is kept for the lines that share the most triples of characters.
    triples = _triples(anchor)
    distinct = sorted({line.strip()[:300] for line in lines[:20_000]})
    likeliest = heapq.nsmallest(_CANDIDATES_COMPARED, distinct, key=lambda line: len(triples ^ _triples(line)))
    close = difflib.get_close_matches(anchor, likeliest, n=3, cutoff=0.5)
    found = [index for index, line in enumerate(lines) if line.strip()[:300] in close][:20]
    starts = [max(0, index - wanted_lines.index(anchor)) for index in found]
    runs = ["\n".join(line[:300] for line in lines[start : start + len(wanted_lines)]) for start in starts]
    return max(runs, key=lambda run: difflib.SequenceMatcher(None, run[:4000], wanted[:4000]).ratio(), default=None)


def _triples(text: str) -> set[tuple[str, str, str]]:
    return set(zip(text, text[1:], text[2:], strict=False))


def _git_hunks(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int, int, int]]:
    with _as_numbers([old, new]) as (folder, _):
        options = ("--no-index", "--unified=0", "--no-indent-heuristic")
        diff = private_git(folder, f"--git-dir={os.devnull}", "diff", *options, "0", "1", success=(0, 1))
    for hunk in read_hunks(diff):
        removed, added = len(hunk.lines) - hunk.new_count, hunk.new_count
        # Lines count from 1, and an empty side names the line before it.
        old_start, new_start = hunk.old_start - bool(removed), hunk.new_start - bool(added)
        yield old_start, old_start + removed, new_start, new_start + added


def _git_merge(texts: Sequence[Sequence[str]]) -> list[str] | None:
    with _as_numbers(texts) as (folder, lines):
        # The exit code counts the conflicts, up to 127.
        output = private_git(folder, f"--git-dir={os.devnull}", "merge-file", "-p", "0", "1", "2", success=range(128))
    return None if b"<" in output else [lines[int(number)] for number in output.split()]


@contextlib.contextmanager
def _as_numbers(texts: Sequence[Sequence[str]]) -> Iterator[tuple[Path, list[str]]]:
    """Write the texts into files named 0, 1 and so on, with a number in place of each line.

    Git then has no reason to treat encodings, line ends or binary content specially. The list gives each number's line.
    """
    numbers: dict[str, str] = {}
    work = lease_temporary()
    try:
        for name, text in enumerate(texts):
            numbered = [numbers.get(line) or numbers.setdefault(line, f"{len(numbers)}\n") for line in text]
            (work.folder / str(name)).write_text("".join(numbered))
        yield work.folder, list(numbers)
    finally:
        work.discard()
