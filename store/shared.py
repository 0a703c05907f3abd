"""Runs and verdicts on their way to the nightly job. `docs/guides/nightly.md` describes them."""

import contextlib
import re
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Protocol

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError
from ctxagent.common.files import write_atomically
from ctxagent.common.records import updated
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import encodable, without_credentials
from ctxagent.store.redacted_runs import redacted_record, why_withheld
from ctxagent.store.trajectory import Briefing, Record, Step
from ctxagent.store.trajectory_file import Trajectory

Kind = Literal["runs", "feedback"]
FeedbackVerdict = Literal["accept", "reject"]

MAX_SHARED_BYTES = 64 << 20

_NAME = re.compile(r"[0-9a-f]{20}\.json")


class SharedRun(Record):
    """`repo` holds the names that the repository goes by, and `records` the redacted lines of the trajectory."""

    version: Literal[1] = 1
    repo: list[str]
    records: list[dict[str, Any]]
    patch: str


class Feedback(Record):
    version: Literal[1] = 1
    verdict: FeedbackVerdict
    note: str = ""
    at: datetime


def run_id(trajectory: Trajectory, patch: bytes) -> str:
    """The same wherever the run's folder is moved."""
    start = trajectory.start
    return digest_of_value((start.started_at, start.tree, start.issue, patch), 20)


class SecretInPatchError(InputError):
    """A run is not shared, because its patch cannot be published, and a rewritten one would teach a wrong fix."""


def redacted_run(trajectory: Trajectory, patch: bytes, repo: list[str], redactor: Redactor) -> SharedRun:
    """Token ids, a provider's own fields and images are left out, since they could not be redacted."""
    if problem := why_withheld(patch, redactor):
        raise SecretInPatchError(problem)
    start = updated(trajectory.start, repo=without_credentials(trajectory.start.repo))
    records = []
    for record in filter(None, (start, *trajectory.events, trajectory.end)):
        if isinstance(record, Step):
            record = updated(record, turn=updated(record.turn, tokens=None, native=None))
        elif isinstance(record, Briefing):
            record = updated(record, config={"agent": record.config.get("agent", {})})
        records.append(redacted_record(_text_alone(record.model_dump()), redactor))
    return SharedRun(repo=redactor.json_for_publishing(repo), records=records, patch=patch.decode(errors="replace"))


def _text_alone(value: Any) -> Any:
    if isinstance(value, dict):
        return None if "base64" in value else {key: _text_alone(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [kept for item in value if (kept := _text_alone(item)) is not None]
    return encodable(value) if isinstance(value, str) else value


class Place(Protocol):
    """Holds `runs/ID.json` and `feedback/ID.json`. Each method raises OSError if the place cannot be reached."""

    def put(self, kind: Kind, run: str, record: Record) -> None: ...

    def get(self, kind: Kind, run: str) -> bytes:
        """At most MAX_SHARED_BYTES of it."""

    def ids(self, kind: Kind) -> list[str]: ...


def open_place(place: str) -> Place:
    return Bucket(place) if "://" in place else Folder(Path(place).expanduser())


class Folder:
    """The root is never made: a share that is not mounted must not look like an empty one."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, kind: Kind, run: str, record: Record) -> None:
        with contextlib.suppress(FileExistsError):
            (self._root / kind).mkdir()
            shutil.copymode(self._root, self._root / kind)  # Whoever may write to the share may write here.
        file = self._root / kind / f"{run}.json"
        write_atomically(file, record.model_dump_json().encode())
        with contextlib.suppress(PermissionError):  # Some network file systems set permissions themselves.
            file.chmod(file.parent.stat().st_mode & 0o644)  # Whoever may read the share may read it.

    def get(self, kind: Kind, run: str) -> bytes:
        with (self._root / kind / f"{run}.json").open("rb") as file:
            return file.read(MAX_SHARED_BYTES)

    def ids(self, kind: Kind) -> list[str]:
        self._root.stat()
        return sorted(path.stem for path in (self._root / kind).glob("*.json") if _NAME.fullmatch(path.name))


class Bucket:
    """Through fsspec, which takes credentials from where the provider's own tools keep them."""

    def __init__(self, url: str) -> None:
        try:
            from fsspec.core import url_to_fs

            self._files, self._root = url_to_fs(url.rstrip("/"), skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise InputError(
                f"`share.place` cannot be opened ({error}). Install the bucket's driver: `pip install s3fs` for s3://, "
                "`gcsfs` for gs://, or `adlfs` for az://."
            ) from None

    def put(self, kind: Kind, run: str, record: Record) -> None:
        self._call("pipe_file", f"{kind}/{run}.json", record.model_dump_json().encode())

    def get(self, kind: Kind, run: str) -> bytes:
        return bytes(self._call("cat_file", f"{kind}/{run}.json", start=0, end=MAX_SHARED_BYTES))

    def ids(self, kind: Kind) -> list[str]:
        names = (path.rpartition("/")[2] for path in self._call("find", kind))
        return sorted(name.removesuffix(".json") for name in names if _NAME.fullmatch(name))

    def _call(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        try:
            return getattr(self._files, method)(f"{self._root}/{path}", *arguments, **options)
        except Exception as error:  # Each driver has errors of its own.
            raise OSError(str(error) or type(error).__name__) from error
