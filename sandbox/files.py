"""Files as git sees them: bytes and one of four modes."""

import copy
import hashlib
import io
import os
import posixpath
import stat
import tarfile
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from os import pread
from pathlib import Path
from typing import BinaryIO

from ctxagent.common.home import state_dir

ROOT = "/testbed"

REGULAR = 0o100644
EXECUTABLE = 0o100755
SYMLINK = 0o120000
DIRECTORY = 0o040000

CHUNK_BYTES = 8 << 20
MAX_PROJECT_FILE_BYTES = 64 << 20

_WORTH_SPOOLING = 16 << 10


class File:
    """A file's content and mode. A symlink's `data` is its target.

    An `unread` file exists, but a limit kept its content in the sandbox. It has a `size` and no `data`.
    """

    source: str | None = None
    """A path in the snapshot that is known to have this content."""

    def __init__(self, data: bytes, mode: int = REGULAR, unread: bool = False, size: int | None = None) -> None:
        self._data = data
        self.mode = mode
        self.unread = unread
        self.size = len(data) if size is None else size

    def read(self, start: int, length: int) -> bytes:
        return self._data[start : start + length]

    @property
    def data(self) -> bytes:
        return self.read(0, self.size)

    def chunks(self) -> Iterator[bytes]:
        return (self.read(start, CHUNK_BYTES) for start in range(0, self.size, CHUNK_BYTES))

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()

    @property
    def is_text(self) -> bool:
        is_held = not self.unread and self.mode != DIRECTORY and self.size <= MAX_PROJECT_FILE_BYTES
        return is_held and b"\0" not in self.read(0, 8000)

    def with_mode(self, mode: int) -> "File":
        other = copy.copy(self)
        other.mode = mode
        return other

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, File) or (self.mode, self.unread) != (other.mode, other.unread):
            return False
        return self is other or self.unread or (self.size == other.size and self.sha256 == other.sha256)

    def __hash__(self) -> int:
        return hash((self.mode, self.unread or self.sha256))

    def __repr__(self) -> str:
        return f"File({self.read(0, 200)!r}, {self.mode:#o}, unread={self.unread}, size={self.size})"


class ProjectFile(File):
    """A regular file of the tree at `root`. Its content stays on disk, so that a file of any size can be moved."""

    def __init__(self, root: Path, source: str) -> None:
        self._place = root / source
        self.source = source
        status = self._place.stat()
        super().__init__(b"", git_mode(status.st_mode) or REGULAR, size=status.st_size)

    def read(self, start: int, length: int) -> bytes:
        with self._place.open("rb") as file:
            file.seek(start)
            return file.read(min(length, self.size))


FOLDER = File(b"", DIRECTORY)

Files = Mapping[str, File | None]
"""Paths are relative to the repository, or absolute if outside it. None is a file that does not exist."""


@dataclass(frozen=True)
class Change:
    path: str
    before: File | None
    after: File | None


def git_mode(st_mode: int) -> int | None:
    """Turn a file's mode into git's. None for sockets, pipes and devices, which are not kept."""
    if stat.S_ISREG(st_mode):
        return EXECUTABLE if st_mode & stat.S_IXUSR else REGULAR
    return {stat.S_IFLNK: SYMLINK, stat.S_IFDIR: DIRECTORY}.get(stat.S_IFMT(st_mode))


def read_file(root: Path, path: str) -> File | None:
    """What stands at `path`, without following a link. None for a folder, and for anything that git would not keep."""
    if not all(is_folder(root / folder) for folder in parents(path)) or not os.path.lexists(root / path):
        return None
    mode = git_mode((root / path).lstat().st_mode)
    if mode == SYMLINK:
        return File(os.fsencode(os.readlink(root / path)), mode)
    return None if mode in (None, DIRECTORY) else ProjectFile(root, path)


def write_file(place: Path, file: File) -> None:
    """Create a file, and the folders above it, with the permissions that git would give them."""
    place.parent.mkdir(parents=True, exist_ok=True)
    if file.mode == SYMLINK:
        place.symlink_to(os.fsdecode(file.data))
        return
    permissions = 0o777 if file.mode == EXECUTABLE else 0o666
    with open(os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, permissions), "wb") as output:
        output.writelines(file.chunks())


def is_folder(place: Path) -> bool:
    return place.is_dir() and not place.is_symlink()


def absolute(path: str) -> str:
    return posixpath.join(ROOT, path)


def relative(path: str) -> str:
    return posixpath.normpath(absolute(path)).removeprefix(ROOT + "/")


def stem(path: str) -> str:
    """The file's name without its last suffix."""
    return posixpath.splitext(posixpath.basename(path))[0]


def parents(path: str) -> Iterator[str]:
    while (path := posixpath.dirname(path)) not in ("", "/"):
        yield path


def pack(files: Mapping[str, File]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for path, file in sorted(files.items()):
            member = tarfile.TarInfo(absolute(path))
            member.mtime = time.time()
            member.mode = 0o644 if file.mode == REGULAR else 0o755
            if file.mode == SYMLINK:
                member.type, member.linkname = tarfile.SYMTYPE, file.data.decode(errors="surrogateescape")
            elif file.mode == DIRECTORY:
                member.type = tarfile.DIRTYPE
            else:
                member.size = file.size
            archive.addfile(member, io.BytesIO(file.data))
    return buffer.getvalue()


def unpack(data: bytes) -> dict[str, File]:
    files = {}
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for member in archive:
            if member.issym():
                files[relative(member.name)] = File(member.linkname.encode(errors="surrogateescape"), SYMLINK)
            elif member.isreg() and (content := archive.extractfile(member)):
                files[relative(member.name)] = File(content.read(), EXECUTABLE if member.mode & 0o100 else REGULAR)
    return files


class Spool:
    """One file without a name, which the system removes however this process ends."""

    def keep(self, file: File) -> File:
        """An equal file, whose content is no longer in memory unless it is small."""
        if type(file) is not File or file.unread or file.size < _WORTH_SPOOLING:
            return file
        offset = self._file.tell()
        self._file.write(file.data)
        self._file.flush()
        return _SpooledFile(self, offset, file)

    def read(self, offset: int, length: int) -> bytes:
        return pread(self._file.fileno(), length, offset)

    @cached_property
    def _file(self) -> BinaryIO:
        file = tempfile.TemporaryFile(dir=state_dir())  # noqa: SIM115 (it lives as long as the spool)
        weakref.finalize(self, file.close)
        return file


class _SpooledFile(File):
    def __init__(self, spool: Spool, offset: int, file: File) -> None:
        super().__init__(b"", file.mode, size=file.size)
        self._spool = spool
        self._offset = offset
        self.sha256 = file.sha256

    def read(self, start: int, length: int) -> bytes:
        return self._spool.read(self._offset + start, min(length, self.size - start))
