"""One-line bugs for the practice modules. They are tried in this process, since the code is this package's own."""

import random
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from types import FrameType
from typing import Any, NamedTuple

from ctxagent.evals.tasks.making.functions import Function, Module
from ctxagent.evals.tasks.making.mutations import mutations_of
from ctxagent.training.practice.corpus import Example, PracticeModule

# A bug that takes code away leaves no line to find, and is past what a tiny model can mend.
KINDS = ("arithmetic", "comparison", "constant", "logic", "negation", "swapped-operands", "wrong-function")

_MOST_LINES_RUN = 500
_LARGEST_VALUE = 10_000  # Bytes. A loop that doubles something would otherwise fill the memory within those lines.
_LONGEST_RESULT = 60


class Failure(NamedTuple):
    """An example that a bug breaks. `got` is the wrong result, or else the name of the error that it `raises`."""

    example: Example
    got: str
    raises: bool


@dataclass(frozen=True)
class Bug:
    """`source` is the whole module with the bug, which is in `line` of `function`."""

    module: PracticeModule
    function: Function
    kind: str
    source: str
    line: int
    failures: list[Failure]


class _Runaway(BaseException):
    pass


def bugs_of(module: PracticeModule) -> Iterator[Iterator[Bug]]:
    """Yield the bugs of each function. They come in a fixed order, in which the kinds take turns."""
    for function in Module(module.path, module.source.encode()).functions():
        yield _bugs(module, function)


def _bugs(module: PracticeModule, function: Function) -> Iterator[Bug]:
    """Keep a bug if a visible example shows it, and a hidden one would catch a patch that hard-codes that."""
    chance, mutations = random.Random(function.address), mutations_of(function)
    chance.shuffle(mutations)
    by_kind = ([each for each in mutations if each.kind == kind] for kind in chance.sample(KINDS, len(KINDS)))
    for mutation in filter(None, chain(*zip_longest(*by_kind))):
        source = mutation.applied_to(function.module.data).decode()
        try:
            failures = list(_failures(source, module.examples))
        except _Runaway:
            continue
        own = {each.example.is_visible for each in failures if each.example.function == function.name}
        lines = enumerate(zip_longest(source.split("\n"), module.source.split("\n")), 1)
        changed = [number for number, (broken, sound) in lines if broken != sound]
        if own == {True, False} and len(changed) == 1 and all(len(each.got) <= _LONGEST_RESULT for each in failures):
            yield Bug(module, function, mutation.kind, source, changed[0], failures)


def _failures(source: str, examples: tuple[Example, ...]) -> Iterator[Failure]:
    names: dict[str, object] = {}
    with warnings.catch_warnings(action="ignore"):
        exec(source, names)
    for example in examples:
        try:
            if (got := _bounded(example.call, names)) != example.expected:
                yield Failure(example, repr(got), raises=False)
        except Exception as error:
            yield Failure(example, type(error).__name__, raises=True)


def _bounded(call: str, names: dict[str, object]) -> object:
    budget = iter(range(_MOST_LINES_RUN))

    def trace(frame: FrameType, *_: object) -> Any:
        values = frame.f_locals.values() if frame.f_code.co_name != "<module>" else ()
        if next(budget, None) is None or any(sys.getsizeof(value) > _LARGEST_VALUE for value in values):
            raise _Runaway
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        return eval(call, names)
    finally:
        sys.settrace(earlier)
