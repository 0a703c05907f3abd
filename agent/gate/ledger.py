"""Every state that each file has had in a run. A line keeps its identity for as long as it is unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ctxagent.agent.line_diff import Hunk, encoding_of, hunks, split_lines
from ctxagent.sandbox.files import FOLDER, Change, File
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.trajectory import CheckedCitation, FileRole, HunkEvidence


@dataclass(frozen=True)
class Origin:
    """The call that made a change, and what it cited."""

    reply: str
    citations: tuple[CheckedCitation, ...]


@dataclass(frozen=True, eq=False)
class Line:
    """`origin` is None for a line that the project came with."""

    text: str
    origin: Origin | None = None


@dataclass
class Version:
    """`since` is the number of the reply whose call left the file like this."""

    since: int
    file: File | None
    role: FileRole
    lines: list[Line] = field(default_factory=list)
    origin: Origin | None = None

    @cached_property
    def texts(self) -> list[str]:
        return [line.text for line in self.lines]

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        """Where each non-blank line stands, by its text as `view` shows it and as a command's output does."""
        data = self.file.data if self.file else b""
        latin = encoding_of(data) == "latin-1"
        positions: dict[str, list[int]] = {}
        for index, text in enumerate(self.texts):
            spellings = {text, text.encode("latin-1").decode(errors="replace")} if latin else {text}
            for key in filter(None, map(bare, spellings)):
                positions.setdefault(key, []).append(index)
        return positions


def bare(text: str) -> str:
    return text.replace("\ufeff", "").strip()


def texts_of(file: File | None) -> list[str]:
    """A file's lines without their ends, so that gaining a last newline changes no line."""
    if not file or not file.is_text:
        return []
    return [line.removesuffix("\n") for line in split_lines(file.data.decode(encoding_of(file.data)))]


class Ledger:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._versions: dict[str, list[Version]] = {}
        self._removed_by: dict[Line, Origin] = {}
        self.changed_paths: set[str] = set()

    def versions(self, path: str) -> list[Version]:
        if path not in self._versions:
            file = self.snapshot.read(path)
            lines = [Line(text) for text in texts_of(file)]
            self._versions[path] = [Version(0, file, "patch" if file else "scratch", lines)]
        return self._versions[path]

    def current(self, path: str) -> Version:
        return self.versions(path)[-1]

    def after(self, path: str, number: int) -> Version:
        """The file once the call of reply `number` had run."""
        return next(version for version in reversed(self.versions(path)) if version.since <= number)

    def earlier_state(self, path: str, file: File | None) -> Version | None:
        """A state of the file as part of the project that equals `file`. Not existing counts."""
        versions = reversed(self.versions(path))
        return next((v for v in versions if v.file == file and (v.role == "patch" or file is None)), None)

    def files(self, number: int | None = None) -> dict[str, Version]:
        """Every file that differs from the snapshot, now or after the reply `number`."""
        found = {p: self.current(p) if number is None else self.after(p, number) for p in sorted(self.changed_paths)}
        return {path: version for path, version in found.items() if version.file != self.versions(path)[0].file}

    def patch(self) -> list[Change]:
        return [
            Change(path, self.versions(path)[0].file, None if version.file == FOLDER else version.file)
            for path, version in self.files().items()
            if version.role == "patch"
        ]

    def next_lines(self, path: str, file: File | None, origin: Origin) -> tuple[list[Line], list[Hunk]]:
        """The lines that the file would have as `file`, and how they differ from its present ones."""
        base, now = self.versions(path)[0], self.current(path)
        texts = texts_of(file)
        differences = hunks(now.texts, texts)
        kept = _aligned(now.lines, differences)
        # A line that is put back is the project's own again.
        restored = {} if now is base else _aligned(base.lines, hunks(base.texts, texts))
        in_place = set(kept.values())
        lines = kept | {index: line for index, line in restored.items() if index not in kept and line not in in_place}
        for hunk in differences:
            heir = _first_origin(now.lines, hunk, origin)
            lines |= {index: Line(texts[index], heir) for index in hunk.new if index not in lines}
        return [lines[index] for index in range(len(texts))], differences

    def record(self, number: int, path: str, file: File | None, role: FileRole, origin: Origin) -> None:
        version = Version(number, file, role, origin=origin)
        if role == "patch":
            if earlier := self.earlier_state(path, file):
                version.lines, version.origin = earlier.lines, earlier.origin
            else:
                version.lines, _ = self.next_lines(path, file, origin)
                self._removed_by |= dict.fromkeys(set(self.current(path).lines) - set(version.lines), origin)
        self.versions(path).append(version)
        self.changed_paths.add(path)

    def evidence(self) -> Iterator[HunkEvidence]:
        """For each changed place in the patch, the calls that are answerable for it."""
        for change in self.patch():
            base, now = self.versions(change.path)[0], self.current(change.path)
            for hunk in hunks(base.texts, now.texts) or [Hunk(range(0), range(0))]:
                origins = [now.lines[index].origin for index in hunk.new]
                origins += [self._removed_by.get(base.lines[index]) for index in hunk.old]
                for origin in dict.fromkeys(filter(None, origins if any(origins) else [now.origin])):
                    line, citations = hunk.new.start + 1, list(origin.citations)
                    yield HunkEvidence(path=change.path, line=line, reply=origin.reply, citations=citations)


def _aligned(old: list[Line], differences: list[Hunk]) -> dict[int, Line]:
    """The old lines that survive, by their new position."""
    survivors: dict[int, Line] = {}
    start = position = 0
    for hunk in differences:
        survivors |= enumerate(old[start : hunk.old.start], position)
        start, position = hunk.old.stop, hunk.new.stop
    survivors |= enumerate(old[start:], position)
    return survivors


def _first_origin(old: list[Line], hunk: Hunk, origin: Origin) -> Origin:
    """A change to the model's own lines keeps their first citation."""
    replaced = [old[index].origin for index in hunk.old]
    if replaced and all(replaced):
        return replaced[0] or origin
    if replaced or any(citation.verdict == "valid" for citation in origin.citations):
        return origin
    neighbours = old[max(0, hunk.old.start - 1) : hunk.old.start + 1]
    return next((line.origin for line in neighbours if line.origin), origin)
