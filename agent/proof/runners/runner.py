"""What each test runner provides, and the log format of those that load our code."""

import json
import posixpath
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ctxagent.agent.proof.runners.results import CaseResult, Report, excerpt
from ctxagent.sandbox.files import ROOT
from ctxagent.sandbox.snapshot import Snapshot

Tests = Mapping[str, CaseResult]


@dataclass(frozen=True)
class Selection:
    """Which tests one run of the command is for. None means all."""

    first: Sequence[str] = ()
    files: Sequence[str] | None = None
    tests: Tests | None = None
    done: Sequence[str] = ()
    """Files that an earlier stage of the same run has covered."""


@dataclass(frozen=True)
class Call:
    """How a command starts its runner."""

    start: str
    """Shell text up to and including the runner's name, as in `cd api && uv run pytest`."""
    arguments: Sequence[str]
    folder: str
    """The working folder, from /testbed."""

    def with_arguments(self, *arguments: str) -> str:
        return f"{self.start} {shlex.join(arguments)}".rstrip()

    def path_to(self, file: str) -> str:
        """Spell a path of the project as this call would, and so that it cannot pass for an option."""
        path = posixpath.relpath(posixpath.join(ROOT, file), posixpath.join(ROOT, self.folder))
        return f"./{path}" if path.startswith(("-", "@")) else path


class Runner(ABC):
    name: ClassVar[str]
    """Also the ending of its logs' names."""
    program: ClassVar[re.Pattern[str]]
    """Finds its name in a command."""
    has_shim: ClassVar[bool] = False
    """Whether `inside/shim_NAME.sh` stands in for it on PATH."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    def instructions(self, selection: Selection) -> dict[str, str]:
        """Write the files that tell the code in the sandbox what to run, if `selection.json` will not do."""
        return {}

    def stages(self, selection: Selection) -> list[Selection]:
        """Split a run into several, if the runner cannot honour `first` otherwise."""
        return [selection]

    def read(self, log: str, folder: str) -> Report:
        """Parse the log of one call that was made in `folder`. The log may end anywhere."""
        return read_events(log)

    @abstractmethod
    def command_for(self, call: Call, tests: Tests) -> str:
        """Write a command that runs just these tests, and fails if one of them fails or does not exist."""

    def options(self, call: Call, take_a_value: frozenset[str]) -> list[str]:
        """Drop the arguments that name files or folders of tests."""
        kept = []
        for previous, word in zip(["", *call.arguments], call.arguments, strict=False):
            path = project_path(word.partition("::")[0], call.folder)
            exists = path is not None and (not path or path in self.snapshot or path in self.snapshot.folders)
            if previous in take_a_value or word.startswith("-") or not (exists or re.search(r"/|::|\.\w+$", word)):
                kept.append(word)
        return kept


def project_path(path: str, folder: str = "") -> str | None:
    """Convert a path as seen from `folder` to one from /testbed. None if it leads outside."""
    whole = posixpath.normpath(posixpath.join(ROOT, folder, path))
    return whole[len(ROOT) + 1 :] if f"{whole}/".startswith(f"{ROOT}/") else None


def json_lines(log: str) -> Iterator[dict[str, Any]]:
    """Yield the lines that are JSON objects. A killed process may leave half of one."""
    for line in log.split("\n"):
        if record := json_object(line):
            yield record


def json_object(line: str) -> dict[str, Any]:
    try:
        return dict(json.loads(line)) if line.startswith("{") else {}
    except (ValueError, RecursionError):
        return {}


def read_events(log: str) -> Report:
    """Parse the events that our plugins for Python and JavaScript write."""
    report = Report()
    for event in json_lines(log):
        match event:
            case {"event": "collected", "count": int(count)}:
                report.collected = (report.collected or 0) + count
            case {"event": "started", "id": str(test)}:
                report.running[test] = None
            case {"event": "result", "id": str(test), "status": "passed" | "failed" | "skipped" as status}:
                file = project_path(event["file"]) if isinstance(event.get("file"), str) else None
                seconds = event["seconds"] if isinstance(event.get("seconds"), int | float) else 0
                report.add(test, CaseResult(status, file, str(event.get("message") or ""), seconds))
            case {"event": "unloadable", "file": str(file), "message": str(message)}:
                report.unloadable.setdefault(project_path(file) or "", excerpt(message))
            case {"event": "ended", "complete": bool(complete), "code": int(code)}:
                report.complete, report.exit_code = complete, code
    return report


def grouped_by_file(tests: Tests) -> dict[str | None, list[str]]:
    groups: dict[str | None, list[str]] = {}
    for test, result in tests.items():
        groups.setdefault(result.file, []).append(test)
    return groups
