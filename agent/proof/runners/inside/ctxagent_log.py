"""The log and the selection that the hooks for pytest and unittest share."""

import atexit
import json
import os
import re
import shlex
import sys
import time
from typing import Any

ROOT = "/testbed"
OWNER = "CTXAGENT_TESTS_OWNER"
FOLDER = os.path.dirname(__file__)

# Tests may replace these while they run. In a tuple, tools that fake the clock or the disk do not find them.
_REAL = (os.open, os.write, os.close, json.JSONEncoder().encode, time.monotonic)
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT
_STARTED_IN = os.getcwd()


def now() -> float:
    return _REAL[4]()


def is_claimed() -> bool:
    """Tell whether a runner is at work, so that any other is only part of one of its tests."""
    return Log.is_open or OWNER in os.environ


def from_root(path: object) -> str:
    whole = os.path.normpath(os.path.join(_STARTED_IN, str(path)))
    return whole[len(ROOT) + 1 :] if (whole + "/").startswith(ROOT + "/") else whole


def stable(test: str) -> str:
    return re.sub(r"(?<= at )0x[0-9a-f]{6,}", "0x…", test)


class Selection:
    def __init__(self) -> None:
        with open(os.path.join(FOLDER, "selection.json"), encoding="utf-8") as file:
            chosen = json.load(file)
        self.files = None if chosen["files"] is None else set(chosen["files"])
        self.tests = None if chosen["tests"] is None else set(chosen["tests"])
        self.done = set(chosen["done"])
        self.ranks = {file: rank for rank, file in reversed(list(enumerate(chosen["first"])))}
        self.is_narrow = self.files is not None or self.tests is not None or bool(self.done)

    def wants_file(self, file: str) -> bool:
        return file not in self.done and (self.files is None or file in self.files)

    def wants(self, test: str, file: str) -> bool:
        return self.wants_file(file) if self.tests is None else test in self.tests

    def rank(self, file: str) -> int:
        return int(self.ranks.get(file, sys.maxsize))


class Log:
    """One call of a runner. Its worker processes may append to it too."""

    is_open = False

    def __init__(self, runner: str, program: "list[str]", arguments: "list[str]") -> None:
        self._path = os.path.join(FOLDER, "logs", f"{time.time() * 1e6:.0f}-{os.getpid()}.{runner}")
        Log.is_open = True
        os.environ[OWNER] = runner
        os.environ["PATH"] = os.environ.get("PATH", "").replace(FOLDER + "/bin:", "")
        # A Makefile or tox may have set these, and a command for single tests needs them too.
        paths = [path for path in os.environ.get("PYTHONPATH", "").split(":") if path and path != FOLDER]
        variables = {"PYTHONPATH": ":".join(paths), "DJANGO_SETTINGS_MODULE": os.environ.get("DJANGO_SETTINGS_MODULE")}
        words = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if value]
        start = " ".join([*words, *map(shlex.quote, [sys.executable, *program])])
        self._append("\x1f".join([_STARTED_IN, start, *arguments]).replace("\n", " "))

    def write(self, event: str, **fields: Any) -> None:
        self._append(_REAL[3](dict(fields, event=event)))

    def result(self, test: str, file: "str | None", status: str, message: str = "", seconds: float = 0) -> None:
        message = message if len(message) < 8000 else message[:4000] + message[-4000:]
        self.write("result", id=test, file=file, status=status, message=message, seconds=seconds)

    def end(self, code: int, *, complete: bool) -> None:
        self.write("ended", code=code, complete=complete)
        Log.is_open = False
        os.environ.pop(OWNER, None)
        if code and complete and os.environ.get("CTXAGENT_TESTS_KEEP_GOING"):
            _succeeding.add(os.getpid())

    def _append(self, line: str) -> None:
        descriptor = _REAL[0](self._path, _APPEND, 0o666)
        _REAL[1](descriptor, (line + "\n").encode("utf-8", "replace"))
        _REAL[2](descriptor)


_succeeding: "set[int]" = set()


@atexit.register
def _exit_with_zero() -> None:
    """Let the rest of the command run after failures. Registered before the project's handlers, this runs last."""
    if os.getpid() in _succeeding:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(0)
