"""A patch taken apart into hunks, each of which is a fix, a test or a runner's setting. Any of them can be left out."""

import contextlib
import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ctxagent.agent.proof import syntax
from ctxagent.agent.proof.paths import is_code, is_settings, is_test, suffix
from ctxagent.agent.proof.runners.ranking import is_test_module
from ctxagent.sandbox.files import SYMLINK, Change, File
from ctxagent.sandbox.line_diff import encoding_of, hunks, split_lines
from ctxagent.sandbox.patch import pair_moves
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.trajectory import HunkRole

_MAX_SPLIT_BYTES = 2 << 20
_EXPECTATION = re.compile(r"(^|/)(expected|golden|snapshots)/|[._-](snap|golden|expected|approved)(\.\w+)?$")
_MAY_BE_A_LIBRARY = re.compile(r"(^|/)(test|testing)/")
_PACKAGE_SETTINGS = ("scripts", "jest", "vitest", "mocha", "ava", "nyc", "c8", "tap", "eslintConfig", "prettier", "xo")


@dataclass(frozen=True)
class Piece:
    """One hunk, or as much of it as has one role. The lines `old` became `new`, and both are None for a whole file."""

    path: str
    role: HunkRole
    old: range | None = None
    new: range | None = None

    @property
    def line(self) -> int:
        return self.new.start + 1 if self.new is not None else 0


class SplitPatch:
    """`check_files` are the files that an experiment has shown to belong to the proof's check, whatever their path.

    `launchers` are the scripts that start the project's tests and checks, which count as settings.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        changes: Sequence[Change],
        check_files: Collection[str] = (),
        launchers: Collection[str] = (),
    ) -> None:
        self._launchers = launchers
        self.snapshot = snapshot
        self.changes = {change.path: change for change in changes}
        self.check_files = sorted(check_files)
        self._pieces = {change.path: list(self._split(change)) for change in changes}
        self.pieces = [piece for pieces in self._pieces.values() for piece in pieces]
        self.fix = [piece for piece in self.pieces if piece.role == "fix"]

    def with_check_files(self, paths: Collection[str]) -> "SplitPatch":
        return SplitPatch(self.snapshot, list(self.changes.values()), paths) if paths else self

    def with_launchers(self, paths: Collection[str]) -> "SplitPatch":
        return SplitPatch(self.snapshot, list(self.changes.values()), self.check_files, paths) if paths else self

    def without(self, left_out: Iterable[Piece] = ()) -> dict[str, File | None]:
        """The files that differ from the base once every other piece is applied."""
        gone = set(left_out)
        files = {}
        for path, pieces in self._pieces.items():
            kept = [piece for piece in pieces if piece not in gone]
            if len(kept) == len(pieces):
                files[path] = self.changes[path].after
            elif kept:
                files[path] = _composed(self.changes[path], kept)
        return files

    def only(self, *roles: HunkRole) -> dict[str, File | None]:
        return self.without(piece for piece in self.pieces if piece.role not in roles)

    def paths(self, *roles: HunkRole) -> list[str]:
        return list(dict.fromkeys(piece.path for piece in self.pieces if piece.role in roles))

    @cached_property
    def written(self) -> dict[str, File]:
        """The files whose content the fix makes, which leaves out those that it only moves or deletes."""
        changes = self.changes.values()
        gone = {change.path: change.before for change in changes if change.before and not change.after}
        moved = pair_moves(
            gone, {change.path: change.after for change in changes if change.after and not change.before}
        )
        return {path: file for path in self.paths("fix") if (file := self.changes[path].after) and path not in moved}

    def added_lines(self, path: str) -> list[str]:
        """The lines that the fix adds to a file."""
        lines = split_lines(text_of(self.changes[path].after))
        spans = (range(len(lines)) if p.new is None else p.new for p in self._pieces[path] if p.role == "fix")
        return [lines[number] for span in spans for number in span]

    @cached_property
    def changes_no_code(self) -> bool:
        """Whether the fix is known to be nothing but comments and layout."""
        for path in self.paths("fix"):
            change = self.changes[path]
            if not _is_edit(change) or not change.before or not change.after or change.before.mode != change.after.mode:
                return False
            others = [piece for piece in self._pieces[path] if piece.role != "fix"]
            if not syntax.same_code(path, text_of(_composed(change, others)), text_of(change.after)):
                return False
        return True

    def _split(self, change: Change) -> Iterator[Piece]:
        path = change.path
        role = self._role_by_path(path)
        if not _is_edit(change):
            yield Piece(path, "test" if path in self.check_files else role)
        elif posixpath.basename(path) == "package.json" and role == "fix":
            yield from _package_pieces(change)
        else:
            old, new = text_of(change.before), text_of(change.after)
            sides = [self._line_roles(path, role, *texts) for texts in ((old, new), (new, old))]
            yield from list(_pieces(path, *sides)) or [Piece(path, role)]
            if role == "fix" and syntax.new_doctests(path, old, new):
                yield Piece(path, "test")

    def _line_roles(self, path: str, role: HunkRole, text: str, other: str) -> list[tuple[HunkRole, str]]:
        lines = split_lines(text)
        roles = [role] * len(lines)
        if role == "fix":
            tests = syntax.inline_test_lines(path, text, other)
            if path in self.check_files:
                tests |= set(range(len(lines))) - self._tests_itself(path, text)
            settings = syntax.settings_lines(path, text)
            roles = ["test" if n in tests else "settings" if n in settings else "fix" for n in range(len(lines))]
        return list(zip(roles, lines, strict=True))

    def _tests_itself(self, path: str, text: str) -> set[int]:
        """The lines of a script that are under test, if it has no other code of the project to test."""
        imported = re.findall(r"(?m)^\s*(?:from|import)\s+(\.|\w+)", text)
        stems = {
            posixpath.basename(name).removesuffix(".py") for name in (*self.snapshot.paths, *self.snapshot.folders)
        }
        is_alone = path.endswith(".py") and not any(name == "." or name in stems for name in imported)
        return syntax.unchecking_lines(text) if is_alone else set()

    def _role_by_path(self, path: str) -> HunkRole:
        if path in self._launchers or is_settings(path, self.snapshot.folders):
            return "settings"
        if is_test_module(path) or (not is_code(path) and _EXPECTATION.search(path)):
            return "test"
        if (folder := _MAY_BE_A_LIBRARY.search(path)) and is_code(path) and not is_test(path.replace(folder[0], "/")):
            # `src/testing/` is as often a library as a suite. A suite has tests in it, and no product beside it.
            inside = [*self.snapshot.under(path[: folder.end() - 1]), *self.changes]
            holds_tests = any(is_test_module(name) for name in inside if name.startswith(path[: folder.end()]))
            is_packaged = folder.start() > 0 and (folder[2] == "testing" or path.endswith(".py"))
            return "test" if holds_tests and not is_packaged else "fix"
        # An ending such as that of `pod_spec.go` or `openapi-spec.yaml` makes no test by itself.
        place, name = posixpath.split(path)
        return (
            "test" if is_test(path if name.startswith("test") else posixpath.join(place, f"_{suffix(path)}")) else "fix"
        )


def text_of(file: File | None) -> str:
    if not file or not file.is_text or file.size > _MAX_SPLIT_BYTES:
        return ""
    return file.data.decode(encoding_of(file.data))


def _is_edit(change: Change) -> bool:
    """Whether both sides are text that can be mixed line by line."""
    sides = [file for file in (change.before, change.after) if file and file.is_text and file.mode != SYMLINK]
    if len(sides) < 2 or max(file.size for file in sides) > _MAX_SPLIT_BYTES:
        return False
    return sides[0].mode == sides[1].mode or sides[0].sha256 != sides[1].sha256


def _pieces(path: str, old: list[tuple[HunkRole, str]], new: list[tuple[HunkRole, str]]) -> Iterator[Piece]:
    """Diff lines with their roles, so that a test's closing brace never stands in for one of the code."""
    for hunk in hunks(*([f"{role} {line}" for role, line in side] for side in (old, new))):
        at_old, at_new = hunk.old.start, hunk.new.start
        while at_old < hunk.old.stop or at_new < hunk.new.stop:
            # Lines that replace nothing go in first, as a new docstring must come before the code that was changed.
            is_insertion = at_new < hunk.new.stop and all(new[at_new][0] != r for r, _ in old[at_old : hunk.old.stop])
            role = new[at_new][0] if is_insertion else old[at_old][0]
            removed, added = _run_of(role, old, at_old, hunk.old.stop), _run_of(role, new, at_new, hunk.new.stop)
            at_old, at_new = removed.stop, added.stop
            texts = [*(old[n][1] for n in removed), *(new[n][1] for n in added)]
            is_mixed = (len(removed), len(added)) != (len(hunk.old), len(hunk.new))
            # The blank lines around a new test are no fix.
            is_spacing = role == "fix" and is_mixed and not "".join(texts).strip()
            yield Piece(path, "test" if is_spacing else role, removed, added)


def _run_of(role: HunkRole, lines: list[tuple[HunkRole, str]], start: int, stop: int) -> range:
    return range(start, next((number for number in range(start, stop) if lines[number][0] != role), stop))


def _composed(change: Change, kept: list[Piece]) -> File | None:
    """The file with some of its pieces."""
    before, after = change.before, change.after
    if not kept or not before or not after:
        return before
    if posixpath.basename(change.path) == "package.json" and kept[0].old is None:
        return _composed_package(change, lambda key: (key in _PACKAGE_SETTINGS) == (kept[0].role == "settings"))
    old, new = (
        [line.encode("latin-1") for line in split_lines(file.data.decode("latin-1"))] for file in (before, after)
    )
    lines, position = [], 0
    for piece in kept:
        if piece.old is not None and piece.new is not None:
            lines += [*old[position : piece.old.start], *new[piece.new.start : piece.new.stop]]
            position = piece.old.stop
    lines += old[position:]
    data = b"".join([*(line.removesuffix(b"\n") + b"\n" for line in lines[:-1]), *lines[-1:]])
    if any(piece.old is None for piece in kept) and not any(piece.role == "fix" for piece in kept):
        # The examples of a new function cannot stand without it, so doctest is given them by another way.
        examples = syntax.new_doctests(change.path, text_of(before), text_of(after))
        data += f"\n__test__ = {examples!a}\n".encode()
    return File(data, after.mode if any(piece.role == "fix" for piece in kept) else before.mode)


def _package_pieces(change: Change) -> Iterator[Piece]:
    """JSON has no lines that can be mixed, so a package.json has two pieces at most."""
    old, new = _package(change.before), _package(change.after)
    changed = {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)} if old and new else set()
    if changed.intersection(_PACKAGE_SETTINGS):
        yield Piece(change.path, "settings")
    if not changed or changed.difference(_PACKAGE_SETTINGS):
        yield Piece(change.path, "fix")


def _composed_package(change: Change, is_taken: Callable[[str], bool]) -> File:
    old, new = _package(change.before), _package(change.after)
    mixed = {key: value for key, value in old.items() if not is_taken(key)}
    mixed |= {key: value for key, value in new.items() if is_taken(key)}
    return File(json.dumps(mixed, indent=2).encode() + b"\n")


def _package(file: File | None) -> dict[str, object]:
    with contextlib.suppress(ValueError, RecursionError):
        if file and isinstance(fields := json.loads(file.data), dict):
            return fields
    return {}
