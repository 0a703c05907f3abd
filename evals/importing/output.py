"""Output that is too large to build in memory, and must still be all or nothing."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ctxagent.store.errors import InputError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """The file takes the place of `path` only if the block ends well."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Give a file's name, such as {path.name or 'out'}.jsonl.")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with partial.open("x", encoding="utf-8") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
