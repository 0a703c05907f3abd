"""Reading and appending to `trajectory.jsonl`."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ctxagent.common.errors import InputError
from ctxagent.common.files import AppendLog
from ctxagent.common.text import redact
from ctxagent.store.trajectory import FORMAT_VERSION, Briefing, End, Fold, Line, Start, Step

TRAJECTORY_NAME = "trajectory.jsonl"

# Fields that name things or hold no text. A resumed run needs them as they are.
_EXACT = {"repo", "commit", "tree", "path", "copy_of", "patch_sha256", "base64", "tokens"}

_LINE: TypeAdapter[Line] = TypeAdapter(Line)


@dataclass(frozen=True)
class Trajectory:
    """A stored run. `end` is None if the run was killed, or is still going."""

    start: Start
    events: list[Briefing | Step | Fold]
    end: End | None

    @property
    def briefing(self) -> Briefing | None:
        """The latest one. None if the run failed before the model was asked anything."""
        return next((event for event in reversed(self.events) if isinstance(event, Briefing)), None)

    @property
    def steps(self) -> list[Step]:
        return [event for event in self.events if isinstance(event, Step)]


def read_trajectory(path: str | os.PathLike[str]) -> Trajectory:
    """Read a trajectory file, or the one in a run's folder. A last line that a crash cut short is left out."""
    file = Path(path, TRAJECTORY_NAME) if Path(path).is_dir() else Path(path)
    try:
        lines = file.read_bytes().split(b"\n")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Give the folder of an earlier run.") from None
    records: list[Line] = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            if not records:
                _check_version(fields, file)
            records.append(_LINE.validate_python(fields))
        except ValueError as error:
            if number == len(lines) and not isinstance(error, ValidationError):
                break
            raise InputError(f"{file}, line {number}, is not a trajectory record. Restore or remove it.") from None
    if not records or not isinstance(records[0], Start):
        raise InputError(f"{file} does not begin with a start record. Give the folder of an earlier run.")
    events = [record for record in records if isinstance(record, Briefing | Step | Fold)]
    return Trajectory(records[0], events, records[-1] if isinstance(records[-1], End) else None)


def _check_version(fields: object, file: Path) -> None:
    version = fields.get("version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{file} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade ctxagent.")


class TrajectoryWriter:
    """Appends whole lines, unbuffered, to a file that only its owner can read.

    The `secrets` are left out of everything but what a resumed run rebuilds the patch from.
    """

    def __init__(self, path: Path, secrets: Sequence[str]) -> None:
        self._log = AppendLog(path)
        self._log.drop_unfinished_line()
        self._secrets = secrets

    def append(self, record: Line) -> None:
        fields = _without_secrets(record.model_dump(), self._secrets) if self._secrets else record.model_dump()
        self._log.append(json.dumps(fields, separators=(",", ":")))


def _without_secrets(value: Any, secrets: Sequence[str]) -> Any:
    if isinstance(value, str):
        return redact(value, secrets)
    if isinstance(value, list):
        return [_without_secrets(item, secrets) for item in value]
    if isinstance(value, dict) and not ("splices" in value and value.get("role") == "patch"):
        return {key: item if key in _EXACT else _without_secrets(item, secrets) for key, item in value.items()}
    return value
