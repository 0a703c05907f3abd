"""Handing a large tree from a repository's last snapshot to its next, so that an edit does not cost a whole copy.

Hard links would be simpler, but making the folders costs nearly as much as a copy, and `ls -l` would show the links.
A snapshot that gave up its tree keeps the files that were replaced, and the name of its heir. So it can be put together
again for `verify` and `apply`.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ctxagent.common.files import locked, remove_tree
from ctxagent.common.home import state_dir
from ctxagent.sandbox.copying import Blob, copy_files
from ctxagent.sandbox.files import parents
from ctxagent.sandbox.git import blobs

MIN_FILES = 2000  # Fewer are copied in a moment.


def superseded_snapshots() -> Path:
    return state_dir("cache", "superseded")


def take_over_tree(repo: Path, stamps: Mapping[str, str], tree: Path, name: str) -> dict[str, Blob]:
    """Move an unused snapshot's files to the empty `tree` of the snapshot `name`, and return the blobs of those moved.

    `stamps` holds the mode, size and times of each file that the new snapshot needs. Only a file with the same stamp
    is kept.
    """
    if len(stamps) < MIN_FILES:
        return {}
    (tree.parent / "stamps").write_text(json.dumps(stamps))
    for folder in _snapshots_of(repo):
        with contextlib.suppress(BlockingIOError, FileNotFoundError), locked(folder, busy=BlockingIOError()):
            earlier = json.loads((folder / "stamps").read_text())
            files = blobs((folder / "blobs").read_bytes())
            remove_tree(target := superseded_snapshots() / folder.name)
            (folder / "heir").write_text(name)
            folder.rename(target)  # From here on, nobody takes it for a whole snapshot.
            stale = [path for path in files if earlier.get(path) != stamps.get(path)]
            _move_files(target / "tree", stale, target / "replaced")
            for git_folder in target.glob("git-*/"):
                remove_tree(git_folder)
            (target / "tree").rename(tree)
            for path in stale:
                del files[path]
            return files
    return {}


def restore_tree(folder: Path, tree: Path) -> None:
    """Copy the files of a superseded snapshot into `tree`. The caller must check their digest."""
    missing, seen = set(blobs((folder / "blobs").read_bytes())), set()
    while folder.parent == superseded_snapshots() and folder not in seen:
        seen.add(folder)
        replaced = {path for path in missing if _is_file_in(folder / "replaced", path)}
        copy_files(folder / "replaced", sorted(replaced), tree)
        missing -= replaced
        heir = (folder / "heir").read_text()
        whole = state_dir("cache", "snapshots") / heir
        folder = whole if whole.exists() else superseded_snapshots() / heir
    copy_files(folder / "tree", sorted(missing), tree)


def _is_file_in(folder: Path, path: str) -> bool:
    return os.path.isfile(place := f"{folder}/{path}") or os.path.islink(place)


def _snapshots_of(repo: Path) -> list[Path]:
    """The newest comes first."""
    found = []
    for folder in state_dir("cache", "snapshots").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if (folder / "source").read_bytes() == os.fsencode(repo):
                found.append((folder.stat().st_mtime, folder))
    return [folder for _, folder in sorted(found, reverse=True)]


def _move_files(source: Path, paths: Iterable[str], target: Path) -> None:
    """Move files, and remove the folders that this leaves empty."""
    folders: set[str] = set()
    for path in paths:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        (source / path).rename(target / path)
        folders.update(parents(path))
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            (source / folder).rmdir()
