"""Small bugs for a function. Each replaces one span of bytes, so that no change of layout shows where it is."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ctxagent.evals.tasks.making.functions import Definition, Function, Module, Placed, gap, last_line

Edit = tuple[str, int, int, str]
"""The kind of bug, the span, and what replaces it."""

_COMPARISONS: dict[type, tuple[str, ...]] = {
    ast.Lt: ("<=", ">"),
    ast.LtE: ("<", ">="),
    ast.Gt: (">=", "<"),
    ast.GtE: (">", "<="),
    ast.Eq: ("!=",),
    ast.NotEq: ("==",),
    ast.Is: ("is not",),
    ast.IsNot: ("is",),
    ast.In: ("not in",),
    ast.NotIn: ("in",),
}
_ARITHMETIC: dict[type, tuple[str, ...]] = {
    ast.Add: ("-", "*"),
    ast.Sub: ("+",),
    ast.Mult: ("+", "/"),
    ast.Div: ("*", "//"),
    ast.FloorDiv: ("/", "%"),
    ast.Mod: ("//",),
    ast.Pow: ("*",),
    ast.BitAnd: ("|",),
    ast.BitOr: ("&",),
    ast.BitXor: ("|",),
    ast.LShift: (">>",),
    ast.RShift: ("<<",),
}
_ALIKE = [
    *(("min", "max"), ("any", "all"), ("floor", "ceil"), ("lower", "upper"), ("keys", "values")),
    *(("startswith", "endswith"), ("lstrip", "rstrip"), ("find", "rfind"), ("split", "rsplit")),
    *(("partition", "rpartition"), ("append", "extend"), ("ljust", "rjust"), ("union", "intersection")),
]
_CONFUSED = dict(_ALIKE) | {second: first for first, second in _ALIKE} | {"strip": "lstrip", "sorted": "list"}
_WRAPPERS = {"abs", "sorted", "reversed", "list", "tuple", "set", "int", "float", "str", "bool", "round"}
_FINISHERS = {"strip", "lstrip", "rstrip", "lower", "upper", "title", "capitalize", "casefold", "copy", "replace"}
_OPERATOR = re.compile(rb"[\s)\\]*(.+?)[\s(\\]*", re.DOTALL)
_ATOMS = ast.Name | ast.Attribute | ast.Call | ast.Subscript


@dataclass(frozen=True)
class Mutation:
    kind: str
    start: int
    end: int
    replacement: str
    lines: range
    """A test can only notice the bug if it runs one of these."""

    def applied_to(self, data: bytes) -> bytes:
        return data[: self.start] + self.replacement.encode() + data[self.end :]


def mutations_of(function: Function) -> list[Mutation]:
    module, found = function.module, {}
    arguments = function.node.args
    names = [each.arg for each in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]
    parameters = [name for name in names if name not in ("self", "cls")]
    for node, statement, has_siblings in _walk(function.node.body):
        edits = [*_operators(module, node), *_conditions(module, node), *_values(module, node, parameters)]
        edits += _calls(module, node) if isinstance(node, ast.Call) else []
        edits += _removal(module, node) if has_siblings else []
        for kind, start, end, replacement in edits:
            if module.data[start:end] != replacement.encode():
                lines = range(statement.lineno, last_line(node) + 1)
                found[start, end, replacement] = Mutation(kind, start, end, replacement, lines)
    return list(found.values())


def _walk(body: list[ast.stmt]) -> Iterator[tuple[Placed, ast.stmt, bool]]:
    """Each node, its statement, and whether its block could do without it."""
    stack: list[tuple[ast.AST, ast.stmt, bool]] = [(statement, statement, len(body) > 1) for statement in body]
    while stack:
        node, statement, has_siblings = stack.pop()
        # Positions inside an f-string are unreliable before Python 3.12. The others hold no behaviour worth a task.
        if isinstance(node, ast.JoinedStr | ast.Raise | ast.Assert | ast.arguments | ast.pattern):
            continue
        if isinstance(node, Placed):
            yield node, statement, has_siblings
        for field, value in ast.iter_fields(node):
            children = value if isinstance(value, list) else [value]
            for child in children if field not in ("annotation", "returns", "decorator_list") else []:
                if isinstance(child, ast.stmt):
                    stack.append((child, child, len(children) > 1))
                elif isinstance(child, ast.AST):
                    stack.append((child, statement, False))


def _operators(module: Module, node: Placed) -> Iterator[Edit]:
    def between(kind: str, left: ast.expr, right: ast.expr, choices: tuple[str, ...]) -> Iterator[Edit]:
        gap = _OPERATOR.fullmatch(module.data, module.end(left), module.start(right))
        if gap and b"#" not in gap[0]:
            yield from ((kind, gap.start(1), gap.end(1), choice) for choice in choices)

    match node:
        case ast.Compare(left, operators, rights):
            for before, operator, after in zip([left, *rights], operators, rights, strict=False):
                yield from between("comparison", before, after, _COMPARISONS[type(operator)])
        case ast.BinOp(ast.Constant(str() | bytes()), ast.Mod(), _):
            pass
        case ast.BinOp(left, operation, right):
            yield from between("arithmetic", left, right, _ARITHMETIC.get(type(operation), ()))
            if isinstance(operation, ast.Add | ast.Sub) and isinstance(right, ast.Constant | ast.Name):
                yield "dropped-term", module.start(node), module.end(node), _operand(module, left)
            if isinstance(operation, ast.Sub | ast.Div | ast.FloorDiv | ast.Mod | ast.Pow):
                yield _swapped("swapped-operands", module, left, right)
        case ast.AugAssign(target, operation, value):
            choices = (*(f"{sign}=" for sign in _ARITHMETIC.get(type(operation), ())[:1]), "=")
            yield from between("arithmetic", target, value, choices)
        case ast.BoolOp(connective, values):
            other = "or" if isinstance(connective, ast.And) else "and"
            yield from between("logic", values[0], values[1], (other,))
            for kept in values if len(values) == 2 else []:
                yield "dropped-condition", module.start(node), module.end(node), module.text(kept)


def _conditions(module: Module, node: Placed) -> Iterator[Edit]:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not | ast.USub):
        yield "negation", module.start(node), module.end(node), module.text(node).removeprefix("not").lstrip("- ")
    if isinstance(node, ast.If | ast.While | ast.IfExp) and isinstance(node.test, _ATOMS):
        yield "negation", module.start(node.test), module.start(node.test), "not "
    if isinstance(node, ast.IfExp):
        yield _swapped("swapped-branches", module, node.body, node.orelse)
    if isinstance(node, ast.Break | ast.Continue):
        yield "loop-exit", module.start(node), module.end(node), "continue" if isinstance(node, ast.Break) else "break"


def _values(module: Module, node: Placed, parameters: list[str]) -> Iterator[Edit]:
    span = module.start(node), module.end(node)
    match node:
        case ast.Constant(bool(value)):
            yield "constant", *span, str(not value)
        case ast.Constant(int(value) | float(value)) if value < 1e9 and module.text(node) == str(value):
            yield "constant", *span, str(round(value + 1, 9))
            if value >= 1:
                yield "constant", *span, str(round(value - 1, 9))
        case ast.Name(name, ast.Load()) if name in parameters:
            yield "wrong-variable", *span, parameters[parameters.index(name) - 1]


def _calls(module: Module, call: ast.Call) -> Iterator[Edit]:
    callee, span = call.func, (module.start(call), module.end(call))
    name = callee.id if isinstance(callee, ast.Name) else callee.attr if isinstance(callee, ast.Attribute) else ""
    plain = [argument for argument in call.args if not isinstance(argument, ast.Starred | ast.GeneratorExp)]
    if name in _CONFUSED:
        yield "wrong-function", module.end(callee) - len(name), module.end(callee), _CONFUSED[name]
    if isinstance(callee, ast.Name) and name in _WRAPPERS and plain:
        yield "dropped-call", *span, _operand(module, plain[0])
    if isinstance(callee, ast.Attribute) and name in _FINISHERS:
        yield "dropped-call", *span, _operand(module, callee.value)
    if len(plain) >= 2 and name not in ("isinstance", "issubclass", "getattr", "hasattr", "setattr", "super"):
        yield _swapped("swapped-arguments", module, plain[0], plain[1])
    given: list[Placed] = sorted([*call.args, *call.keywords], key=module.start)
    if len(given) >= 2 and isinstance(given[-1], ast.keyword):
        yield "dropped-argument", module.end(given[-2]), module.end(given[-1]), ""


def _removal(module: Module, node: Placed) -> Iterator[Edit]:
    match node:
        case ast.If(orelse=[], body=[only]) if not isinstance(only, Definition):
            kind = "dropped-branch"
        case ast.Expr(ast.Call()) | ast.AugAssign() | ast.Assign(targets=[ast.Attribute() | ast.Subscript()]):
            kind = "dropped-statement"
        case _:
            return
    start, end = module.line_starts[node.lineno - 1], module.line_starts[last_line(node)]
    rest = module.data[module.end(node) : end].strip()
    if not module.data[start : module.start(node)].strip() and (not rest or rest.startswith(b"#")):
        yield kind, *_with_blank_lines(module, node.lineno - 1, last_line(node)), ""


def _with_blank_lines(module: Module, first: int, stop: int) -> tuple[int, int]:
    """Widen a removal of lines, so that it leaves no two gaps together and none at the start or the end of a block."""
    above, below = module.lines[:first], module.lines[stop:]
    start, end = module.line_starts[first], module.line_starts[stop]
    gap_above, gap_below = gap(above[::-1]), gap(below)
    if gap_above and gap_below:
        return start - len(gap_above), end
    if above[-1].rstrip().endswith((b":", b'"""')):
        return start, end + len(gap_below)
    return start, end


def _swapped(kind: str, module: Module, first: ast.expr, second: ast.expr) -> Edit:
    middle = module.data[module.end(first) : module.start(second)].decode()
    return kind, module.start(first), module.end(second), module.text(second) + middle + module.text(first)


def _operand(module: Module, node: ast.expr) -> str:
    bare = isinstance(node, _ATOMS | ast.Constant | ast.BinOp | ast.List | ast.ListComp | ast.JoinedStr)
    return module.text(node) if bare else f"({module.text(node)})"
