"""Writing files safely: whole or not at all, by appending, and under a lock. New files are private to their owner."""

import contextlib
import fcntl
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ctxagent.common.errors import InputError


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
    """Open a text file that takes the place of `path` only if the block ends well."""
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


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: Path, *, shared: bool = False, busy: Exception | None = None) -> Iterator[int]:
    """Hold a lock on an existing file or folder, and yield its descriptor. The kernel drops it if the process dies.

    If another process holds the lock, this waits for it, or raises `busy` if that is given.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (fcntl.LOCK_NB if busy else 0))
        except BlockingIOError as error:
            raise busy or error from None
        yield descriptor
    finally:
        os.close(descriptor)


class AppendLog:
    """A file of one JSON value a line that only grows. A kill or a full disk costs at most the line being written."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Iterator[tuple[int, Any]]:
        """Each value with its line number. Blank lines and lines that a kill cut short are passed over."""
        lines = self.path.read_bytes().split(b"\n") if self.path.exists() else []
        for number, line in enumerate(lines, 1):
            with contextlib.suppress(ValueError):
                yield number, json.loads(line)

    def append(self, line: str) -> None:
        """Add one line of JSON, given without its line end."""
        with open(self.path, "a+b", buffering=0, opener=private_opener) as file:
            intact, data = file.tell(), line.encode() + b"\n"
            try:
                if intact and os.pread(file.fileno(), 1, intact - 1) != b"\n":
                    data = b"\n" + data
                while data:
                    data = data[file.write(data) :]
            except OSError as error:
                error.filename = str(self.path)
                file.truncate(intact)
                raise

    def drop_unfinished_line(self) -> None:
        """Remove a last line that a kill cut short, for a file whose readers allow no such line in the middle."""
        with contextlib.suppress(FileNotFoundError), self.path.open("r+b") as file:
            data = file.read()
            start = data.rfind(b"\n") + 1
            try:
                json.loads(data[start:])
            except ValueError:
                file.truncate(start)
