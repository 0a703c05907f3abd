"""A few lines that show a bug, as a user would type them. They come from a failing test, and are run to be sure."""

import json
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ctxagent.common.records import updated
from ctxagent.evals.grading.variants import Call, Standard
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.files import File, Files
from ctxagent.sandbox.workspace import Workspace

MAX_LINES, MAX_CHARACTERS = 10, 300
SECONDS = 30

_COMMON_RESULTS = {"None", "True", "False", "''", "b''", "[]", "{}", "()"}
_RESULT = "/tmp/examples.json"
_RUN = f"""\
import json
outcomes = []
for setup, call in json.load(open({_RESULT!r})):
    names = {{}}
    try:
        exec(setup, names)
        outcomes.append(["returns", repr(eval(call, names))])
    except Exception as error:
        outcomes.append(["raises", type(error).__name__ + ": " + str(error)])
json.dump(outcomes, open({_RESULT!r} + ".out", "w"))
"""

Result = tuple[str, str]
"""`returns` and a value's repr, or `raises` and an error."""


@dataclass(frozen=True)
class Example:
    """After `imports` and `setup`, calling `callee` gives `expected` on the sound code, and `actual` with the bug."""

    test: str
    imports: list[str]
    setup: list[str]
    callee: str
    arguments: str
    expected: Result
    actual: Result

    @property
    def call(self) -> str:
        return f"{self.callee}({self.arguments})"

    @property
    def code(self) -> str:
        return "\n".join([*self.imports, "", *self.setup, self.call])

    @property
    def holder(self) -> str:
        """The object or the module that `callee` belongs to. It is empty if the callee is itself an object."""
        modules = (line.split()[1] for line in self.imports if line.endswith(f" import {self.callee}"))
        return self.callee.rpartition(".")[0] or next(modules, "")

    @property
    def is_recognisable(self) -> bool:
        """Whether trying the input on all that the `holder` offers would tell which call was meant."""
        return self.actual[1] not in _COMMON_RESULTS


def examples_in(standard: Standard) -> Iterator[Example]:
    """Yield, for each failing test, the first of its calls that goes otherwise with the bug."""
    for test in standard.plan:
        sound, buggy = (runs.variants.get((test, 0)) for runs in (standard.sound, standard.buggy))
        steps = list(zip(sound.steps, buggy.steps, strict=False)) if sound and buggy else []
        for number, (right, wrong) in enumerate(steps):
            if not right.outcome or not wrong.outcome or _alike(right.outcome, wrong.outcome):
                continue
            *setup, last = _renamed([*_needed(right, [step for step, _ in steps[:number]]), right])
            imports = sorted({line for step in (*setup, last) for line in step.imports})
            lines = [f"{f'{s.name} = ' if s.name else ''}{s.callee}({s.arguments})" for s in setup]
            texts = [*lines, last.arguments, right.outcome[1], wrong.outcome[1]]
            if last.callee and len(lines) <= MAX_LINES and max(map(len, texts)) <= MAX_CHARACTERS:
                yield Example(test, imports, lines, last.callee, last.arguments, right.outcome, wrong.outcome)
            break


async def confirmed(examples: Sequence[Example], environment: Environment, sound: Files, buggy: Files) -> list[Example]:
    """Keep the examples that also hold outside their tests, where nothing is mocked and no clock is frozen."""
    right = await _run(examples, environment, sound)
    holding = [example for example, got in zip(examples, right, strict=False) if _alike(got, example.expected)]
    wrong = await _run(holding, environment, buggy)
    return [
        replace(example, actual=got)
        for example, got in zip(holding, wrong, strict=False)
        if not _alike(got, example.expected) and len(got[1]) <= MAX_CHARACTERS
    ]


async def _run(examples: Sequence[Example], environment: Environment, code: Files) -> list[Result]:
    if not examples:
        return []
    scripts = json.dumps([["\n".join([*each.imports, *each.setup]), each.call] for each in examples])
    files = {**code, _RESULT: File(scripts.encode()), "/tmp/examples.py": File(_RUN.encode())}
    async with await Workspace.start(environment, files) as workspace:
        await workspace.run("python - </tmp/examples.py", timeout=SECONDS)
        result = await workspace.open(f"{_RESULT}.out", 1 << 20)
    return [(kind, text) for kind, text in json.loads(result.data or b"[]")]


def _needed(last: Call, earlier: list[Call]) -> list[Call]:
    """Find the calls that made the objects which `last` uses, and those that may have changed them."""
    names, needed = set(last.uses), []
    for step in reversed(earlier):
        changes_one = step.outcome == ("returns", "None") and names.intersection(step.uses)
        if step.callee and (step.name in names or changes_one):
            names.update(step.uses)
            needed.append(step)
    return needed[::-1]


def _renamed(calls: list[Call]) -> list[Call]:
    """Drop the number from a name such as `signer2`, if the example has no other signer."""
    stems = {call.name: call.name.rstrip(string.digits) for call in calls[:-1] if call.name}
    short = {name: stem for name, stem in stems.items() if list(stems.values()).count(stem) == 1 and len(stem) > 4}

    def rename(text: str | None) -> str | None:
        return text and re.sub(r"\w+", lambda word: short.get(word[0], word[0]), text)

    return [updated(c, name=rename(c.name), callee=rename(c.callee), arguments=rename(c.arguments)) for c in calls]


def _alike(first: Result, second: Result) -> bool:
    return len({(kind, re.sub(r" at 0x\w+", "", text)) for kind, text in (first, second)}) == 1
