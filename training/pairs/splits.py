"""Splits that share no task, and so no trajectory."""

from collections.abc import Sequence

from ctxagent.evals.making.splits import split_of
from ctxagent.store.pair import Split
from ctxagent.training.pairs.filters import Couple


def assign_splits(couples: Sequence[Couple]) -> list[Split]:
    """A task file's split stands. Other tasks that couples link, however indirectly, all go to one split.

    That is the split of one of their functions, by the rule of `tasks make`.
    """
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while (parent := parents.setdefault(name, name)) != name:
            parents[name] = name = parents[parent]
        return name

    unplaced = [couple for couple in couples if couple.first.split is None]
    for first, second, _ in unplaced:
        # One issue may go by two ids.
        for name in (first.issue, second.task, second.issue):
            parents[root(name)] = root(first.task)
    functions: dict[str, str] = {}
    for first, _, function in unplaced:
        group = root(first.task)
        functions[group] = min(function, functions.get(group, function))
    return [first.split or split_of(functions[root(first.task)]) for first, _, _ in couples]
