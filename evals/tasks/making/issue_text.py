"""Issue text in a user's words: from an example that shows the bug, or failing that from a test's source."""

import random
import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ctxagent.common.diffs import read_hunks
from ctxagent.common.text import code_block, printable, shortened
from ctxagent.evals.tasks.making.examples import Example, Result
from ctxagent.evals.tasks.making.functions import Function, Module, last_line
from ctxagent.sandbox.files import ROOT

MAX_TEST_LINES = 50
MAX_FAILURE_LINES = 25
MAX_HELPERS = 3
SHORTEST_GIVEAWAY = 8

_TRACEBACK = "Traceback (most recent call last)"
_ADDRESS = re.compile(r"(?:(?<= at )0x|(?<=\.\.\.)0?x?)[0-9a-f]{6,}(?=>)")
_OPENINGS = ("I ran into this:", "This goes wrong for me:", "To reproduce:", "Here is a small example:")
_INPUTS = ("I gave {callee} the input {input}.", "I called {callee} with {input}.", "I passed {input} to {callee}.")
_CONTRASTS = (
    "I expected {expected}, but I get {actual}.",
    "That gives {actual}. It should give {expected}.",
    "Expected: {expected}\nActual: {actual}",
    "Instead of {expected}, the result is {actual}.",
)


@dataclass(frozen=True)
class FailedTest:
    """A failure. `test` is `path::name` if `module` holds its source, and `name` is the one in the JUnit report.

    `new_helpers` are the fixtures and helpers that come with the fix, which the agent cannot look up.
    """

    test: str
    message: str
    details: str
    module: Module | None = None
    name: str = ""
    parameters: Mapping[str, str] = field(default_factory=dict)
    new_helpers: Sequence[Function] = ()


def report_of(examples: Sequence[Example], seed: str, unnamed: Collection[str]) -> str:
    """Write a bug report. Of a call to one of the `unnamed` functions, it gives the input and where to look."""
    chance, parts = random.Random(seed), []
    for example in examples:
        if names_function(example.callee, unnamed) and example.arguments and example.holder:
            told = _without_the_name(example, chance)
        else:
            told = [chance.choice(_OPENINGS), _block(example.code, MAX_TEST_LINES, "python")]
        contrast = chance.choice(_CONTRASTS).format(expected=_said(example.expected), actual=_said(example.actual))
        parts.append("\n\n".join([*told, contrast]))
    return printable(_ADDRESS.sub("0x...", listing(parts)))


def listing(problems: Sequence[str]) -> str:
    if len(problems) == 1:
        return problems[0]
    numbered = (f"### Problem {number}\n\n{problem}" for number, problem in enumerate(problems, 1))
    return "\n\n".join([f"I found {len(problems)} problems.", *numbered])


def _without_the_name(example: Example, chance: random.Random) -> list[str]:
    kind = "method" if "." in example.callee else "class" if example.callee[0].isupper() else "function"
    callee = f"a {kind} of {_code(example.holder)}"
    told = [chance.choice(_INPUTS).format(callee=callee, input=_code(example.arguments))]
    if not example.setup:
        return told
    used = set(re.findall(r"\w+", " ".join([*example.setup, example.arguments, example.holder])))
    code = [*(line for line in example.imports if line.split()[-1] in used), "", *example.setup]
    return ["I set this up:", _block("\n".join(code), MAX_TEST_LINES, "python"), *told]


def values_of(failure: FailedTest) -> str:
    """Write a bug report from a test's parameters and its error. The test itself must be there to run."""
    parts = ["This case goes wrong for me:", _parameters(failure), "What I get is:"]
    said = re.split(r"(?m)^ \+ +(?:where|and) ", failure.message)[0]  # pytest would go on to name the calls.
    return printable("\n\n".join([*parts, _block(_ADDRESS.sub("0x...", said), MAX_FAILURE_LINES)]))


def _parameters(failure: FailedTest) -> str:
    return _block(
        "\n".join(f"{name} = {value}" for name, value in failure.parameters.items()), MAX_TEST_LINES, "python"
    )


def quoting(failure: FailedTest) -> str:
    """Write a bug report around a test's source, for a bug that no plain example shows."""
    if source := _test_source(failure):
        parts = ["I expected this check to hold:", _block(source, MAX_TEST_LINES, "python")]
        if helpers := _helpers_used(failure, source):
            parts += ["It uses:", _block("\n\n".join(helpers), MAX_TEST_LINES, "python")]
        if failure.parameters:
            parts += ["It fails with these values:", _parameters(failure)]
    else:
        parts = [f"I expected the check {_code(shortened(failure.test, 300))} to hold."]
    parts += ["What I get is:", _block(_ADDRESS.sub("0x...", _symptom(failure)), MAX_FAILURE_LINES)]
    return printable("\n\n".join(parts))


def result_in(issue: str) -> str | None:
    """Find what went wrong, in an issue of one problem that was written here and that no model has reworded."""
    if "\nWhat I get is:\n" in issue:
        return issue.rpartition("\nWhat I get is:\n")[2]
    patterns = (re.escape(each).replace(r"\{expected\}", ".+").replace(r"\{actual\}", "(.+)") for each in _CONTRASTS)
    return next((found[1] for pattern in patterns if (found := re.search(f"(?m)^{pattern}\\Z", issue))), None)


def names_function(text: str, functions: Collection[str]) -> bool:
    """Whether `text` has the name of one of these `path::qualified.name`, alone or as a part of a test's name.

    A constructor is named by its class.
    """
    qualified = (re.sub(r"\.__(init|new)__$", "", function.rpartition("::")[2]) for function in functions)
    names = (name for each in qualified if (name := each.split(".")[-1].strip("_")))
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
            lines = enumerate(function.text.splitlines(), function.first_line)
            return textwrap.dedent("\n".join(line for n, line in lines if n not in dropped or not failure.parameters))
    return ""


def _helpers_used(failure: FailedTest, source: str) -> list[str]:
    """Give the source of the new helpers that the failure passed through, or else that the test names."""
    frames = re.findall(rf'(?m)^  File "{ROOT}/(.+)", line (\d+)', failure.details)
    passed = [
        helper
        for helper in failure.new_helpers
        if any(path == helper.module.path and int(line) in helper.body_lines for path, line in frames)
    ]
    named = [helper for helper in failure.new_helpers if re.search(rf"\b{helper.node.name}\b", source)]
    return [textwrap.dedent(helper.text).rstrip() for helper in (passed or named)[:MAX_HELPERS]]


def _symptom(failure: FailedTest) -> str:
    """Describe a failure. Of a Python traceback only the test's own line is kept: the rest points at the bug."""
    if _TRACEBACK not in failure.details:
        return failure.details.strip() or failure.message
    path = re.escape(failure.module.path) if failure.module else "(?!)"
    frames = re.findall(rf'(?m)^  File "{ROOT}/{path}", line \d+, in .*\n((?:    .*\n)*)', failure.details)
    line = textwrap.dedent("".join(frames[-1:]))
    is_cut = sum(map(line.count, "([{")) > sum(map(line.count, ")]}"))  # Python shows a statement's first line alone.
    return ("" if is_cut else line) + failure.message


def _block(text: str, most: int, language: str = "") -> str:
    lines = [shortened(line, 240) for line in text.strip("\r\n").splitlines() if line.strip(" ^~") or not line]
    body = "\n".join([*lines[:most], "..."] if len(lines) > most else lines)
    return code_block(body, language)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _is_import(line: str) -> bool:
    return line.lstrip().startswith(("import ", "from "))
