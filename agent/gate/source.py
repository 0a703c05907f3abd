"""One thing that the model was shown, and which lines of which files are in it."""

import posixpath
import re
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, cached_property

from ctxagent.agent.gate.quotes import ShownLine, read_output
from ctxagent.agent.gate.tracker import FileTracker, Line, spellings
from ctxagent.common import shell_text
from ctxagent.sandbox.files import relative
from ctxagent.store.trajectory import Image

_CONTEXT_LINES = 6
_MANY_PLACES = 400
_NEARBY_PLACES = 20


@dataclass
class Source:
    """All analysis is lazy, so that a step which changes nothing costs nothing here."""

    id: str
    number: int
    text: str
    output: str
    command: str = ""
    path: str | None = None
    image: Image | None = None
    folded: bool = False
    _file_lines: dict[str, dict[int, set[Line]]] = field(default_factory=dict)

    @cached_property
    def lines(self) -> list[ShownLine]:
        return read_output(self.output)

    def paths_near(self, index: int) -> set[str]:
        """The paths, real or not, that the call or the shown line `index` names."""
        return self._named | self._line_paths[index]

    def file_lines(self, path: str, tracker: FileTracker) -> dict[int, set[Line]]:
        """For each shown line that is from `path`, the lines of that file which it may be."""
        if path not in self._file_lines:
            found: dict[int, set[Line]] = {}
            indexes = self._indexes_about(path)
            # The call may have printed the file before it changed it, or after.
            before, after = tracker.after(path, max(0, self.number - 1)), tracker.after(path, self.number)
            for version in dict.fromkeys([after, before] if indexes else []):
                found = self._locate(indexes, version.lines, version.legacy_encoding) | found
            self._file_lines[path] = found
        return self._file_lines[path]

    def lines_about(self, path: str) -> list[ShownLine]:
        """Return the shown lines that may be from `path`, in whole or in part."""
        return [self.lines[index] for index in self._indexes_about(path)]

    def _indexes_about(self, path: str) -> list[int]:
        named = path in self._named or any(_glob_matches(path, pattern) for pattern in self._globs)
        return [index for index, paths in enumerate(self._line_paths) if named or path in paths]

    def _locate(self, indexes: list[int], lines: list[Line], encoding: str | None) -> dict[int, set[Line]]:
        """A text that the file holds several times is placed by its line number, or else by its neighbours."""
        times_shown = Counter(reading for index in indexes for reading in self.lines[index].readings)
        holders: dict[str, list[int]] = {}
        for position, line in enumerate(lines):
            for text in spellings(line.text, encoding):
                if text in times_shown:
                    holders.setdefault(text, []).append(position)
        everywhere = cache(lambda text: {lines[position] for position in holders[text]})
        located = {}
        last = next((holders[text][0] for text in times_shown if len(holders.get(text, ())) == 1), 0)
        for index in indexes:
            shown = self.lines[index]
            text = max((reading for reading in shown.readings if reading in holders), key=len, default="")
            if not text:
                continue
            positions = [n - 1 for n in shown.numbers if 0 < n <= len(lines)]
            positions = [position for position in positions if text in spellings(lines[position].text, encoding)]
            if not positions and len(holders[text]) <= times_shown[text]:
                located[index] = everywhere(text)
                last = holders[text][0] if len(holders[text]) == 1 else last
                continue
            if not positions:
                # Output mostly runs down a file, so of very many places those near the last one are tried.
                tried = holders[text]
                if len(tried) > _MANY_PLACES:
                    nearest = bisect_left(tried, last)
                    tried = tried[max(0, nearest - _NEARBY_PLACES) : nearest + _NEARBY_PLACES]
                fits = {position: self._context_fit(index, position, lines) for position in tried}
                best = max(fits.values())
                positions = [position for position in fits if fits[position] == best]
            located[index], last = {lines[position] for position in positions}, positions[0]
        return located

    def _context_fit(self, index: int, position: int, lines: list[Line]) -> int:
        fit = 0
        for step in (-1, 1):
            at = position
            for distance in range(1, _CONTEXT_LINES + 1):
                at += step
                while 0 <= at < len(lines) and not lines[at].text.strip():
                    at += step
                shown = index + step * distance
                if not (0 <= at < len(lines) and 0 <= shown < len(self.lines)):
                    break
                if lines[at].text.strip() not in self.lines[shown].readings:
                    break
                fit += 1
        return fit

    @cached_property
    def _folders(self) -> list[str]:
        return _folders_of(self.command)

    @cached_property
    def _named(self) -> set[str]:
        return {self.path} if self.path else paths_named_in(self.command)

    @cached_property
    def _globs(self) -> list[str]:
        return [] if self.path else [name for name in self._named if "*" in name or "?" in name]

    @cached_property
    def _line_paths(self) -> list[set[str]]:
        return [set() if self.path else _resolve(line.paths, self._folders) for line in self.lines]


def paths_named_in(command: str) -> set[str]:
    """Return the paths, real or not, that a command's words could mean."""
    return _resolve(shell_text.words(command), _folders_of(command))


def _folders_of(command: str) -> list[str]:
    """Where relative paths may start from."""
    folders = [""]
    for target in re.findall(r"""\b(?:cd|pushd|git -C)\s+['"]?([^\s'";&|)]+)""", command)[:8]:
        folders += [target, posixpath.join(folders[-1], target)]
    return list(dict.fromkeys(folders))


def _resolve(names: set[str], folders: list[str]) -> set[str]:
    return {relative(posixpath.join(folder, name)) for name in names for folder in folders}


def _glob_matches(path: str, pattern: str) -> bool:
    return path.count("/") == pattern.count("/") and fnmatchcase(path, pattern)
