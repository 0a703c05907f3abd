"""Every state that each file has had in a run. A line keeps its identity for as long as it is unchanged."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ctxagent.agent.gate.encodings import known_encoding, wide_encoding
from ctxagent.sandbox.files import FOLDER, MAX_PROJECT_FILE_BYTES, Change, File, Spool
from ctxagent.sandbox.line_diff import Hunk, encoding_of, hunks
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.trajectory import CheckedCitation, FileRole, HunkEvidence


@dataclass(frozen=True)
class EditOrigin:
    """The call that made a change, and what it cited."""

    reply: str
    citations: tuple[CheckedCitation, ...]

    @property
    def calls(self) -> tuple["EditOrigin", ...]:
        return (self,)


@dataclass(frozen=True)
class Inherited(EditOrigin):
    """A change that this round began with. `earlier` holds the calls behind it, of which a person's change has none."""

    earlier: tuple[EditOrigin, ...] = ()

    @property
    def calls(self) -> tuple[EditOrigin, ...]:
        return self.earlier


@dataclass(eq=False, slots=True)
class Line:
    """`origin` is None for a line that the project came with. `serial` is its place in its file's `pool`, if any.

    A line is `rewritten` if it came from a change to lines that the model had not seen whole, such as a formatter's.
    """

    text: str
    origin: EditOrigin | None = None
    serial: int = -1
    rewritten: bool = False

    @property
    def is_own(self) -> bool:
        """Whether the model wrote it, and so may change it again without looking and without evidence."""
        return not self.was_there and not self.rewritten

    @property
    def was_there(self) -> bool:
        """Whether the model found it there: in the project, or in the patch that this round began with."""
        return self.origin is None or isinstance(self.origin, Inherited)


class Version:
    """One state of a file. `since` is the number of the reply whose call left the file like this.

    Unless its `lines` are given, they are all new, and are read from the file when they are first needed.
    """

    def __init__(
        self,
        since: int,
        file: File | None,
        role: FileRole,
        origin: EditOrigin | None = None,
        lines: list[Line] | None = None,
    ) -> None:
        self.since = since
        self.file = file
        self.role = role
        self.origin = origin
        self._lines = lines
        self._pool: list[Line] = []
        self._runs: list[slice] = []

    @property
    def lines(self) -> list[Line]:
        if self._runs:
            return [line for run in self._runs for line in self._pool[run]]
        if self._lines is None:
            self._lines = [Line(text, self.origin) for text in texts_of(self.file)]
        return self._lines

    @property
    def texts(self) -> list[str]:
        return [line.text for line in self.lines]

    @cached_property
    def legacy_encoding(self) -> str | None:
        """None unless the `lines` are the file's bytes read as Latin-1. Then it is the encoding that `view` reads."""
        if not (self.file and self.file.is_text and encoding_of(self.file.data) == "latin-1"):
            return None
        return None if wide_encoding(self.file.data) else known_encoding(self.file.data) or "latin-1"

    @cached_property
    def squeezed(self) -> str:
        return squeeze("".join(readable_texts(self.file)))

    @cached_property
    def bare_texts(self) -> set[str]:
        return {text for line in self.lines for text in spellings(line.text, self.legacy_encoding)} - {""}

    def retire(self, pool: list[Line], spool: Spool) -> None:
        """Shrink to the size of its changes: the content goes to disk, and the lines become runs of `pool`."""
        self.file = self.file and spool.keep(self.file)
        if not self._lines:
            return
        runs: list[list[int]] = []
        for line in self._lines:
            if line.serial < 0:
                line.serial = len(pool)
                pool.append(line)
            if not runs or line.serial != runs[-1][1]:
                runs.append([line.serial, line.serial])
            runs[-1][1] += 1
        self._pool, self._runs, self._lines = pool, [slice(*run) for run in runs], None


def spellings(text: str, legacy_encoding: str | None) -> tuple[str, ...]:
    """A line as `view` shows it, and as a command's output does."""
    if legacy_encoding and not text.isascii():
        data = text.encode("latin-1")
        return tuple({bare(data.decode(name, errors="replace")) for name in ("latin-1", "utf-8", legacy_encoding)})
    return (bare(text),)


def squeeze(text: str) -> str:
    """Take out what a formatter adds, removes or replaces."""
    return re.sub(r"""[\s'"(),;]+""", "", text)


def bare(text: str) -> str:
    return text.replace("\ufeff", "").strip()


def texts_of(file: File | None) -> list[str]:
    """A file's lines without their ends, so that gaining a last newline changes no line."""
    return _split(file, encoding_of)


def readable_texts(file: File | None) -> list[str]:
    """The same lines in the file's own encoding, where that is known."""
    return _split(file, lambda data: known_encoding(data) or "latin-1")


def _split(file: File | None, encoding_for: Callable[[bytes], str]) -> list[str]:
    if not file or not file.size or file.unread or file.size > MAX_PROJECT_FILE_BYTES:
        return []
    may_be_wide = file.read(0, 2) in (b"\xff\xfe", b"\xfe\xff", b"\0\0")
    wide = wide_encoding(file.data) if may_be_wide else None
    if not (wide or file.is_text):
        return []
    data = file.data
    return data.decode(wide or encoding_for(data)).removesuffix("\n").split("\n")


class FileTracker:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._versions: dict[str, list[Version]] = {}
        self._removed_by: dict[Line, EditOrigin] = {}
        self._pools: dict[str, list[Line]] = {}
        self._proposed: dict[str, tuple[object, list[Hunk]]] = {}
        self._spool = Spool()
        self.changed_paths: set[str] = set()
        self.rewritten_paths: set[str] = set()
        self._inherited_paths: set[str] = set()
        self._last_change: dict[str, EditOrigin] = {}

    def versions(self, path: str) -> list[Version]:
        if path not in self._versions:
            file = self.snapshot.read(path)
            self._versions[path] = [Version(0, file, "patch" if file else "scratch")]
        return self._versions[path]

    def current(self, path: str) -> Version:
        return self.versions(path)[-1]

    def in_patch(self, path: str) -> bool:
        """Whether a file stands there now that belongs to the project or to the patch."""
        if path not in self.changed_paths:
            return path in self.snapshot
        now = self.current(path)
        return now.role == "patch" and now.file not in (None, FOLDER)

    def after(self, path: str, number: int) -> Version:
        """The file once the call of reply `number` had run."""
        return next(version for version in reversed(self.versions(path)) if version.since <= number)

    def was_there(self, path: str) -> bool:
        """Whether the file was the project's or the patch's before the first call."""
        return path in self.snapshot or path in self._inherited_paths

    def was_removed_earlier(self, line: Line) -> bool:
        """Whether the patch that this round began with takes the line out of the project."""
        return isinstance(self._removed_by.get(line), Inherited)

    def earlier_state(self, path: str, file: File | None, *, this_round: bool = False) -> Version | None:
        """A state of the file as part of the project that equals `file`. Not existing counts."""
        versions = reversed(self.versions(path)[1 if this_round and path in self._inherited_paths else 0 :])
        return next((v for v in versions if v.file == file and (v.role == "patch" or file is None)), None)

    def files(self, number: int | None = None) -> dict[str, Version]:
        """Every file that differs from the snapshot, now or after the reply `number`."""
        found = {p: self.current(p) if number is None else self.after(p, number) for p in sorted(self.changed_paths)}
        return {path: version for path, version in found.items() if version.file != self.versions(path)[0].file}

    def patch(self) -> list[Change]:
        return [
            Change(path, self.versions(path)[0].file, _as_in_git(version.file))
            for path, version in self.files().items()
            if version.role == "patch"
        ]

    def inherited(self) -> list[Change]:
        """The patch that this round began with."""
        return [
            Change(path, self.versions(path)[0].file, _as_in_git(self.after(path, 0).file))
            for path in sorted(self._inherited_paths)
        ]

    def interdiff(self) -> list[Change]:
        """What this round has changed in the patch that it began with."""
        before = {change.path: change.after for change in self.inherited()}
        after = {change.path: change.after for change in self.patch()}
        pairs = {
            path: [side.get(path, self.versions(path)[0].file) for side in (before, after)]
            for path in sorted(before.keys() | after.keys())
        }
        return [Change(path, old, new) for path, (old, new) in pairs.items() if old != new]

    def inherit(self, path: str, file: File | None, role: FileRole, evidence: Sequence[HunkEvidence]) -> None:
        """Begin with a file as the last round left it. `evidence` is what stands behind its hunks."""

        def origin_of(items: Sequence[HunkEvidence]) -> Inherited:
            return Inherited("", (), tuple(EditOrigin(item.reply, tuple(item.citations)) for item in items))

        base = self.versions(path)[0]
        self.record(0, path, file, role, origin_of(evidence))
        self._inherited_paths.update([path] if role == "patch" else [])
        if role == "scratch" or len({item.line for item in evidence}) < 2:
            return
        lines, differences = self.current(path).lines, hunks(base.texts, self.current(path).texts)
        starts = [hunk.new.start + 1 for hunk in differences]
        behind: list[list[HunkEvidence]] = [[] for _ in differences]
        for item in evidence if differences else ():
            behind[max(0, bisect_right(starts, item.line) - 1)].append(item)
        for hunk, origin in zip(differences, map(origin_of, behind), strict=True):
            self._removed_by |= dict.fromkeys((base.lines[index] for index in hunk.old), origin)
            for index in hunk.new:
                lines[index].origin = origin

    def next_lines(
        self, path: str, file: File | None, origin: EditOrigin, *, rewritten: bool = False
    ) -> tuple[list[Line], list[Hunk]]:
        """The lines that the file would have as `file`, and how they differ from its present ones."""
        base, now = self.versions(path)[0], self.current(path)
        old, texts = now.lines, texts_of(file)
        # One change is looked at several times before it is recorded, and its diff is the costly part.
        change = now, file and file.sha256
        if self._proposed.get(path, (None,))[0] != change:
            self._proposed[path] = change, hunks([line.text for line in old], texts)
        differences = self._proposed[path][1]
        lines = _aligned(old, differences, len(texts))
        # A line that is put back is the project's own again.
        if now is not base and (removed := set(base.lines).difference(lines)):
            added = {texts[index] for hunk in differences for index in hunk.new}
            if any(line.text in added for line in removed):
                restored = _aligned(base.lines, hunks(base.texts, texts), len(texts))
                lines = [
                    kept or (back if back in removed else None) for kept, back in zip(lines, restored, strict=True)
                ]
        for hunk in differences:
            heir = _first_origin(old, hunk, origin)
            for index in hunk.new:
                lines[index] = lines[index] or Line(texts[index], heir, rewritten=rewritten)
        return list(filter(None, lines)), differences

    def record(
        self, number: int, path: str, file: File | None, role: FileRole, origin: EditOrigin, *, rewritten: bool = False
    ) -> None:
        versions = self.versions(path)
        if role == "scratch":
            version = Version(number, file, role, origin, [])
        elif earlier := self.earlier_state(path, file):
            version = Version(number, file, role, earlier.origin, earlier.lines)
            if path in self._inherited_paths:
                self._removed_by |= dict.fromkeys(set(versions[-1].lines).difference(version.lines), origin)
        elif len(versions) == 1 and None in (file, versions[0].file):  # No line need be read for either half of a move.
            version = Version(number, file, role, origin)
        else:
            version = Version(number, file, role, origin, self.next_lines(path, file, origin, rewritten=rewritten)[0])
            self._removed_by |= dict.fromkeys(set(versions[-1].lines).difference(version.lines), origin)
        if len(versions) > 1:
            versions[-1].retire(self._pools.setdefault(path, []), self._spool)
        versions.append(version)
        self.rewritten_paths.update([path] if rewritten else [])
        self.changed_paths.add(path)
        self._last_change[path] = origin

    def evidence(self) -> Iterator[HunkEvidence]:
        """For each changed place in the patch, the calls that are answerable for it."""
        for change in self.patch():
            base, first, *later = self.versions(change.path)
            now = self.current(change.path)
            is_whole = not later and None in (change.before, change.after)
            old, new = ([], []) if is_whole else (base.lines, now.lines)
            deleted_by = first.origin if first.file is None else None
            for hunk in hunks([line.text for line in old], [line.text for line in new]) or [Hunk(range(0), range(0))]:
                origins = [new[index].origin for index in hunk.new]
                origins += [self._removed_by.get(old[index], deleted_by) for index in hunk.old]
                yield from _evidence(change.path, hunk, origins if any(origins) else [now.origin])

    def interdiff_evidence(self) -> Iterator[HunkEvidence]:
        """The same for each place that this round has changed."""
        for change in self.interdiff():
            is_edit = None not in (change.before, change.after)
            old, new = (self.after(change.path, 0).lines, self.current(change.path).lines) if is_edit else ([], [])
            for hunk in hunks([line.text for line in old], [line.text for line in new]) or [Hunk(range(0), range(0))]:
                origins = [new[index].origin for index in hunk.new]
                origins += [self._removed_by.get(old[index]) for index in hunk.old]
                own = [origin for origin in origins if origin and not isinstance(origin, Inherited)]
                yield from _evidence(change.path, hunk, own or [self._last_change[change.path]])


def _evidence(path: str, hunk: Hunk, origins: Sequence[EditOrigin | None]) -> Iterator[HunkEvidence]:
    for call in dict.fromkeys(call for origin in dict.fromkeys(origins) if origin for call in origin.calls):
        yield HunkEvidence(path=path, line=hunk.new.start + 1, reply=call.reply, citations=list(call.citations))


def _as_in_git(file: File | None) -> File | None:
    return None if file == FOLDER else file


def _aligned(old: list[Line], differences: list[Hunk], length: int) -> list[Line | None]:
    """The old lines that survive, at their new positions in a file of `length` lines."""
    lines: list[Line | None] = [None] * length
    start = position = 0
    for hunk in differences:
        lines[position : hunk.new.start] = old[start : hunk.old.start]
        start, position = hunk.old.stop, hunk.new.stop
    lines[position:] = old[start:]
    return lines


def _first_origin(old: list[Line], hunk: Hunk, origin: EditOrigin) -> EditOrigin:
    """A change to the model's own lines keeps their first citation."""
    replaced = [old[index] for index in hunk.old]
    if replaced and all(line.is_own for line in replaced):
        return replaced[0].origin or origin
    if replaced or any(citation.verdict == "valid" for citation in origin.citations):
        return origin
    neighbours = old[max(0, hunk.old.start - 1) : hunk.old.start + 1]
    return next((line.origin for line in neighbours if line.origin and line.is_own), origin)


def line_distance(one: File | None, other: File | None) -> int:
    """Count the lines in which two files differ. Any other difference counts as one."""
    if one == other:
        return 0
    return sum(len(hunk.old) + len(hunk.new) for hunk in hunks(texts_of(one), texts_of(other))) or 1
