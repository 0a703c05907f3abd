"""Issue text in a user's words: from an example that shows the bug, or failing that from a test's source."""

import random
import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ctxagent.common.diffs import read_hunks
from ctxagent.common.text import printable, shortened
from ctxagent.evals.tasks.making.examples import Example, Result
from ctxagent.evals.tasks.making.functions import Module, last_line
from ctxagent.sandbox.files import ROOT

MAX_TEST_LINES = 50
MAX_FAILURE_LINES = 25
SHORTEST_GIVEAWAY = 8

_TRACEBACK = "Traceback (most recent call last)"
_ADDRESS = re.compile(r"(?:(?<= at )0x|(?<=\.\.\.)0?x?)[0-9a-f]{6,}(?=>)")
_OPENINGS = ("I ran into this:", "This goes wrong for me:", "To reproduce:", "Here is a small example:")
_INPUTS = ("I gave {repo} the input {input}.", "My input to {repo} was {input}.", "I passed {input} to {repo}.")
_CONTRASTS = (
    "I expected {expected}, but I get {actual}.",
    "That gives {actual}. It should give {expected}.",
    "Expected: {expected}\nActual: {actual}",
    "Instead of {expected}, the result is {actual}.",
)


@dataclass(frozen=True)
class FailedTest:
    """A failure. `test` is `path::name` if `module` holds its source, and `name` is the one in the JUnit report."""

    test: str
    message: str
    details: str
    module: Module | None = None
    name: str = ""
    parameters: Mapping[str, str] = field(default_factory=dict)


def report_of(examples: Sequence[Example], seed: str, repo: str, unnamed: Collection[str]) -> str:
    """Write a bug report. Of a call to one of the `unnamed` functions, it gives the input alone."""
    chance, parts = random.Random(seed), []
    for example in examples:
        code = [*example.imports, "", *example.setup]
        if not names_function(example.callee, unnamed) or not example.arguments:
            told = [chance.choice(_OPENINGS), _block("\n".join([*code, example.call]), MAX_TEST_LINES, "python")]
        else:
            told = [chance.choice(_INPUTS).format(repo=repo, input=_code(example.arguments))]
            if example.setup:
                told = ["I set this up:", _block("\n".join(code), MAX_TEST_LINES, "python"), *told]
        contrast = chance.choice(_CONTRASTS).format(expected=_said(example.expected), actual=_said(example.actual))
        parts.append("\n\n".join([*told, contrast]))
    if len(parts) > 1:
        parts = [f"I found {len(parts)} problems.", *(f"### Problem {n}\n\n{part}" for n, part in enumerate(parts, 1))]
    return printable(_ADDRESS.sub("0x...", "\n\n".join(parts)))


def quoting(failure: FailedTest) -> str:
    """Write a bug report around a test's source, for a bug that no plain example shows."""
    if source := _test_source(failure):
        parts = ["I expected this check to hold:", _block(source, MAX_TEST_LINES, "python")]
        if given := [f"{name} = {value}" for name, value in failure.parameters.items()]:
            parts += ["It does not with these values:", _block("\n".join(given), MAX_TEST_LINES, "python")]
    else:
        parts = [f"I expected the check {_code(shortened(failure.test, 300))} to hold."]
    parts += ["What I get is:", _block(_ADDRESS.sub("0x...", _symptom(failure)), MAX_FAILURE_LINES)]
    return printable("\n\n".join(parts))


def names_function(text: str, functions: Collection[str]) -> bool:
    """Whether `text` has the name of one of these `path::qualified.name`, alone or as a part of a test's name."""
    names = (name for function in functions if (name := function.rpartition("::")[2].split(".")[-1].strip("_")))
    return any(re.search(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", text) for name in names)


def gives_away(text: str, patch: str) -> bool:
    """Whether `text` holds a line that the patch brings in, spacing aside."""
    lines = [line for hunk in read_hunks(patch) for line in hunk.lines]
    there = {_squeezed(line[1:]) for line in lines if line.startswith(("-", " "))}
    added = {_squeezed(line[1:]) for line in lines if line.startswith("+") and not _is_import(line[1:])}
    said = _squeezed(text)
    return any(len(line) >= SHORTEST_GIVEAWAY and line in said for line in added - there)


def _said(result: Result) -> str:
    kind, text = result
    return _code(text) if kind == "returns" else f"the error {_code(text.removesuffix(': '))}"


def _code(text: str) -> str:
    return f"`` {text} ``" if "`" in text else f"`{text}`"


def _test_source(failure: FailedTest) -> str:
    """Find the test's source. The decorators that list its other cases are left out."""
    name = ".".join(failure.test.split("::")[1:])
    for function in failure.module.functions() if failure.module else []:
        if function.name == name:
            lists = [d for d in function.node.decorator_list if "parametrize" in function.module.text(d)]
            dropped = {number for each in lists for number in range(each.lineno, last_line(each) + 1)}
            first = min(node.lineno for node in (function.node, *function.node.decorator_list))
            lines = enumerate(function.text.splitlines(), first)
            return textwrap.dedent("\n".join(line for n, line in lines if n not in dropped or not failure.parameters))
    return ""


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
