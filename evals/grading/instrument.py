"""Rewrites Python tests and patched files for an experiment. The calls that it inserts are served by `inside/`."""

import ast
import posixpath
import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ctxagent.sandbox.files import SYMLINK, File, Files

FOLDER = "/tmp/.grading/experiment"
START = f"{FOLDER}/start.py"

_OBSERVER, _VEIL = "_ctxagent_observer", "_ctxagent_veil"
# The names go into `builtins`, so that the rewritten module gains none.
_PRELUDE = (
    f"hasattr(__import__('builtins'), {_OBSERVER!r}) or exec(__import__('pathlib').Path({START!r}).read_text(), {{}})"
)
_START = f"""
import builtins, types
def load(name):
    module = types.ModuleType(name)
    with open({FOLDER!r} + "/" + name + ".py") as file:
        exec(compile(file.read(), "<" + name + ">", "exec"), vars(module))
    return module
builtins.{_OBSERVER} = load("observer").Observer(*OBSERVER_ARGUMENTS)
builtins.{_VEIL} = load("veil").Veil(ADDED, builtins.{_OBSERVER}.log)
"""

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class Canary:
    """A test function that is made to fail at its end. `tests` are the task's ids that run it."""

    path: str
    owner: str | None
    function: str
    tests: list[str]


@dataclass
class InstrumentedTests:
    files: dict[str, File] = field(default_factory=dict)
    canaries: dict[str, Canary] = field(default_factory=dict)
    others: dict[str, list[str]] = field(default_factory=dict)
    """The task's ids for each function that is observed and is no canary."""


def start_script(journal: str, patched: list[str], sites: list[str], added: str) -> File:
    return File(f"OBSERVER_ARGUMENTS = {(journal, patched, sites)!a}\nADDED = {added!a}\n{_START}".encode())


def instrument_tests(files: Files, failing: list[str], passing: list[str]) -> InstrumentedTests:
    """Make a canary of each function that a `failing` id names, and let the observer see every assertion."""
    result = InstrumentedTests()
    modules = {path: module for path, file in files.items() if (module := _parse(path, file))}
    functions = [(path, *found) for path, module in modules.items() for found in _functions(module)]
    ids = _ids_by_function(functions, failing + passing)
    for path, module in modules.items():
        _Assertions(path).visit(module)
    for path, owner, function in functions:
        key, tests = ".".join(filter(None, (f"{path}:", owner, function.name))), ids.get(function, [])
        is_canary = not set(tests).isdisjoint(failing)
        if is_canary:
            result.canaries[key] = Canary(path, owner, function.name, tests)
        elif tests:
            result.others[key] = tests
        if tests:
            _observe(function, key, is_canary)
            result.files[path] = File(b"")
    result.files = {path: _unparse(modules[path]) for path in result.files}
    return result


def veil_lines(path: str, file: File | None, added: Collection[str]) -> File | None:
    """`file` with the veil over each of its lines that is among `added`. None if it is not Python."""
    module = _parse(path, file)
    if not (file and module):
        return None
    lines = file.data.splitlines()
    numbers = {number for number, line in enumerate(lines, 1) if line.decode(errors="replace").strip() in added}
    return _unparse(_Veiled(numbers).visit(module)) if numbers else None


def disguised(path: str, file: File | None, canaries: list[Canary]) -> tuple[str, dict[str, str]]:
    """A test file's source with its canaries under names that do not say "test", and those names."""
    module = _parse(path, file)
    assert module, "It has canaries, so it parses."
    names = {canary.function: f"step_{number}" for number, canary in enumerate(canaries)}
    for _, function in _functions(module):
        function.name = names.get(function.name, function.name)
    return ast.unparse(module), names


def _parse(path: str, file: File | None) -> ast.Module | None:
    if not file or file.mode == SYMLINK or not path.endswith(".py"):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(file.data)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _unparse(module: ast.Module) -> File:
    """Write a module back with the prelude added, after the docstring and the `__future__` imports."""
    futures = [n for n, node in enumerate(module.body, 1) if getattr(node, "module", None) == "__future__"]
    position = max(futures, default=0 if ast.get_docstring(module) is None else 1)
    module.body.insert(position, ast.parse(_PRELUDE).body[0])
    return File(ast.unparse(ast.fix_missing_locations(module)).encode())


def _functions(module: ast.Module) -> Iterator[tuple[str | None, Function]]:
    for node in module.body:
        owner, members = (node.name, node.body) if isinstance(node, ast.ClassDef) else (None, [node])
        yield from ((owner, member) for member in members if isinstance(member, Function))


def _ids_by_function(functions: list[tuple[str, str | None, Function]], tests: list[str]) -> dict[Function, list[str]]:
    """Match pytest, JUnit, Django and SymPy ids to functions. Django may use a docstring's first line."""
    by_name: dict[str, list[tuple[str, str | None, Function]]] = {}
    for entry in functions:
        for name in {entry[2].name, (ast.get_docstring(entry[2]) or entry[2].name).partition("\n")[0].strip()}:
            by_name.setdefault(name, []).append(entry)
    ids: dict[Function, list[str]] = {}
    for test in dict.fromkeys(tests):
        words = re.findall(r"\w+", test.partition("[")[0]) or [""]
        named = by_name.get(test) or by_name.get(words[0] if " (" in test else words[-1], [])
        in_file = [e for e in named if test in by_name or posixpath.basename(e[0]).removesuffix(".py") in words]
        # An inherited test is defined in another class than the one that its id names.
        found = [e for e in in_file if e[1] in words] or [e for e in in_file if e[1] is None] or in_file
        for _, _, function in found if test in by_name or len(found) == 1 else []:
            ids.setdefault(function, []).append(test)
    return ids


def _observe(function: Function, key: str, is_canary: bool) -> None:
    parameters = [argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)]
    arguments = ", ".join(f"{name!r}: {name}" for name in parameters)
    check = f"with {_OBSERVER}.must_fail(): assert False" if is_canary else "pass"
    block = ast.parse(f"with {_OBSERVER}.test({key!r}, {is_canary}, {{{arguments}}}):\n {check}").body[0]
    assert isinstance(block, ast.With)
    docstring = [] if ast.get_docstring(function) is None else function.body[:1]
    block.body += function.body[len(docstring) :]
    function.body = [*docstring, block]


def _expression(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _name_of(callee: ast.expr) -> str:
    return str(getattr(callee, "attr", None) or getattr(callee, "id", ""))


class _Assertions(ast.NodeTransformer):
    """Routes through the observer whatever may be an assertion: a call as a statement, in `with`, or in `assert`."""

    def __init__(self, path: str) -> None:
        self._path = path

    def visit_Expr(self, node: ast.Expr) -> ast.Expr:
        node.value = self._call(node.value, "statement")
        return node

    def visit_With(self, node: ast.With) -> ast.With:
        self.generic_visit(node)
        for item in list(node.items):
            if isinstance(item.context_expr, ast.Call) and _name_of(item.context_expr.func) == "subTest":
                node.items.append(ast.withitem(_expression(f"{_OBSERVER}.subtest()")))
            item.context_expr = self._call(item.context_expr, "block")
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.Assert:
        node.test = self._condition(node.test)
        return node

    def _condition(self, test: ast.expr) -> ast.expr:
        match test:
            case ast.BoolOp(op=ast.And()):
                test.values = [self._condition(value) for value in test.values]
            case ast.Compare(left=left, ops=[ast.Eq() | ast.In() as operator], comparators=[right]):
                callee = _expression(f"{_OBSERVER}.{'equal' if isinstance(operator, ast.Eq) else 'contains'}")
                return self._call(ast.copy_location(ast.Call(callee, [left, right], []), test), "comparison")
        return self._call(test, "predicate")

    def _call(self, call: ast.expr, kind: str) -> ast.expr:
        if not isinstance(call, ast.Call) or not (call.args or call.keywords or _name_of(call.func) == "fail"):
            return call
        labels = (f"{self._path}:{call.lineno}:{call.col_offset}", kind, _name_of(call.func))
        arguments = [*map(ast.Constant, labels), call.func, *call.args]
        return ast.Call(ast.Call(_expression(f"{_OBSERVER}.call"), arguments, call.keywords), [], [])


class _Veiled(ast.NodeTransformer):
    """Passes through the veil each value that is read on one of the `lines`."""

    def __init__(self, lines: Collection[int]) -> None:
        self._lines = lines

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.pattern):
            return node
        # Annotations may be read as text, and old Pythons allow only a dotted name as a decorator.
        kept = {
            name: getattr(node, name) for name in ("annotation", "returns", "decorator_list") if hasattr(node, name)
        }
        for name in kept:
            setattr(node, name, None)
        self.generic_visit(node)
        for name, value in kept.items():
            setattr(node, name, value)
        if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call) or node.lineno not in self._lines:
            return node
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        return ast.Call(ast.Name(_VEIL, ast.Load()), [node], []) if is_read else node
