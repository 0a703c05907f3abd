"""The state folder, and writes that are all or nothing. What is written here is private to its owner."""

import contextlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import platformdirs

from ctxagent.store.errors import InputError


def home() -> Path:
    chosen = os.environ.get("CTXAGENT_HOME")
    return Path(chosen).expanduser().resolve() if chosen else platformdirs.user_data_path("ctxagent")


def state_dir(*parts: str) -> Path:
    """A folder under the state folder, made on first use. It holds copies of private code, so it is private."""
    return make_private_folder(home().joinpath(*parts))


def make_private_folder(folder: Path) -> Path:
    """Make a folder and its missing parents for their owner alone. A folder that exists keeps its permissions."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except FileNotFoundError:
        if folder.parent == folder:
            raise
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def private_opener(path: str, flags: int) -> int:
    """An `opener` for `open`, with which a new file is its owner's alone."""
    return os.open(path, flags, 0o600)


def write_atomically(path: Path, data: bytes, mode: int = 0o600, *, durable: bool = False) -> None:
    """Write a file whole or not at all. With `durable`, not even a power cut leaves it empty."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """For output too large to build in memory. The file takes the place of `path` only if the block ends well."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Give a file's name, such as {path.name or 'out'}.jsonl.")
    path = path.resolve()
    make_private_folder(path.parent)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        opened = open(partial, "x", encoding="utf-8", opener=private_opener)  # noqa: SIM115
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check the path and its permissions.") from None
    try:
        with opened as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_tree(folder: Path) -> None:
    """Remove a folder even where a sandbox has taken permissions away from parts of it."""
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        return
    for parent, children, _ in os.walk(folder):
        for child in children:
            path = Path(parent, child)
            if not path.is_symlink():
                path.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def size_on_disk(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # A run may be at work in there.
                size += Path(parent, name).lstat().st_size
    return size
