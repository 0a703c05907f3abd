"""Two stack traces through the same frames, whose last lines name different causes."""

import ast
import builtins
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from random import Random

from ctxagent.evals.importing.record import LoggedRun
from ctxagent.evals.tasks.making.functions import Function, last_line, parse
from ctxagent.training.pairs.neighbours.repository import Excerpt
from ctxagent.training.pairs.neighbours.twin import Twin, TwinOrigin

_HEADING = "Traceback (most recent call last):"
_CALLERS = 3
_TRACEBACK = re.compile(rf"{re.escape(_HEADING)}\n((?:  .*\n)+)")
_FRAME = re.compile(r'(?m)^  File ".+", line \d+, in \w+\n    (?! ).+')
# These may skip a part of the line, or run it in a frame of its own.
_INDIRECT = ast.BoolOp | ast.IfExp | ast.Lambda | ast.comprehension | ast.Assert


def from_function(excerpt: Excerpt, function: Function, random: Random) -> Iterator[Twin]:
    """Yield twins whose outer frames are real calls of this function, from its own module."""
    names = [node for node in ast.walk(function.node) if isinstance(node, ast.Name | ast.arg)]
    local = {n.arg if isinstance(n, ast.arg) else n.id for n in names if isinstance(n, ast.arg) or _is_stored(n)}
    numbers = [node.lineno - 1 for node in _statements(function.node) if _header_end(node) == node.lineno]
    random.shuffle(numbers)
    for number in numbers:
        if len(causes := causes_of(excerpt.lines[number], (local | {"self", "cls"}).__contains__)) > 1:
            yield _twin(excerpt.origin, [*_callers(excerpt), _frame(excerpt, number)], causes, random)


def from_run(run: LoggedRun, origin: TwinOrigin, random: Random) -> Iterator[Twin]:
    """A traceback that the run was shown, down to any frame that can fail in two ways."""
    for action in run.actions:
        for body in _TRACEBACK.findall((action.output or "").replace("\r\n", "\n")):
            frames = _FRAME.findall(body)
            for depth in range(len(frames), 0, -1):
                causes = causes_of(frames[depth - 1].partition("\n")[2], _looks_like_a_variable)
                if len(causes) > 1:
                    yield _twin(origin, frames[:depth], causes, random)


def causes_of(line: str, is_variable: Callable[[str], bool]) -> dict[str, str]:
    """From each cause that can make the line fail to CPython's words for it, where those fit that cause alone.

    `a.b[0]` gives "`a` is None.", told by "...has no attribute 'b'", and "`a.b` is None.", told by "...subscriptable".
    """
    code = re.sub(r"^elif ", "if ", line.strip())
    tree = parse(code.encode()) or parse(f"{code}\n pass".encode())
    nodes = list(ast.walk(tree)) if tree else []
    if any(isinstance(node, _INDIRECT) or (isinstance(node, ast.Compare) and node.ops[1:]) for node in nodes):
        return {}
    ways = [way for node in nodes for way in _ways_to_fail(node)]
    errors = Counter(error for _, _, error in ways)
    uses = Counter(ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute))
    return {
        f"`{name}` is {value}.": error
        for subject, value, error in ways
        if errors[error] == 1 and uses[name := ast.unparse(subject)] == 1 and _can_be_wrong(name, is_variable)
    }


def _ways_to_fail(node: ast.AST) -> Iterator[tuple[ast.expr, str, str]]:
    match node:
        case ast.Attribute(subject, name) if not hasattr(None, name) and not name.startswith("__"):
            yield subject, "None", f"AttributeError: 'NoneType' object has no attribute '{name}'"
        case ast.Subscript(subject, _, ast.Load()):
            yield subject, "None", "TypeError: 'NoneType' object is not subscriptable"
        case ast.Call(ast.Name("len"), [subject]):
            yield subject, "None", "TypeError: object of type 'NoneType' has no len()"
        case ast.For(iter=subject) | ast.Call(ast.Name("list" | "tuple" | "set" | "sorted" | "enumerate"), [subject]):
            yield subject, "None", "TypeError: 'NoneType' object is not iterable"
        case ast.Compare(_, [ast.In() | ast.NotIn()], [subject]):
            yield subject, "None", "TypeError: argument of type 'NoneType' is not iterable"
        case ast.BinOp(_, ast.Div(), subject):
            yield subject, "zero", "ZeroDivisionError: division by zero"


def _can_be_wrong(name: str, is_variable: Callable[[str], bool]) -> bool:
    is_plain = re.fullmatch(r"\w+(\.[a-z_]\w*)*", name) is not None and "__" not in name
    return is_plain and name not in ("self", "cls", "args", "kwargs") and is_variable(name.partition(".")[0])


def _looks_like_a_variable(name: str) -> bool:
    """Guess from the name alone, since a log does not show a module's imports."""
    return name.islower() and name not in sys.stdlib_module_names and not hasattr(builtins, name) and name != "np"


def _twin(origin: TwinOrigin, frames: list[str], causes: dict[str, str], random: Random) -> Twin:
    (first, first_error), (second, second_error) = random.sample(sorted(causes.items()), 2)
    lines = [_HEADING, *"\n".join(frames).split("\n"), first_error]
    last = len(lines) - 1
    query = "What caused the exception?"
    return Twin(origin, lines, last, (first_error, second_error), query, (first, second), (last - 2, last - 1))


def _callers(callee: Excerpt) -> list[str]:
    frames: list[str] = []
    chain = [callee]
    while len(frames) < _CALLERS:
        owner, _, name = chain[-1].name.rpartition(".")
        called = re.escape(f"self.{name}" if owner else name)
        call = re.compile(rf"\s+(return |\w+ = )?{called}\(.*\)")
        callers = (each for each in callee.siblings if each not in chain and each.name.startswith(owner))
        sites = ((each, n) for each in callers for n, line in enumerate(each.lines) if call.fullmatch(line))
        if not (site := next(sites, None)):
            break
        chain.append(site[0])
        frames.insert(0, _frame(*site))
    return frames


def _frame(excerpt: Excerpt, index: int) -> str:
    place = f'  File "{excerpt.path}", line {excerpt.first_line + index}, in {excerpt.short_name}'
    return f"{place}\n    {excerpt.lines[index].strip()}"


def _statements(parent: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements that run in the function's own frame."""
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from [node] if isinstance(node, ast.stmt) else []
            yield from _statements(node)


def _header_end(node: ast.stmt) -> int:
    return last_line(node.test if isinstance(node, ast.If) else node.iter if isinstance(node, ast.For) else node)


def _is_stored(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)
