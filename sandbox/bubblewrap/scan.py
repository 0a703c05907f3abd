"""Finding what changed by looking at an overlay's upper folder, whose size does not depend on the repository's."""

import os
import stat
import time
from pathlib import Path
from typing import NamedTuple

from ctxagent.sandbox.by_products import is_cache_folder
from ctxagent.sandbox.contract import Stat
from ctxagent.sandbox.snapshot import Snapshot

# File times advance in ticks, so a file this young could change again and keep its time.
_TICK_NS = 12_000_000


class _Entry(NamedTuple):
    st_mode: int
    size: int
    inode: int
    changed_ns: int


class Scanner:
    """Works on a plain folder too. It never follows a link: the sandbox decides where those lead."""

    def __init__(self, folder: Path, prefix: str, snapshot: Snapshot) -> None:
        self._folder = str(folder)
        self._prefix = prefix
        self._snapshot = snapshot
        self._last: dict[str, _Entry] = {}

    def touched(self) -> dict[str, Stat | None]:
        entries: dict[str, _Entry] = {}
        self._scan(entries)
        touched: dict[str, Stat | None] = dict.fromkeys(self._last.keys() - entries.keys())
        for path, entry in entries.items():
            if self._last.get(path) != entry:
                # A deletion is a character device, which counts as no file.
                touched[path] = Stat(entry.st_mode, entry.size)
                if path in self._snapshot.folders and self._hides_lower(path, entry):
                    touched |= {below: None for below in self._snapshot.under(path) if below not in entries}
        self._last = entries
        return touched

    def time_until_settled(self) -> float:
        """How long to wait until any write to a scanned file is sure to give it a new time."""
        newest = max((e.changed_ns for e in self._last.values() if not stat.S_ISDIR(e.st_mode)), default=0)
        return min(_TICK_NS, max(0, newest + _TICK_NS - time.time_ns())) / 1e9

    def _scan(self, entries: dict[str, _Entry]) -> None:
        pending = [(self._folder, self._prefix)]
        while pending:
            folder, prefix = pending.pop()
            try:
                with os.scandir(folder) as listing:
                    for item in listing:
                        path = prefix + item.name
                        if is_cache_folder(item.name) and not self._is_project(path):
                            continue
                        status = item.stat(follow_symlinks=False)
                        entries[path] = _Entry(status.st_mode, status.st_size, status.st_ino, status.st_ctime_ns)
                        if stat.S_ISDIR(status.st_mode):
                            pending.append((item.path, path + "/"))
            except OSError:  # A command took the folder's permissions away, so what was known of it stands.
                entries |= {path: entry for path, entry in self._last.items() if path.startswith(prefix)}

    def _is_project(self, path: str) -> bool:
        return path in self._snapshot.folders or path in self._snapshot

    def _hides_lower(self, path: str, entry: _Entry) -> bool:
        if not stat.S_ISDIR(entry.st_mode):
            return True
        try:
            return os.getxattr(f"{self._folder}/{path}", "user.overlay.opaque", follow_symlinks=False) == b"y"
        except OSError:
            return False
