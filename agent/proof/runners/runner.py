"""What each test runner provides, and the log format of those that load our code."""

import json
import posixpath
import re
import shlex
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ctxagent.agent.proof.runners.results import CaseResult, Report, excerpt
from ctxagent.sandbox.files import ROOT
from ctxagent.sandbox.snapshot import Snapshot

LARGE_SUITE_FILES = 100
FIRST_BATCH_FILES = 8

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
            case {"event": "stopped", "id": str(test)}:
                report.running.pop(test, None)
            case {"event": "retracted", "ids": list(tests)}:
                for each in map(str, tests):
                    report.running.pop(each, None)
                    report.results.pop(each, None)
            case {"event": "reported", "complete": bool(complete)}:
                report.complete = complete
            case {"ctxagent": "ended", "code": int(code)}:
                report.exit_code = code
            case {"event": "unloadable", "file": str(file), "message": str(message)}:
                report.unloadable.setdefault(project_path(file) or "", excerpt(message))
            case {"event": "ended", "complete": bool(complete), "code": int(code)}:
                report.complete, report.exit_code = complete, code
    return report


def in_batches(selection: Selection, test_files: list[str]) -> list[Selection]:
    """Split the run of a large suite into growing batches of the `first` files, and then the rest."""
    if len(test_files) < LARGE_SUITE_FILES or selection.files is not None or selection.tests is not None:
        return [selection]
    first = selection.first
    batches = []
    start, end = 0, FIRST_BATCH_FILES
    while start < min(len(first), len(test_files) // 4):
        batches.append(Selection(first[start:end], first[start:end]))
        start, end = end, end * 4
    return [*batches, Selection(first[start:], done=first[:start])]


def numbered(names: list[str]) -> list[str]:
    """Make names unique, in the way of the JavaScript reporters."""
    counts: Counter[str] = Counter()
    unique = []
    for name in names:
        counts[name] += 1
        unique.append(name if counts[name] == 1 else f"{name} (duplicate {counts[name]})")
    return unique


def escaped(text: str) -> str:
    """Escape text for the regular expressions of grep, JavaScript, Go and CMake. `re.escape` escapes too much."""
    return re.sub(r"[.^$*+?()\[\]{}|\\]", r"\\\g<0>", text)


def showing(command: str, patterns: list[str]) -> str:
    """Make a command fail unless its output matches every pattern. Most runners succeed if a name matches no test."""
    checks = "".join(f' && grep -qE -e {shlex.quote(pattern)} <<<"$out"' for pattern in dict.fromkeys(patterns))
    return f'out=$({{ {command}; }} 2>&1); code=$?; echo "$out"; [ $code = 0 ]{checks}' if checks else command
