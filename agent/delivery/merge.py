"""Working out what a patch makes of files that may have changed since the run, without writing to them."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ctxagent.common.diffs import FileDiff, patch_bytes, read_patch, touched_paths
from ctxagent.common.errors import InputError
from ctxagent.sandbox.files import REGULAR, SYMLINK, File, read_file, write_file
from ctxagent.sandbox.line_diff import merged
from ctxagent.sandbox.patch import apply_patch

Bases = Callable[[str], Iterable[File | None]]
"""Gives the contents that a path may have had when the run began. The patch itself says which is the right one."""


class Conflict(InputError):
    """The patch cannot be combined with what the files hold now."""


@dataclass
class Merge:
    """`files` holds each path's new content, or None to delete it. `moves` leads from a new path to its old one.

    `shared` names the files that hold someone else's changes as well as the patch's.
    """

    files: dict[str, File | None] = field(default_factory=dict)
    moves: dict[str, str] = field(default_factory=dict)
    shared: list[str] = field(default_factory=list)


def merge_patch(patch: bytes, folder: Path, bases: Bases, work: Path) -> Merge:
    """Apply the patch to the exact files that it was made against, and merge the result with what `folder` holds.

    The result's files lie in the empty folder `work`.
    """
    for path in touched_paths(patch):
        if not {"", ".", "..", ".git"}.isdisjoint(path.lower().split("/")):
            raise InputError(f"the patch names {path}, which is no file of the project")
    result, edits = Merge(), []
    for diff in read_patch(patch):
        if diff.old_path and diff.new_path and not diff.old_blob:  # A move or a new mode, which fits any content.
            now = read_file(folder, diff.old_path)
            if now is None or (diff.new_mode and now.mode == SYMLINK):
                raise Conflict(f"{diff.old_path} is no longer there")
            if diff.new_path != diff.old_path and read_file(folder, diff.new_path):
                raise Conflict(f"the patch moves a file to {diff.new_path}, which exists already")
            if next(filter(None, bases(diff.old_path)), now).sha256 != now.sha256:
                result.shared.append(diff.new_path)
            result.files.setdefault(diff.old_path, None)
            result.files[diff.new_path] = now.with_mode(diff.new_mode or now.mode)
            result.moves[diff.new_path] = diff.old_path
        else:
            edits.append(diff)
    before = {diff.old_path: _base(diff, diff.old_path, folder, bases) for diff in edits if diff.old_path}
    for path, file in before.items():
        write_file(work / path, file)
    if edits:
        apply_patch(work, patch_bytes("".join(diff.text for diff in edits)))
    for path in dict.fromkeys(diff.path for diff in edits):
        base, now, patched = before.get(path), read_file(folder, path), read_file(work, path)
        if now == patched:
            continue
        if now != base:
            patched = _merged_file(path, base, now, patched)
            result.shared.append(path)
        result.files[path] = patched
    return result


def blob_id(file: File) -> str:
    """The name that git gives to this content."""
    digest = hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    for chunk in file.chunks():
        digest.update(chunk)
    return digest.hexdigest()


def _base(diff: FileDiff, path: str, folder: Path, bases: Bases) -> File:
    for candidates in (bases(path), [read_file(folder, path)]):
        for file in filter(None, candidates):
            if blob_id(file).startswith(diff.old_blob or "?"):
                return File(file.data, diff.old_mode or REGULAR)
    raise Conflict(f"{path} has changed, and what it held when the run began is no longer on this machine")


def _merged_file(path: str, base: File | None, ours: File | None, theirs: File | None) -> File:
    if base is None:
        raise Conflict(f"the patch creates {path}, which exists with other content")
    if ours is None:
        raise Conflict(f"the patch changes {path}, which is no longer there")
    if theirs is None:
        raise Conflict(f"the patch deletes {path}, which has changed")
    if SYMLINK in (base.mode, ours.mode, theirs.mode):
        raise Conflict(f"{path} has changed, and a link cannot be merged")
    if ours.data in (base.data, theirs.data):
        data: bytes | None = theirs.data
    elif base.is_text and ours.is_text and theirs.is_text:
        data = merged(base.data, ours.data, theirs.data)
    else:
        raise Conflict(f"{path} has changed, and a binary file cannot be merged")
    if data is None:
        raise Conflict(f"{path} has changed at or beside the lines that the patch changes")
    return File(data, ours.mode if theirs.mode == base.mode else theirs.mode)
