"""The file that tasks are appended to."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from ctxagent.common.errors import InputError
from ctxagent.store.task import Origin, Task

_LINE_START = b'{"format":'


class TaskFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._file = file
        self._ends_line = True
        self.ids: set[str] = set()
        self._origins: list[tuple[str, Origin]] = []
        file.seek(0)
        whole = 0
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    self._note(Task.model_validate_json(line))
            except ValidationError:
                if line.endswith(b"\n") or not _LINE_START.startswith(line[: len(_LINE_START)]):
                    raise InputError(
                        f"Line {number} of {path} is not a task that this release reads, so nothing is added to that "
                        "file. Upgrade ctxagent, remove the line, or choose another --out."
                    ) from None
                file.truncate(whole)  # A kill cut the last line short.
                break
            whole += len(line)
            self._ends_line = line.endswith(b"\n")

    def origins(self, repo: str) -> list[Origin]:
        return [origin for name, origin in self._origins if name == repo]

    def append(self, task: Task) -> None:
        self._file.write(b"\n" * (not self._ends_line) + task.model_dump_json().encode() + b"\n")
        self._file.flush()
        self._ends_line = True
        self._note(task)

    def _note(self, task: Task) -> None:
        self.ids.add(task.instance_id)
        if task.origin:
            self._origins.append((task.repo, task.origin))


@contextlib.contextmanager
def open_task_file(path: Path) -> Iterator[TaskFile]:
    """A file that this made and nothing was added to is removed again."""
    is_new = not path.exists()
    if not is_new and not path.is_file():
        raise InputError(f"--out {path} is not a file. Name one, as in `--out tasks.jsonl`.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is writing to {path}. Wait for it, or choose another --out.") from None
        tasks = TaskFile(path, file)
        try:
            yield tasks
        finally:
            if is_new and not tasks.ids:
                path.unlink(missing_ok=True)
