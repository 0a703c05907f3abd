"""Whether a call changes lines that the model has not seen, and the three ways in which it may do so all the same.

It may change a part of a long line that it was shown, rename something, or reformat. Each is told by what the change
does to the text, whichever program made it.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ctxagent.agent.gate.line_parts import LONG_LINE, changed_spans, first_unseen
from ctxagent.agent.gate.renames import Replacement, is_rename, replaced_text
from ctxagent.agent.gate.source import Source
from ctxagent.agent.gate.syntax import Token, tokens_of
from ctxagent.agent.gate.targets import places, unseen_lines
from ctxagent.agent.gate.tracker import FileTracker, Line
from ctxagent.common.text import counted, some_of
from ctxagent.sandbox.line_diff import Hunk, hunks
from ctxagent.store.trajectory import Finding

_FILES_NAMED = 3
_LONG_LINES_TRIED = 50


@dataclass
class ChangedFile:
    """One file of a call, beside all the replies that the model has read."""

    path: str
    old: list[Line]
    new: list[Line]
    hunks: list[Hunk]
    sources: Sequence[Source]
    tracker: FileTracker

    @cached_property
    def seen(self) -> set[Line]:
        return _lines_seen(self.path, self.sources, self.tracker)

    @cached_property
    def unseen(self) -> dict[Hunk, list[int]]:
        """For each hunk that has any, the 1-based numbers of the lines that the model would have had to see whole."""
        return unseen_lines(self.hunks, self.old, self.new, self.seen)

    @cached_property
    def gaps(self) -> dict[Hunk, tuple[int, int | None]]:
        """For each hunk that is not wholly in parts that were shown: a line, and if that is long, a column of it."""
        found = {}
        for count, (hunk, numbers) in enumerate(self.unseen.items()):
            is_tried = count < _LONG_LINES_TRIED and len(numbers) <= _LONG_LINES_TRIED
            gaps = (self._gap(hunk, number) if is_tried else (number, None) for number in numbers)
            if self._is_insertion(hunk):  # It needs only one of its two neighbours.
                both = list(gaps)
                gap = both[0] if all(both) else None
            else:
                gap = next(filter(None, gaps), None)
            if gap:
                found[hunk] = gap
        return found

    def renamed_lines(self) -> list[tuple[str, str]] | None:
        """Pair each line in the `gaps` with what it became. None if lines are added or removed there."""
        pairs = []
        for hunk in self.gaps:
            if len(hunk.old) != len(hunk.new):
                return None
            lines = [(self.old[old], self.new[new]) for old, new in zip(hunk.old, hunk.new, strict=True)]
            pairs += [(old.text, new.text) for old, new in lines if not self._is_known(old) and old.text != new.text]
        return pairs

    def untouched_lines(self) -> list[str]:
        return [line.text for line in set(self.old).intersection(self.new) if not line.is_own]

    @cached_property
    def unseen_code(self) -> list[int] | None:
        """The 1-based numbers of the unseen lines in which more than the layout changes. None if that is unknown."""
        if [line.text.rstrip() for line in self.old] == [line.text.rstrip() for line in self.new]:
            return []
        old, new = (tokens_of(self.path, "".join(f"{each.text}\n" for each in side)) for side in (self.old, self.new))
        if not old or new is None:
            return None

        def unseen_in(token: Token) -> list[int]:
            indexes = [index for index in token.lines if index < len(self.old) and self.old[index].text.strip()]
            return [index + 1 for index in indexes if not self._is_known(self.old[index])] if indexes else [1]

        def unseen_at(place: range) -> list[int]:
            if place:
                return [number for token in old[place.start : place.stop] for number in unseen_in(token)]
            return min(map(unseen_in, old[max(0, place.start - 1) : place.start + 1]), key=len)

        differences = hunks([token.text for token in old], [token.text for token in new])
        return sorted({n for hunk in differences for n in min(map(unseen_at, places(hunk, old, new)), key=len)})

    def lines_to_see(self) -> list[int]:
        """Where a change is nearly all formatting, it is enough to see the few lines in which it is not."""
        numbers = _numbers(self, self.gaps)
        return self.unseen_code if self.unseen_code and 2 * len(self.unseen_code) < len(numbers) else numbers

    def _is_known(self, line: Line) -> bool:
        return line.is_own or line in self.seen

    def _is_insertion(self, hunk: Hunk) -> bool:
        return not any(self.old[index].text.strip() for index in hunk.old)

    def _gap(self, hunk: Hunk, number: int) -> tuple[int, int | None] | None:
        index = number - 1
        line = self.old[index].text.rstrip()
        if len(line) <= LONG_LINE:
            return number, None
        if self._is_insertion(hunk):
            edge = len(line) if index < hunk.old.start else len(line) - len(line.lstrip())
            spans = [range(edge, edge)]
        elif index not in hunk.old:
            return number, 1
        else:
            before = "\n".join(self.old[at].text for at in hunk.old)
            start = sum(len(self.old[at].text) + 1 for at in range(hunk.old.start, index))
            spans = [
                range(max(span.start - start, 0), min(span.stop - start, len(line)))
                for span in changed_spans(before, "\n".join(self.new[at].text for at in hunk.new))
                if span.stop >= start and span.start <= start + len(self.old[index].text)
            ]
            spans = [span if span.start <= len(line) else range(len(line), len(line)) for span in spans]
        outputs = (source.lines_about(self.path) for source in reversed(self.sources))
        offset = first_unseen(spans, line, self._text, filter(None, outputs))
        return None if offset is None else (number, offset + 1)

    @cached_property
    def _text(self) -> str:
        return "\n".join(line.text for line in self.old)


def check_targets(files: list[ChangedFile]) -> tuple[list[Finding], frozenset[str]]:
    """Return what is wrong, and else the paths of the files whose unseen lines may change."""
    rewritten = [file for file in files if file.unseen]
    doubtful = [file for file in rewritten if file.gaps]
    if doubtful and not _is_rename(doubtful, files):
        doubtful = [file for file in doubtful if file.unseen_code != []]
        if doubtful:
            return list(_explain(doubtful)), frozenset()
    return [], frozenset(file.path for file in rewritten)


def check_whole_lines(files: list[ChangedFile]) -> list[Finding]:
    """Apply the rule with none of its exceptions."""
    return [_lines_unseen(file, _numbers(file, file.unseen)) for file in files if file.unseen]


def _is_rename(doubtful: list[ChangedFile], files: list[ChangedFile]) -> bool:
    by_file = [file.renamed_lines() for file in doubtful]
    if None in by_file:
        return False
    tracker, sources = files[0].tracker, files[0].sources
    now = {path: tracker.current(path).lines for path in sorted(tracker.changed_paths) if path in tracker.snapshot}
    now |= {file.path: file.new for file in files}
    # The project's lines that the model saw and that are gone, by this call or an earlier one.
    replaced, written = {}, {}
    for path, lines in now.items():
        gone = _lines_seen(path, sources, tracker).difference(lines)
        replaced[path] = "\n".join(line.text for line in gone if not line.is_own)
        written[path] = "\n".join(line.text for line in lines if line.origin)

    def was_seen(replacement: Replacement) -> bool:
        is_shown = any(replacement.count(replaced[path]) and replacement.new in written[path] for path in now)
        return is_shown or _was_searched_for(replacement, doubtful)

    pairs = [pair for pairs in by_file for pair in pairs or []]
    return is_rename(pairs, [text for file in doubtful for text in file.untouched_lines()], was_seen)


def _was_searched_for(replacement: Replacement, files: list[ChangedFile]) -> bool:
    """Whether one name takes another's place in files that a search for it listed, as `git grep -l` does."""
    if len(files) < 2 or not (replacement.old.isidentifier() and replacement.new.isidentifier()):
        return False
    searches = [source for source in files[0].sources if replacement.old in source.command]
    is_listed = any(sum(file.path in source.output for file in files) >= 2 for source in searches)
    fresh = Replacement(replacement.new, "", whole_words=True)
    return is_listed and not any(fresh.count(line.text) for file in files for line in file.old if not line.is_own)


def _lines_seen(path: str, sources: Sequence[Source], tracker: FileTracker) -> set[Line]:
    return {line for source in sources for lines in source.file_lines(path, tracker).values() for line in lines}


def _explain(files: list[ChangedFile]) -> Iterator[Finding]:
    if len(files) > _FILES_NAMED:
        yield _finding(_summary(files))
        return
    for file in files:
        number, column = next(iter(file.gaps.values()))
        if column and len(file.gaps) == 1:
            yield _finding(
                f"You have not been shown the part of {file.path} where this change falls: line {number}, at column "
                f"{column}. Look with `view` (start={number}, column={max(1, column - 200)}) or with `grep -o`, then "
                "make the change again."
            )
        else:
            yield _lines_unseen(file, file.lines_to_see())


def _lines_unseen(file: ChangedFile, numbers: list[int]) -> Finding:
    message = f"You have not been shown {file.path} at {_spans(numbers)}, where this change falls."
    return _finding(f"{message} `view` that part, then make the change again.")


def _summary(files: list[ChangedFile]) -> str:
    listed = [f"{file.path} ({_spans(file.lines_to_see(), 2)})" for file in files]
    total = sum(len(file.lines_to_see()) for file in files)
    pairs = [pair for file in files for pair in file.renamed_lines() or []]
    names = Counter(filter(None, (replaced_text(*pair) for pair in pairs[:50])))
    search = " ".join(f"-e {shlex.quote(name)}" for name, _ in names.most_common(3)) or "PATTERN"
    folders = sorted({re.sub(r"/.*", "", file.path) for file in files})
    where = f" -- {shlex.join(folders)}" if len(folders) <= 5 else ""
    return (
        f"This call changes {counted(total, 'line')} that you have not been shown, in {counted(len(files), 'file')}: "
        f"{some_of(listed, 6)}. One command can show them, such as `git grep -nF {search}{where}`. You need not see "
        "them all if a call only reformats, or only replaces a name that you have seen, everywhere in those files."
    )


def _numbers(file: ChangedFile, chosen: Iterable[Hunk]) -> list[int]:
    return sorted({number for hunk in chosen for number in file.unseen[hunk]})


def _finding(message: str) -> Finding:
    return Finding(code="unseen_target", message=message)


def _spans(numbers: list[int], most: int = 8) -> str:
    """`[3, 4, 6, 40]` gives "lines 3-6, 40"."""
    spans = [[numbers[0], numbers[0]]]
    for number in numbers[1:]:
        if number - spans[-1][1] <= 10:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans[:most])
    noun = "lines" if len(numbers) > 1 else "line"
    return f"{noun} {listed} and more" if len(spans) > most else f"{noun} {listed}"
