"""Files as git sees them: bytes and one of four modes."""

import io
import posixpath
import stat
import tarfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

ROOT = "/testbed"

REGULAR = 0o100644
EXECUTABLE = 0o100755
SYMLINK = 0o120000
DIRECTORY = 0o040000


@dataclass(frozen=True)
class File:
    """A symlink's `data` is its target. An `unread` file exists, but was too large or one too many to fetch."""

    data: bytes
    mode: int = REGULAR
    unread: bool = False

    @property
    def is_text(self) -> bool:
        return not self.unread and self.mode != DIRECTORY and b"\0" not in self.data[:8000]


FOLDER = File(b"", DIRECTORY)

Files = Mapping[str, File | None]
"""Paths are relative to the repository, or absolute if outside it. None is a file that does not exist."""


@dataclass(frozen=True)
class Change:
    path: str
    before: File | None
    after: File | None


def git_mode(st_mode: int) -> int | None:
    """None for sockets, pipes and devices, which are not kept."""
    if stat.S_ISREG(st_mode):
        return EXECUTABLE if st_mode & stat.S_IXUSR else REGULAR
    return {stat.S_IFLNK: SYMLINK, stat.S_IFDIR: DIRECTORY}.get(stat.S_IFMT(st_mode))


def absolute(path: str) -> str:
    return posixpath.join(ROOT, path)


def relative(path: str) -> str:
    return posixpath.normpath(absolute(path)).removeprefix(ROOT + "/")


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
                member.size = len(file.data)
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
