"""One thing that the model was shown, and which lines of which files are in it."""

import posixpath
import re
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from ctxagent.agent import shell_text
from ctxagent.agent.gate.ledger import Ledger, Line, Version
from ctxagent.agent.gate.shown import ShownLine, read_output
from ctxagent.sandbox.files import relative
from ctxagent.store.trajectory import Image

_CONTEXT_LINES = 6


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

    def file_lines(self, path: str, ledger: Ledger) -> dict[int, set[Line]]:
        """For each shown line that is from `path`, the lines of that file which it may be."""
        if path not in self._file_lines:
            found: dict[int, set[Line]] = {}
            named = path in self._named or any(_glob_matches(path, pattern) for pattern in self._globs)
            indexes = [index for index, paths in enumerate(self._line_paths) if named or path in paths]
            # The call may have printed the file before it changed it, or after.
            before, after = ledger.after(path, max(0, self.number - 1)), ledger.after(path, self.number)
            for version in [after] if before is after else [after, before]:
                for index, positions in self._locate(indexes, version).items():
                    found.setdefault(index, {version.lines[position] for position in positions})
            self._file_lines[path] = found
        return self._file_lines[path]

    def _locate(self, indexes: list[int], version: Version) -> dict[int, list[int]]:
        """A text that the file holds several times is placed by its line number, or else by its neighbours."""
        times_shown = Counter(reading for index in indexes for reading in self.lines[index].readings)
        located = {}
        for index in indexes:
            line = self.lines[index]
            text = max((r for r in line.readings if r in version.positions), key=len, default=None)
            if text is None:
                continue
            positions = version.positions[text]
            if numbered := [position for position in positions if position + 1 in line.numbers]:
                positions = numbered
            elif len(positions) > times_shown[text]:
                fits = {position: self._context_fit(index, position, version) for position in positions}
                best = max(fits.values())
                positions = [position for position in positions if fits[position] == best]
            located[index] = positions
        return located

    def _context_fit(self, index: int, position: int, version: Version) -> int:
        fit = 0
        for step in (-1, 1):
            at = position
            for distance in range(1, _CONTEXT_LINES + 1):
                at += step
                while 0 <= at < len(version.texts) and not version.texts[at].strip():
                    at += step
                shown = index + step * distance
                if not (0 <= at < len(version.texts) and 0 <= shown < len(self.lines)):
                    break
                if version.texts[at].strip() not in self.lines[shown].readings:
                    break
                fit += 1
        return fit

    @cached_property
    def _folders(self) -> list[str]:
        """Where relative paths may start from."""
        folders = [""]
        for target in re.findall(r"""\b(?:cd|pushd|git -C)\s+['"]?([^\s'";&|)]+)""", self.command)[:8]:
            folders += [target, posixpath.join(folders[-1], target)]
        return list(dict.fromkeys(folders))

    def _resolve(self, names: set[str]) -> set[str]:
        return {relative(posixpath.join(folder, name)) for name in names for folder in self._folders}

    @cached_property
    def _named(self) -> set[str]:
        return {self.path} if self.path else self._resolve(shell_text.words(self.command))

    @cached_property
    def _globs(self) -> list[str]:
        return [] if self.path else [name for name in self._named if "*" in name or "?" in name]

    @cached_property
    def _line_paths(self) -> list[set[str]]:
        return [set() if self.path else self._resolve(line.paths) for line in self.lines]


def _glob_matches(path: str, pattern: str) -> bool:
    return path.count("/") == pattern.count("/") and fnmatchcase(path, pattern)
