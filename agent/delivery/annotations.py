"""A verdict as notes on lines of files, which GitHub shows beside a pull request's diff."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from ctxagent.agent.result import Result
from ctxagent.common.text import shortened
from ctxagent.sandbox.files import SYMLINK, read_file

Level = Literal["error", "warning", "notice"]

_OUTPUT_CHARS = 2000


class Annotation(NamedTuple):
    """`path` is relative to the project. Without it, the note is about the whole change."""

    level: Level
    title: str
    message: str
    path: str | None = None
    line: int | None = None


def annotations(result: Result, project: Path) -> Iterator[Annotation]:
    """Yield the notes on a result, the worst first. `project` is a checkout that holds the patch."""
    for test in result.regressions:
        said = f"{test} passes on the base. This change breaks it, or removes a test that it would break."
        yield Annotation("error", "Regression", said, *place_of_test(test, project))
    for check in result.checks:
        for test in check.new_failures:
            yield Annotation("error", "New failure", f"{test} fails.", *place_of_test(test, project))
        if check.result == "failed" and (check.kind != "tests" or not (result.regressions or check.new_failures)):
            said = f"`{check.command}` fails with this change.\n{shortened(check.output, _OUTPUT_CHARS)}"
            yield Annotation("error", "Failed check", said.rstrip())
    for test in result.changed_tests:
        said = f"This change rewrites {test}, whose old version it would break. Make sure that is right."
        yield Annotation("warning", "Changed test", said, *place_of_test(test, project))
    if result.proof and not result.proof.proven:
        yield Annotation("warning", "Not proven", result.proof.reason)
    for check in result.checks:
        if check.not_run:
            yield Annotation("warning", "Not run", check.not_run)
    for hunk in result.hunks:
        if hunk.support == "settings":
            yield Annotation("warning", "Settings", "This changes how tests or linters run.", hunk.path, hunk.line)
        elif hunk.support == "not_exercised" and result.proof and result.proof.proven:
            yield Annotation("notice", "Not exercised", "The proof passes without this.", hunk.path, hunk.line)


def place_of_test(test: str, project: Path) -> tuple[str | None, int | None]:
    """Find a test's file by its id, and the line that names it. A test that was removed has no line."""
    file, separator, rest = test.partition("::")
    if separator:
        candidates = [(file, re.split("::| > ", rest.partition("[")[0]))]
    else:  # unittest's, which is a module's dotted name with the class and the method.
        parts = test.partition(" ")[0].split(".")
        candidates = [("/".join(parts[:count]) + ".py", parts[count:]) for count in range(len(parts), 0, -1)]
    for path, names in candidates:
        if not {"", ".."}.isdisjoint(path.split("/")) or not os.path.isfile(project / path):
            continue
        if (found := read_file(project, path)) and found.is_text and found.mode != SYMLINK:
            return path, _line_of(names, found.data.decode(errors="replace"))
    return None, None


def _line_of(names: list[str], text: str) -> int | None:
    """Each name is looked for after the one before it, since two classes may have a test of the same name."""
    position, found = 0, None
    for name in names:
        found = re.compile(rf"(?<!\w){re.escape(name)}(?!\w)").search(text, position)
        position = found.start() if found else position
    return text.count("\n", 0, position) + 1 if found else None
