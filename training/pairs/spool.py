"""Values kept on disk, so that memory stays flat."""

import os
import pickle
import tempfile
from collections.abc import Hashable
from typing import Generic, Self, TypeVar

from ctxagent.store.home import state_dir

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Spool(Generic[K, V]):
    """Its file has no name, so nothing is left however the process ends. It is not in /tmp, which may be memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(dir=state_dir())  # noqa: SIM115
        self._offsets: dict[K, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, key: K) -> bool:
        return key in self._offsets

    def __setitem__(self, key: K, value: V) -> None:
        self._offsets[key] = self._file.seek(0, os.SEEK_END)
        pickle.dump(value, self._file)

    def __getitem__(self, key: K) -> V:
        self._file.seek(self._offsets[key])
        value: V = pickle.load(self._file)
        return value
