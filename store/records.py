"""Records in JSON files."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from ctxagent.common.errors import InputError
from ctxagent.common.files import flush, make_private_folder, replacing, write_atomically
from ctxagent.store.trajectory import Record

R = TypeVar("R", bound=Record)


def read_record(kind: type[R], path: Path) -> R | None:
    """Read a record, or its spare copy if it is damaged. Returns None if there is no such file."""
    for file in (path, _spare(path)):
        try:
            fields = json.loads(file.read_bytes())
            if is_newer(fields):  # Its spare would be older, and the next write would lose it.
                break
            return kind.model_validate(fields)
        except FileNotFoundError:
            if file == path:
                return None
        except ValueError:
            continue
    raise InputError(f"{path} is damaged, or was written by a later release. Restore it, or upgrade ctxagent.")


def is_newer(fields: object, key: str = "version") -> bool:
    """Whether a later release wrote a record whose format is at version 1."""
    return isinstance(fields, dict) and isinstance(version := fields.get(key), int) and version > 1


def write_lines(path: Path, records: Iterable[Record]) -> Path:
    with replacing(path) as file:
        file.writelines(record.model_dump_json() + "\n" for record in records)
    return path


def write_record(path: Path, record: Record, *, spare: bool = False) -> None:
    """Write a record whole or not at all, and wait for the disk. A `spare` copy is for what cannot be made again."""
    data = json.dumps(record.model_dump(mode="json"), indent=1).encode() + b"\n"
    make_private_folder(path.parent)
    _spare(path).unlink(missing_ok=True)  # It must never be behind.
    write_atomically(path, data, durable=True)
    if spare:
        with contextlib.suppress(OSError):
            write_atomically(_spare(path), data, durable=True)
    flush(path.parent)


def _spare(path: Path) -> Path:
    return path.with_name(f".{path.name}.spare")
