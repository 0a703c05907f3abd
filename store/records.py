"""Records that have a JSON file to themselves."""

import json
import os
from pathlib import Path
from typing import TypeVar

from ctxagent.store.errors import InputError
from ctxagent.store.home import write_atomically
from ctxagent.store.text import decode_saved_text
from ctxagent.store.trajectory import Record

R = TypeVar("R", bound=Record)


def read_record(kind: type[R], path: Path) -> R | None:
    """None if there is no such file."""
    try:
        return kind.model_validate(json.loads(decode_saved_text(path.read_bytes(), str(path))))
    except FileNotFoundError:
        return None
    except ValueError:
        raise InputError(
            f"{path} is damaged, or was written by a later release. Restore it, or upgrade ctxagent."
        ) from None


def write_record(path: Path, record: Record) -> None:
    """All or nothing, and on the disk when this returns."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(record.model_dump(mode="json"), indent=1).encode() + b"\n")
    flush(path, path.parent)


def flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
