"""Practice pairs, each from two bugs in one function. They are chosen so that no predictor of the audit solves them.

An `evidence` pair asks which of two wrong results a fix explains. A `cause` pair asks which of two lines is at fault.
"""

import random
from collections.abc import Iterator
from itertools import combinations, islice

from ctxagent.evals.probe.question import LETTERS
from ctxagent.store.pair import Pair, Provenance, Split
from ctxagent.training.pairs.audit import without_shortcuts
from ctxagent.training.pairs.evidence import masked_source
from ctxagent.training.pairs.mirroring import MirroredPair, PairSide, mirror
from ctxagent.training.practice.bugs import Bug, Failure, bugs_of
from ctxagent.training.practice.corpus import repositories
from ctxagent.training.practice.tasks import name_of

_BUGS_TRIED = 4


def practice_pairs(split: Split, functions: int) -> list[Pair]:
    """Make up to two pairs of each kind for each function."""
    modules = (module for modules in repositories(split, functions) for module in modules)
    by_function = [list(islice(bugs, _BUGS_TRIED)) for module in modules for bugs in bugs_of(module)][:functions]
    random.Random(split).shuffle(by_function)
    by_kind = []
    for make in (_evidence, _cause):
        found = [pairs for bugs in by_function for pairs in islice(make(bugs), 1)]
        by_kind.append(without_shortcuts(found, 2 * len(found)))
    # The kinds take turns, so that the first pairs are a fair sample.
    return [pair for start in range(0, max(map(len, by_kind)), 2) for own in by_kind for pair in own[start : start + 2]]


def _evidence(bugs: list[Bug]) -> Iterator[MirroredPair]:
    """Both sides show the same call of the same code, with the lines of both bugs masked."""
    for two in combinations(bugs, 2):
        function = two[0].function
        code = masked_source(function, {bug.line for bug in two})
        for failures in ((a, b) for a in _own_failures(two[0]) for b in _own_failures(two[1])):
            if failures[0].example == failures[1].example and failures[0].got != failures[1].got:
                query = f"`{function.name}` has a bug."
                sides = [
                    PairSide(query, _fix(bug), f"{code}\n\nObserved:\n{_observed(failure)}", _origin(bug))
                    for bug, failure in zip(two, failures, strict=True)
                ]
                yield mirror(sides, [side[:3] for side in sides], kind="evidence", split=two[0].module.split)


def _cause(bugs: list[Bug]) -> Iterator[MirroredPair]:
    """The same two lines stand against each other twice, and each is the faulty one once."""
    for two in combinations(bugs, 2):
        if two[0].line != two[1].line:
            yield [
                Pair(
                    id=f"{name_of(bug)}-cause",
                    kind="cause",
                    query=f"{_broken_function(bug)}\n\n{_observed(_own_failures(bug)[0])}",
                    answer="One line has a mistake, which causes this.",
                    supporting=_line(bug.source, bug.line),
                    near_miss=_line(bug.source, other.line),
                    supporting_from=_origin(bug),
                    near_miss_from=_origin(bug),
                    split=bug.module.split,
                    position=position,
                )
                for bug, other, position in zip(two, two[::-1], LETTERS, strict=True)
            ]


def _own_failures(bug: Bug) -> list[Failure]:
    return [failure for failure in bug.failures if failure.example.function == bug.function.name]


def _observed(failure: Failure) -> str:
    example, verb = failure.example, "raises" if failure.raises else "returns"
    return f"{example.call} {verb} {failure.got}, and should return {example.expected!r}"


def _fix(bug: Bug) -> str:
    return f"- {_line(bug.source, bug.line)}\n+ {_line(bug.module.source, bug.line)}"


def _broken_function(bug: Bug) -> str:
    return "\n".join(bug.source.split("\n")[bug.function.node.lineno - 1 : bug.function.body_lines[-1]])


def _line(source: str, number: int) -> str:
    return source.split("\n")[number - 1].strip()


def _origin(bug: Bug) -> Provenance:
    return Provenance(place=f"{bug.module.path}:{bug.line}", repo="practice", task=name_of(bug))
