"""Copying many files quickly, and working out git's ids of their content on the way.

For a large tree this file also runs as a script, once for each core. It imports only the standard library for that.
"""

import errno
import hashlib
import marshal
import os
import stat
import subprocess
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

Blob = tuple[int, str]
"""A file's mode and object id, as git has them."""

_CHUNK_BYTES = 1 << 20
_FILES_PER_PROCESS = 1000  # Fewer are copied in the time that a process takes to start.
_MAX_PROCESSES = 8
_BATCH_FILES = 500
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_UNREADABLE = (FileNotFoundError, PermissionError)


def copy_files(source: os.PathLike[str], paths: Iterable[str], target: os.PathLike[str]) -> dict[str, Blob]:
    """Copy files and links with their permissions and times, and return the blob of each copy."""
    names, places = list(paths), (os.fspath(source), os.fspath(target))
    processes = min(os.cpu_count() or 1, _MAX_PROCESSES, len(names) // _FILES_PER_PROCESS)
    if processes < 2:
        return _copy(names, *places)
    # Neighbours stay together, as they share folders. Each process gets some of every part of the tree.
    batches = [names[start : start + _BATCH_FILES] for start in range(0, len(names), _BATCH_FILES)]
    shares = [[name for batch in batches[number::processes] for name in batch] for number in range(processes)]
    with ThreadPoolExecutor(processes) as pool:
        copied = list(pool.map(lambda share: _copy_in_process(share, *places), shares))
    return {path: blob for share in copied for path, blob in share.items()}


def blob_at(place: str) -> Blob | None:
    """Hash a file or a link. None for anything that git would not keep."""
    status = os.lstat(place)
    if stat.S_ISLNK(status.st_mode):
        return stat.S_IFLNK, _object_id(b"blob", os.fsencode(os.readlink(place)))
    if not stat.S_ISREG(status.st_mode):
        return None
    hashed = hashlib.sha1(b"blob %d\0" % status.st_size, usedforsecurity=False)
    with open(place, "rb", buffering=0) as file:
        while chunk := file.read(min(status.st_size, _CHUNK_BYTES)):
            hashed.update(chunk)
    return _mode(status), hashed.hexdigest()


def tree_id(blobs: Mapping[str, Blob]) -> str:
    """The id that `git write-tree` would give these files."""
    folders: list[bytes] = [b""]
    entries: list[list[bytes]] = [[]]

    def close_folder() -> None:
        name = folders.pop()[len(folders[-1]) : -1]
        tree = _object_id(b"tree", b"".join(entries.pop()))
        entries[-1].append(b"40000 %s\0%s" % (name, bytes.fromhex(tree)))

    # Whole paths sort as git sorts the entries of each tree.
    for path, (mode, blob) in sorted((os.fsencode(path), blob) for path, blob in blobs.items()):
        while not path.startswith(folders[-1]):
            close_folder()
        while (slash := path.find(b"/", len(folders[-1]))) >= 0:
            folders.append(path[: slash + 1])
            entries.append([])
        entries[-1].append(b"%o %s\0%s" % (mode, path[len(folders[-1]) :], bytes.fromhex(blob)))
    while len(folders) > 1:
        close_folder()
    return _object_id(b"tree", b"".join(entries[0]))


def _object_id(kind: bytes, data: bytes) -> str:
    return hashlib.sha1(b"%s %d\0%s" % (kind, len(data), data), usedforsecurity=False).hexdigest()


def _mode(status: os.stat_result) -> int:
    return 0o100755 if status.st_mode & stat.S_IXUSR else 0o100644


def _copy(paths: list[str], source: str, target: str) -> dict[str, Blob]:
    names: dict[str, list[str]] = {}
    for path in paths:
        folder, slash, name = path.rpartition("/")
        names.setdefault(folder + slash, []).append(name)
    blobs = {}
    for folder, files in names.items():
        _make_folder(f"{target}/{folder}")
        # Open folders spare the kernel a walk down two long paths for each file.
        opened = [os.open(f"{source}/{folder}", _FOLDER)]
        try:
            opened.append(os.open(f"{target}/{folder}", _FOLDER))
            for name in files:
                try:
                    blob = _copy_file(name, *opened) or blob_at(f"{target}/{folder}{name}")
                except OSError as error:
                    error.filename = f"{source if isinstance(error, _UNREADABLE) else target}/{folder}{name}"
                    raise
                if blob:
                    blobs[folder + name] = blob
        finally:
            for descriptor in opened:
                os.close(descriptor)
    return blobs


def _make_folder(place: str) -> None:
    try:
        os.mkdir(place)
    except FileExistsError:
        return
    except FileNotFoundError:
        os.makedirs(place, exist_ok=True)


def _copy_file(name: str, source: int, target: int) -> Blob | None:
    """Copy one file between two open folders. Returns its blob if the whole content was in memory."""
    try:
        reader = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=source)
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
        return None
    try:
        status = os.fstat(reader)
        writer = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=target)
        try:
            data = os.read(reader, min(status.st_size + 1, _CHUNK_BYTES))
            is_whole = os.write(writer, data) == len(data) == status.st_size
            if not is_whole:
                os.lseek(reader, os.lseek(writer, 0, os.SEEK_CUR), os.SEEK_SET)
                with open(writer, "wb", closefd=False) as rest:
                    rest.writelines(iter(lambda: os.read(reader, _CHUNK_BYTES), b""))
            os.fchmod(writer, stat.S_IMODE(status.st_mode))
            os.utime(writer, ns=(status.st_atime_ns, status.st_mtime_ns))
        finally:
            os.close(writer)
    finally:
        os.close(reader)
    return (_mode(status), _object_id(b"blob", data)) if is_whole else None


def _copy_in_process(paths: list[str], source: str, target: str) -> dict[str, Blob]:
    """Threads would mostly wait for each other's turn in the interpreter."""
    command = [sys.executable, "-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}", __file__]
    done = subprocess.run(command, input=marshal.dumps((paths, source, target)), capture_output=True)
    if done.returncode:
        raise OSError(f"A process that copied files ended with {done.returncode}")
    blobs, error = marshal.loads(done.stdout)
    if error:
        raise OSError(*error)
    return dict(blobs)


def _main() -> None:
    try:
        answer = marshal.dumps((_copy(*marshal.loads(sys.stdin.buffer.read())), None))
    except OSError as error:
        answer = marshal.dumps((None, (error.errno, error.strerror, error.filename)))
    sys.stdout.buffer.write(answer)


if __name__ == "__main__":
    _main()
