"""One patch from the single edits that a log records.

A log may hold only the lines around an edit. The other lines of the file are then unknown, and are kept as numbers:
each equals only itself, so that the first and the last state can still be compared.
"""

import difflib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

MAX_LINES = 1_000_000
CONTEXT = 3

Line = str | int
FindHeading = Callable[[list[str]], str]
"""Finds the unindented line above some lines of a file, where the edits do not show it."""

_HEADING = re.compile(r"[A-Za-z_$]")  # Git's rule.
_UNPLACED_GAP = 10


class EditedFile:
    """A file before its first edit and after its latest. None stands for a file that does not exist.

    It `is_lost` once an edit does not fit the earlier ones, because something else has changed the file in between.
    """

    def __init__(self) -> None:
        self.is_lost = False
        self._first: list[Line] | None = []
        self._latest: list[Line] | None = []
        self._is_untouched, self._is_whole = True, False
        self._learned: dict[int, str] = {}

    def rewrite(self, before: str | None, after: str | None) -> None:
        """Take an edit of which the log has the whole content."""
        if self._is_untouched:
            self._first = _lines_of(before)
        elif not self._is_whole and self._latest is not None and before is not None:
            self._replace(0, _split(before), _split(before))
        self._latest, self._is_untouched, self._is_whole = _lines_of(after), False, True

    def apply(self, hunks: Sequence[tuple[int | None, Sequence[str]]]) -> None:
        """Take an edit's hunks. Each has its first line's number, if that is known, and its lines with their marks."""
        self._is_untouched, shift = False, 0
        for start, marked in hunks:
            old, new = ([f"{line[1:]}\n" for line in marked if line[:1] in marks] for marks in (" -", " +"))
            # A hunk without old lines names the line above it.
            self._replace(self._find(old) if start is None else max(start - bool(old), 0) + shift, old, new)
            shift += len(new) - len(old)

    def diff(self, old_path: str, new_path: str, find_heading: FindHeading) -> str:
        first, latest = self._known(self._first), self._known(self._latest)
        hunks = "".join(_hunks(first, latest, find_heading))
        if not hunks and (old_path == new_path or self._first is None or self._latest is None):
            return ""
        header = [f"diff --git a/{old_path} b/{new_path}"]
        if self._first is None or self._latest is None:
            old_path = new_path = new_path if self._first is None else old_path
            header = [f"diff --git a/{old_path} b/{new_path}", f"{'new' if latest else 'deleted'} file mode 100644"]
        elif old_path != new_path:
            header += [f"rename from {old_path}", f"rename to {new_path}"]
        if hunks:
            header.append("--- " + ("/dev/null" if self._first is None else f"a/{old_path}"))
            header.append("+++ " + ("/dev/null" if self._latest is None else f"b/{new_path}"))
        return "\n".join([*header, hunks])

    def _find(self, old: list[str]) -> int:
        """Place lines that come without a number: where they overlap the known lines most, or else below all those."""
        latest = self._known(self._latest)
        best, most = len(latest) + (0 if self._is_whole else _UNPLACED_GAP), 0
        starts = {at - offset for at, line in enumerate(latest) for offset, each in enumerate(old) if each == line}
        for start in sorted(start for start in starts if start >= 0):
            known = [(have, want) for have, want in zip(latest[start:], old, strict=False) if isinstance(have, str)]
            overlap = sum(len(want.strip()) for _, want in known)
            if overlap > most and all(have == want for have, want in known):
                best, most = start, overlap
        return best

    def _replace(self, start: int, old: list[str], new: list[str]) -> None:
        end = start + len(old)
        if self._latest is None or end > (len(self._latest) if self._is_whole else MAX_LINES):
            self.is_lost = True
            return
        if self._first is not None:
            unknown = range(len(self._first), len(self._first) + end - len(self._latest))
            self._first += unknown
            self._latest += unknown
        for have, want in zip(self._known(self._latest[start:end]), old, strict=False):
            if isinstance(have, int):
                self._learned[have] = want
            elif have.rstrip("\r\n") != want.rstrip("\r\n"):
                self.is_lost = True
        self._latest[start:end] = new

    def _known(self, lines: list[Line] | None) -> list[Line]:
        return [self._learned.get(line, line) if isinstance(line, int) else line for line in lines or []]


def heading_in(lines: Sequence[Line]) -> str | None:
    """The last unindented line, if no unknown line follows it."""
    for line in reversed(lines):
        if isinstance(line, int):
            return None
        if _HEADING.match(line):
            return line.strip()[:80]
    return ""


def _lines_of(text: str | None) -> list[Line] | None:
    return None if text is None else list(_split(text))


def _split(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _hunks(first: list[Line], latest: list[Line], find_heading: FindHeading) -> Iterator[str]:
    """Compare each stretch between unknown lines by itself, so that no hunk needs one of those as its context."""
    for (old_start, old), (new_start, new) in zip(_stretches(first), _stretches(latest), strict=False):
        for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(CONTEXT) if old != new else ():
            (_, i, _, j, _), (_, _, i_end, _, j_end) = group[0], group[-1]
            heading = heading_in(first[: old_start + i])
            heading = find_heading(old[i:i_end]) if heading is None else heading
            ranges = f"-{_range(old_start + i, i_end - i)} +{_range(new_start + j, j_end - j)}"
            yield f"@@ {ranges} @@ {heading}".rstrip() + "\n"
            for tag, a, a_end, b, b_end in group:
                marked = [(" " if tag == "equal" else "-") + line for line in old[a:a_end]]
                for line in marked if tag == "equal" else [*marked, *(f"+{line}" for line in new[b:b_end])]:
                    yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _stretches(lines: list[Line]) -> Iterator[tuple[int, list[str]]]:
    """The known lines before, between and after the unknown ones, with the index at which each stretch starts."""
    unknown = [-1, *(index for index, line in enumerate(lines) if isinstance(line, int)), len(lines)]
    for above, below in itertools.pairwise(unknown):
        yield above + 1, [str(line) for line in lines[above + 1 : below]]


def _range(start: int, count: int) -> str:
    return f"{start + bool(count)},{count}"
