"""What a run of the tests showed."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from ctxagent.common.text import printable
from ctxagent.sandbox.files import parents

Status = Literal["passed", "failed", "skipped"]

MAX_MESSAGE_CHARACTERS = 2000

_SEVERITY = {"skipped": 0, "passed": 1, "failed": 2}
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass(frozen=True)
class CaseResult:
    status: Status
    """An error counts as failed. A test that is ignored, still to do, or expected to fail counts as skipped."""
    file: str | None
    message: str = ""
    seconds: float = 0


@dataclass(frozen=True)
class SuiteRun:
    exit_code: int
    output: str
    limit: str | None
    seconds: float
    runner: str | None
    """None if no test's own result could be had, so that only the exit code counts. Several are joined by "+"."""
    results: dict[str, CaseResult]
    unloadable: dict[str, str]
    """The error of each file or folder that failed to import or compile. "" stands for everything."""
    collected: int | None
    """How many tests the run set out to do, where the runner says."""
    unfinished: list[str]
    """The tests that were running when the process was killed or died."""
    complete: bool
    """Whether everything that was selected was reached. A file that is `unloadable` counts as reached."""

    def load_error(self, file: str | None) -> str | None:
        """Find the error that kept this test file from running, if any."""
        places = [file, *sorted(parents(file), key=len, reverse=True), ""] if file else [""]
        return next((self.unloadable[place] for place in places if place in self.unloadable), None)


@dataclass
class Report:
    """What one call of a runner logged. A command may make several."""

    results: dict[str, CaseResult] = field(default_factory=dict)
    unloadable: dict[str, str] = field(default_factory=dict)
    collected: int | None = None
    running: dict[str, None] = field(default_factory=dict)
    complete: bool = False
    exit_code: int | None = None
    """The runner's own, which the shell may not have been shown. None if it never said."""
    output: str = ""
    """What the runner would have printed, if its output went into the log."""

    def add(self, test: str, result: CaseResult) -> None:
        """Record a result. Of two for the same test, the worse one stands."""
        self.running.pop(test, None)
        earlier = self.results.get(test)
        if earlier is None or _SEVERITY[result.status] > _SEVERITY[earlier.status]:
            self.results[test] = replace(result, message=excerpt(result.message) if result.status == "failed" else "")


def plain(text: str) -> str:
    return printable(_COLOUR.sub("", text))


def excerpt(text: str, limit: int = MAX_MESSAGE_CHARACTERS) -> str:
    """Cut out the middle of a long text. Runners put an error's name either first or last."""
    text = plain(text).strip()
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[...]\n{text[7 - limit // 2 :]}"
