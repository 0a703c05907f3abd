"""A function before and after a refactor of one line: its parameters, or the values it returns, change places."""

import ast
from collections.abc import Iterator
from random import Random

from ctxagent.evals.tasks.making.functions import Function, Module, last_line
from ctxagent.training.pairs.neighbours.repository import Excerpt
from ctxagent.training.pairs.neighbours.twin import Twin

_MOST_ARGUMENTS = 5


def from_function(excerpt: Excerpt, function: Function, random: Random) -> Iterator[Twin]:
    """Yield twins whose two versions hold the same words, so that only their order tells."""
    yield from _returned_values(excerpt, function, random)
    yield from _parameters(excerpt, function, random)


def _parameters(excerpt: Excerpt, function: Function, random: Random) -> Iterator[Twin]:
    arguments, name = function.node.args, excerpt.short_name
    required = arguments.args[: len(arguments.args) - len(arguments.defaults)]
    receiver = [each for each in required[:1] if each.arg in ("self", "cls")]
    given = required[len(receiver) :]
    # A name alone does not say how a special method or an oddly named receiver is called.
    is_plain = not name.startswith("__") and bool(receiver) == ("." in excerpt.name)
    is_positional = not arguments.posonlyargs and None not in arguments.kw_defaults
    if is_plain and is_positional and 2 <= len(given) <= _MOST_ARGUMENTS and given[-1].end_lineno == 1:
        first, second = random.sample(range(len(given)), 2)
        values = list(map(str, random.sample(range(1, 10), len(given))))
        called = f"obj.{name}" if receiver else name
        yield Twin(
            excerpt.origin,
            excerpt.lines,
            0,
            (excerpt.lines[0], _swapped(function.module, given[first], given[second])),
            f"In the call `{called}({', '.join(values)})`, what is `{given[first].arg}`?",
            (values[first], values[second]),
        )


def _returned_values(excerpt: Excerpt, function: Function, random: Random) -> Iterator[Twin]:
    exits = [node for node in ast.walk(function.node) if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom)]
    match exits:
        case [ast.Return(ast.Tuple(values)) as only] if only in function.node.body and only.lineno == last_line(only):
            texts = [function.module.text(value) for value in values]
            is_plain = not any(isinstance(value, ast.Starred) for value in values)
            if is_plain and len(set(texts)) == len(texts) > 1 and isinstance(function.node, ast.FunctionDef):
                first, second = random.sample(range(len(values)), 2)
                yield Twin(
                    excerpt.origin,
                    excerpt.lines,
                    only.lineno - 1,
                    (excerpt.lines[only.lineno - 1], _swapped(function.module, values[first], values[second])),
                    f"What is `{excerpt.short_name}(...)[{first}]`?",
                    (f"`{texts[first]}`", f"`{texts[second]}`"),
                    (0,),
                )


def _swapped(module: Module, *nodes: ast.expr | ast.arg) -> str:
    """The line that both are on, with each in the other's place."""
    line = module.data.split(b"\n")[nodes[0].lineno - 1]
    (a, b), (c, d) = sorted((node.col_offset, node.end_col_offset or 0) for node in nodes)
    return (line[:a] + line[c:d] + line[b:c] + line[a:b] + line[d:]).decode()
