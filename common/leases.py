"""Folders that are known to be in use. The kernel drops a lease when its process dies, however it dies."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from ctxagent.common.files import locked, remove_tree
from ctxagent.common.home import state_dir


class Lease:
    """A shared lock on a folder, which keeps `remove_unless_leased` away from it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = contextlib.ExitStack()
        self._lock.enter_context(locked(folder, shared=True))
        if not folder.exists():
            self.release()
            raise FileNotFoundError(folder)

    def release(self) -> None:
        self._lock.close()

    def discard(self) -> None:
        remove_tree(self.folder)
        self.release()


def lease_existing(folder: Path) -> Lease | None:
    try:
        lease = Lease(folder)
    except FileNotFoundError:
        return None
    os.utime(folder)  # Eviction goes by last use.
    return lease


def lease_temporary() -> Lease:
    """A new folder that `sweep_temporary` removes if this process dies before discarding it."""
    while True:
        folder = state_dir("work") / uuid.uuid4().hex[:16]
        folder.mkdir()
        if lease := lease_existing(folder):  # Another process may sweep it before it is locked.
            return lease


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a leased folder, and remove it when the block ends."""
    lease = lease_temporary()
    try:
        yield lease.folder
    finally:
        lease.discard()


def publish(built: Lease, target: Path) -> Lease:
    """Move a finished folder into a cache. If another process got there first, use that one."""
    try:
        built.folder.rename(target)
    except OSError:
        if not target.exists():
            raise
        built.discard()
        return Lease(target)
    built.folder = target
    return built


def remove_unless_leased(folder: Path) -> bool:
    try:
        with locked(folder, busy=BlockingIOError()):
            # Renamed first, so that a kill midway never leaves half an entry in a cache.
            remove_tree(folder.rename(state_dir("work") / f"removed-{uuid.uuid4().hex[:16]}"))
    except (BlockingIOError, FileNotFoundError):
        return False
    return True


def sweep_temporary() -> int:
    return sum(remove_unless_leased(folder) for folder in list(state_dir("work").iterdir()))


def evict(cache: Path, keep: int) -> None:
    for _, folder in sorted(_last_uses(cache), reverse=True)[keep:]:
        remove_unless_leased(folder)


def _last_uses(cache: Path) -> Iterator[tuple[float, Path]]:
    for folder in cache.iterdir():
        try:
            yield folder.stat().st_mtime, folder
        except FileNotFoundError:
            continue
