"""A variable that every branch of an `if` sets, and the same code with one branch setting another name."""

import ast
from collections.abc import Iterator
from random import Random

from ctxagent.evals.tasks.making.functions import Function, last_line
from ctxagent.training.pairs.neighbours.repository import Excerpt
from ctxagent.training.pairs.neighbours.twin import Twin

_LEAVES = ast.Return | ast.Raise | ast.Break | ast.Continue


def from_function(excerpt: Excerpt, function: Function, random: Random) -> Iterator[Twin]:
    """Yield a twin for each variable that nothing else sets, outside loops, which carry values over."""
    nodes = list(ast.walk(function.node))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    taken = {name for node in nodes for name in _bound_otherwise(node)}
    stored = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    for choice, rest in _choices(function.node.body):
        branches = _branches(choice)
        if not all(branches) or any(isinstance(node, _LEAVES) for node in ast.walk(choice)):
            continue
        inside = [node for node in ast.walk(choice) if isinstance(node, ast.Name)]
        for variable in sorted({name.id for name in inside} & stored - taken):
            targets = [target for branch in branches if (target := _assignment(branch, variable))]
            reads = [n for each in rest for n in ast.walk(each) if isinstance(n, ast.Name) and n.id == variable]
            is_only_read = all(isinstance(name.ctx, ast.Load) for name in reads)
            has_no_other_use = len(targets) + len(reads) == sum(name.id == variable for name in names)
            # Another of the function's own names, so that the changed line does not stand out.
            others = sorted((stored | taken) - {name.id for name in inside} - {"self", "cls", "_"})
            if not (len(targets) == len(branches) and reads and is_only_read and has_no_other_use and others):
                continue
            target = random.choice(targets)
            line = excerpt.lines[target.lineno - 1]
            if line.lstrip().startswith(f"{variable} "):
                other = min(others, key=lambda name: abs(len(name) - len(variable)))
                yield Twin(
                    excerpt.origin,
                    excerpt.lines,
                    target.lineno - 1,
                    (line, line.replace(variable, other, 1)),
                    f"In `{excerpt.short_name}`, is `{variable}` always set before it is read?",
                    ("Yes, every branch sets it.", "No, a branch leaves it unset."),
                    (0, *range(choice.lineno - 1, last_line(choice)), min(name.lineno for name in reads) - 1),
                )


def _choices(block: list[ast.stmt]) -> Iterator[tuple[ast.If, list[ast.stmt]]]:
    """Each `if`, with the statements that follow it in its block."""
    for index, statement in enumerate(block):
        if isinstance(statement, ast.If):
            yield statement, block[index + 1 :]
            for branch in _branches(statement):
                yield from _choices(branch)
        elif isinstance(statement, ast.With | ast.Try):
            yield from _choices(statement.body)


def _branches(choice: ast.If) -> list[list[ast.stmt]]:
    match choice.orelse:
        case [ast.If() as inner]:
            return [choice.body, *_branches(inner)]
    return [choice.body, choice.orelse]


def _assignment(branch: list[ast.stmt], variable: str) -> ast.Name | None:
    targets = (each.targets[0] for each in branch if isinstance(each, ast.Assign))
    return next((target for target in targets if isinstance(target, ast.Name) and target.id == variable), None)


def _bound_otherwise(node: ast.AST) -> list[str]:
    match node:
        case ast.Global(names) | ast.Nonlocal(names):
            return names
        case ast.alias(name, alias):
            return [alias or name.partition(".")[0]]
        case ast.arg(str(name)) | ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
            return [name]
    return []
