"""The model-written modules in `modules/`, and the repositories that they are laid out as.

Each module begins with `# module: NAME (SPLIT)`. After each function come a user's words for its result, and six calls.
A split is of whole modules, so no policy has seen a held-out function even as a sound neighbour.
"""

import ast
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

from ctxagent.store.pair import Split

MODULES_PER_REPOSITORY = 3
VISIBLE_EXAMPLES = 2

_HEADING = re.compile(r"^# module: (\w+) \((train|dev|test)\)\n", re.MULTILINE)


class Example(NamedTuple):
    """A `call` of a function, what the sound code gives for it, and `what` a user would call that."""

    function: str
    call: str
    expected: object
    what: str
    is_visible: bool


@dataclass(frozen=True)
class PracticeModule:
    name: str
    split: Split
    source: str
    examples: tuple[Example, ...]

    @property
    def path(self) -> str:
        return f"{self.name}.py"

    @property
    def functions(self) -> list[str]:
        return list(dict.fromkeys(example.function for example in self.examples))

    def test_module(self, *, visible: bool) -> str:
        return f"test_{self.name}" if visible else f"test_{self.name}_further"

    def files(self) -> dict[str, str]:
        tests = {f"{self.test_module(visible=visible)}.py": self._tests(visible) for visible in (True, False)}
        return {self.path: self.source, **tests}

    def _tests(self, visible: bool) -> str:
        parts = [f"from {self.name} import {', '.join(sorted(self.functions))}"]
        for function in self.functions:
            own = (each for each in self.examples if (each.function, each.is_visible) == (function, visible))
            checks = (f"    assert {each.call} == {each.expected!r}" for each in own)
            parts.append("\n".join([f"def test_{function}():", *checks]))
        return "\n\n\n".join(parts) + "\n"


@cache
def read_modules(split: Split) -> list[PracticeModule]:
    """Read a split's modules, in a fixed order that mixes the topics."""
    modules = []
    for file in sorted(Path(__file__).with_name("modules").glob("*.txt")):
        _, *parts = _HEADING.split(file.read_text("utf-8"))
        sections = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        modules += [_module(name, split, text) for name, own, text in sections if own == split]
    return random.Random(split).sample(modules, len(modules))


def repositories(split: Split, functions: int) -> Iterator[list[PracticeModule]]:
    """Yield the modules of each repository, until they hold this many functions."""
    modules = read_modules(split)
    for start in range(0, len(modules), MODULES_PER_REPOSITORY):
        if sum(len(module.functions) for module in modules[:start]) < functions:
            yield modules[start : start + MODULES_PER_REPOSITORY]


def _module(name: str, split: Split, text: str) -> PracticeModule:
    body = ast.parse(text).body
    definitions = cast("list[ast.FunctionDef]", body[::3])
    source = "\n\n\n".join(ast.get_source_segment(text, node) or "" for node in definitions) + "\n"
    names: dict[str, object] = {}
    exec(source, names)  # The code is this package's own.
    examples = []
    for node, words, calls in zip(definitions, body[1::3], body[2::3], strict=True):
        phrase = ast.literal_eval(cast("ast.Expr", words).value)
        for number, call in enumerate(each for each in ast.walk(calls) if isinstance(each, ast.Call)):
            values = {parameter.arg: _shown(value) for parameter, value in zip(node.args.args, call.args, strict=True)}
            written = ast.unparse(call)
            what = phrase.format(**values)
            examples.append(Example(node.name, written, eval(written, names), what, number < VISIBLE_EXAMPLES))
    return PracticeModule(name, split, source, tuple(examples))


def _shown(value: ast.expr) -> str:
    return repr(ast.literal_eval(value))
