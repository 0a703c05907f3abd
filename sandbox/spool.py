"""Keeping the earlier contents of files on disk, where they are seldom needed again."""

import tempfile
import weakref
from functools import cached_property
from os import pread
from typing import BinaryIO

from ctxagent.sandbox.files import File
from ctxagent.store.home import state_dir

_WORTH_SPOOLING = 16 << 10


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
