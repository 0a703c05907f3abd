"""The file that tasks are appended to."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from ctxagent.common.errors import InputError
from ctxagent.common.files import AppendLog, locked
from ctxagent.evals.tasks.making.issue_text import names_function
from ctxagent.store.task import Origin, Task

_LINE_START = b'{"format":'


class TaskFile:
    """The ids and origins of a file's tasks, and appending more. A last line that a kill cut short is dropped."""

    def __init__(self, path: Path) -> None:
        self._log = AppendLog(path)
        self.ids: set[str] = set()
        self._origins: list[tuple[str, Origin, str]] = []
        with path.open("r+b") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        self._note(Task.model_validate_json(line))
                except ValidationError:
                    # Only the start of a task is dropped. Anything else may be a file that the user named by mistake.
                    if line.endswith(b"\n") or not _LINE_START.startswith(line[: len(_LINE_START)]):
                        raise InputError(
                            f"Line {number} of {path} is not a task that this release reads, so nothing is added to "
                            "that file. Upgrade ctxagent, remove the line, or choose another --out."
                        ) from None
                    file.truncate(file.tell() - len(line))

    def origins(self, repo: str) -> list[Origin]:
        return [origin for name, origin, _ in self._origins if name == repo]

    def count_naming(self, repo: str) -> int:
        """Count a repository's issues that name the function of their task."""
        return sum(names_function(issue, [origin.function]) for name, origin, issue in self._origins if name == repo)

    def append(self, task: Task) -> None:
        self._log.append(task.model_dump_json())
        self._note(task)

    def _note(self, task: Task) -> None:
        self.ids.add(task.instance_id)
        if task.origin:
            self._origins.append((task.repo, task.origin, task.problem_statement))


@contextlib.contextmanager
def open_task_file(path: Path) -> Iterator[TaskFile]:
    """Open and lock the file. One that this creates is removed again if nothing is added to it."""
    is_new = not path.exists()
    if not is_new and not path.is_file():
        raise InputError(f"--out {path} is not a file. Name one, as in `--out tasks.jsonl`.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("ab").close()
    with locked(path, busy=InputError(f"Another run is writing to {path}. Wait for it, or choose another --out.")):
        tasks = TaskFile(path)
        try:
            yield tasks
        finally:
            if is_new and not tasks.ids:
                path.unlink(missing_ok=True)
