"""Issue text from a failing test."""

import re
import shlex
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from ctxagent.common.diffs import read_hunks
from ctxagent.common.text import printable, shortened
from ctxagent.evals.tasks.making.functions import Module
from ctxagent.sandbox.files import ROOT

MAX_TEST_LINES = 50
MAX_FAILURE_LINES = 25
SHORTEST_GIVEAWAY = 8

_TRACEBACK = "Traceback (most recent call last)"
_ADDRESS = re.compile(r"(?:(?<= at )0x|(?<=\.\.\.)0?x?)[0-9a-f]{6,}(?=>)")


@dataclass(frozen=True)
class FailedTest:
    """A failure. `test` is pytest's id if `module` holds it, and `is_new` if it comes only with the fix."""

    test: str
    message: str
    details: str
    module: Module | None = None
    is_new: bool = False


def describe(failures: Iterable[FailedTest], patch: str) -> tuple[FailedTest, str] | None:
    """The first failure that can be told without giving `patch` away, and its text."""
    texts = ((failure, _text(failure)) for failure in failures)
    return next(((failure, text) for failure, text in texts if not gives_away(text, patch)), None)


def gives_away(text: str, patch: str) -> bool:
    """Whether `text` holds a line that the patch brings in, spacing aside."""
    lines = [line for hunk in read_hunks(patch) for line in hunk.lines]
    there = {_squeezed(line[1:]) for line in lines if line.startswith(("-", " "))}
    added = {_squeezed(line[1:]) for line in lines if line.startswith("+") and not _is_import(line[1:])}
    said = _squeezed(text)
    return any(len(line) >= SHORTEST_GIVEAWAY and line in said for line in added - there)


def _text(failure: FailedTest) -> str:
    name = shortened(failure.test, 300)
    if failure.is_new:
        parts = [f"The new test `{name}` fails. It is not in the repository yet."]
    else:
        parts = [f"The test `{name}` fails."]
    if source := _test_source(failure):
        parts.append(_block(source, MAX_TEST_LINES, "python"))
    parts += ["It fails with:", _block(_ADDRESS.sub("0x...", _symptom(failure)), MAX_FAILURE_LINES)]
    if failure.module and not failure.is_new:
        parts.append(f"To see it, run `python -m pytest {shlex.quote(failure.test.partition('[')[0])}`.")
    parts.append("The test is right. Fix the code, without breaking anything else.")
    return printable("\n\n".join(parts))


def _test_source(failure: FailedTest) -> str:
    name = ".".join(failure.test.partition("[")[0].split("::")[1:])
    functions = failure.module.functions() if failure.module else []
    return next((textwrap.dedent(function.text) for function in functions if function.name == name), "")


def _symptom(failure: FailedTest) -> str:
    """Describe a failure. Of a Python traceback only the test's own frame is kept: the others point at the bug."""
    if _TRACEBACK not in failure.details:
        return failure.details.strip() or failure.message
    path = re.escape(failure.module.path) if failure.module else "(?!)"
    frames = re.findall(rf'(?m)^  File "{ROOT}/{path}", line \d+, in .*\n(?:    .*\n)*', failure.details)
    return textwrap.dedent("".join(frames[-1:])) + failure.message


def _block(text: str, most: int, language: str = "") -> str:
    lines = [shortened(line, 240) for line in text.strip("\r\n").splitlines() if line.strip(" ^~") or not line]
    body = "\n".join([*lines[:most], "..."] if len(lines) > most else lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}{language}\n{body}\n{fence}"


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _is_import(line: str) -> bool:
    return line.lstrip().startswith(("import ", "from "))
