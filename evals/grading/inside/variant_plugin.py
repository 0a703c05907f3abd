"""A pytest plugin that runs tests again and again with other inputs, and notes what their assertions would look at.

Each call from a test into the project gets varied arguments. Variant 0 has the test's own. Assertions note their
values and never fail. The plugin is copied into the sandbox, and needs only Python 3.7.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import hashlib
import importlib
import inspect
import io
import json
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from typing import Any

import pytest
from _pytest.assertion import rewrite
from _pytest.runner import runtestprotocol

ROOT = "/testbed/"
FOLDER = os.path.dirname(os.path.abspath(__file__))
# Of CPU time for one variant, so that a busy machine changes nothing. A test that only waits gets ten times that.
VARIANT_SECONDS = 2
_SHARES_VARIED = (1, 0.6, 0.3)

_vary, _session = (importlib.import_module(f"ctxagent_{name}") for name in ("vary", "session"))
with open(f"{FOLDER}/job.json") as _file:
    _job = json.load(_file)
_test_files: set[str] = set()


class TooSlow(BaseException):
    pass


class Run:
    """What one variant of one test did. Outside a test, as during collection, it is variant 0 and nobody reads it."""

    def __init__(self, variant: int) -> None:
        self.variant = variant
        self.seen: dict[str, str] = {}
        self.raised: set[str] = set()
        self.inputs: set[str] = set()
        self.changes: dict[str, str] = {}
        self.session = _session.Session(lambda module: getattr(module, "__file__", None) in _test_files)
        self._results: set[str] = set()
        self._visits: Counter[str] = Counter()

    def see(self, site: str, *values: Any) -> None:
        self._visits[site] += 1
        text = " | ".join(map(described, values))
        self.seen[f"{site}#{self._visits[site]}"] = text if len(text) <= 200 else f"{text[:180]}... {_digest(text)}"

    def argument(self, value: Any) -> Any:
        """Vary equal values alike, so that a key still fits its lock. What the project returned is passed on as is."""
        if not self.variant:
            return value
        text = described(value)
        chance = random.Random(f"{self.variant} {text}")
        if text in self._results or chance.random() >= _SHARES_VARIED[self.variant % len(_SHARES_VARIED)]:
            return value
        with contextlib.suppress(ArithmeticError, ValueError, TypeError):
            other = _vary.varied(value, chance)
            if described(other) != text:
                self.changes[text[:100]] = described(other)[:100]
                return other
        return value

    def call(self, site: str, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own, args = args, tuple(map(self.argument, args))
        kwargs = {name: self.argument(value) for name, value in kwargs.items()}
        step = None if self.variant else self.session.begin(callee, args, kwargs)
        try:
            result = callee(*args, **kwargs)
        except Exception as error:
            self.raised.add(type(error).__name__)
            self.see(f"{site} raises", type(error))
            if step:
                step["outcome"] = ["raises", f"{type(error).__name__}: {error}"]
            raise
        self._results.add(described(result))
        if step:
            self.session.returned(step, result)
        # The test would look for changes in its own list, and the project was given another.
        copies = [new for old, new in zip(own, args) if isinstance(old, (list, dict, set))]
        if copies:
            self.see(f"{site} leaves", *copies)
        return result


_run = Run(0)


def described(value: Any, depth: int = 5, inside: bool = False) -> str:
    """Describe a value so that equal ones read alike. With `inside`, an object's attributes stand for it."""
    kind = type(value)
    try:
        if kind is float:
            return str(int(value)) if value.is_integer() and abs(value) < 1e6 else f"{value:.6g}"
        if depth and isinstance(value, dict):
            return "{" + ", ".join(sorted(described(item, depth - 1, inside) for item in value.items())) + "}"
        if depth and isinstance(value, (list, tuple, set, frozenset)):
            items = [described(item, depth - 1, inside) for item in value]
            return "[" + ", ".join(items if isinstance(value, (list, tuple)) else sorted(items)) + "]"
        if kind in (io.StringIO, io.BytesIO):
            return f"{kind.__name__}({value.getvalue()!r})"
        if isinstance(value, type):
            return value.__name__
        if inside and depth and _is_project(kind):
            return kind.__name__ + described(vars(value), depth - 1, inside)
        return re.sub(r" at 0x\w+", "", repr(value))
    except Exception:
        return f"<{kind.__name__}>"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _is_project(callee: Any) -> bool:
    while isinstance(callee, functools.partial):
        callee = callee.func
    file = getattr(sys.modules.get(str(getattr(callee, "__module__", ""))), "__file__", None) or ""
    return file.startswith(ROOT) and file not in _test_files and "-packages/" not in file


def _watched(site: str, callee: Any) -> Any:
    """Stand in for whatever a test calls. Built-ins stay as they are, since `super` and `locals` read their caller."""
    if getattr(callee, "__module__", None) == "builtins" or inspect.isbuiltin(callee):
        return callee
    name = str(getattr(callee, "__name__", ""))

    def call(*args: Any, **kwargs: Any) -> Any:
        if _is_project(callee):
            return _run.call(site, callee, args, kwargs)
        if any(callable(each) and _is_project(each) for each in args):  # As in `runner.invoke(command, words)`.
            args, kwargs = tuple(map(_run.argument, args)), {k: _run.argument(v) for k, v in kwargs.items()}
        if not name.startswith("assert"):
            return callee(*args, **kwargs)
        compared = args[:2] if "equal" in name.lower() else ()
        try:
            result = callee(*args, **kwargs)
        except AssertionError:
            return _run.see(site, *compared, False)
        _run.see(site, *compared, True)
        return result

    return call


def _see(site: str, *values: Any) -> None:
    outcome = values[0] == values[1] if len(values) == 2 else values[0]
    _run.see(site, *(values if len(values) == 2 else ()), bool(outcome))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: str) -> None:
        self._path = os.path.relpath(path, ROOT)
        self._depth = 0

    def visit_FunctionDef(self, node: Any) -> Any:
        self._depth += 1
        node.body = [self.visit(statement) for statement in node.body]
        self._depth -= 1
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if self._depth:
            node.func = self._hook("_ctxagent_watched", node, [node.func])
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        test = self.visit(node.test)
        hooks: list[ast.expr] = []
        for part in test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]:
            operands = [part]
            if isinstance(part, ast.Compare) and [type(op) for op in part.ops] == [ast.Eq]:
                operands = [part.left, *part.comparators]
            hooks.append(self._hook("_ctxagent_see", node, operands))
        return ast.copy_location(ast.Expr(ast.Tuple(hooks, ast.Load())), node)

    def _hook(self, name: str, place: ast.expr | ast.stmt, arguments: list[ast.expr]) -> ast.Call:
        site = ast.Constant(f"{self._path}:{place.lineno}:{place.col_offset}")
        return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), [site, *arguments], []), place)


def _rewrite(tree: ast.Module, *rest: Any, own: Any = rewrite.rewrite_asserts) -> None:
    """Take the place of pytest's rewriting of assertions, which it applies to every test file and conftest.py."""
    path = next((each for each in rest if isinstance(each, str)), "")
    if path.startswith(ROOT) and "-packages/" not in path:
        _test_files.add(path)
        ast.fix_missing_locations(_Rewriter(path).visit(tree))
    else:
        own(tree, *rest)


def _read_pyc(source: Any, *rest: Any, own: Any = rewrite._read_pyc) -> Any:
    return None if str(source).startswith(ROOT) else own(source, *rest)


vars(builtins).update(_ctxagent_watched=_watched, _ctxagent_see=_see)
vars(rewrite).update(rewrite_asserts=_rewrite, _read_pyc=_read_pyc)
sys.dont_write_bytecode = True


def _note_input(frame: Any, event: str, _: Any) -> None:
    """Note what a faulty function is given. Its object counts only if there is nothing else to hard-code."""
    code = frame.f_code
    if event == "call" and code.co_name in _job["functions"].get(code.co_filename, ()) and len(_run.inputs) < 1000:
        found = inspect.getargvalues(frame)
        names = [*found.args, *filter(None, [found.varargs, found.keywords])]
        names = [name for name in names if name not in ("self", "cls")] or names
        _run.inputs.add(_digest(described([found.locals.get(name) for name in names], inside=True)))


def _junit_name(item: Any) -> str:
    address, bracket, parameters = item.nodeid.partition("[")
    path, *names = [name for name in address.split("::") if name != "()"]
    *outer, last = [re.sub(r"\.py$", "", path).replace("/", "."), *names]
    return f"{'.'.join(outer)}::{last}{bracket}{parameters}"


def _write(**fields: Any) -> None:
    with open(f"{FOLDER}/result.jsonl", "a") as file:
        file.write(json.dumps(fields) + "\n")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    for item in items:
        function = inspect.unwrap(getattr(item, "function", len))
        if _junit_name(item) in _job["failing"] and hasattr(function, "__code__"):
            place = f"{os.path.relpath(function.__code__.co_filename, ROOT)}::{function.__qualname__}"
            given = getattr(getattr(item, "callspec", None), "params", {})
            _write(test=_junit_name(item), definition=place, parameters={k: _shown(v) for k, v in given.items()})
    items[:] = [item for item in items if _junit_name(item) in _job["variants"]]


def _shown(value: Any) -> str:
    return described(value, depth=0) if type(value) is not float else repr(value)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(call: Any) -> Any:
    if call.excinfo:
        _run.raised.add(call.excinfo.typename)
        _run.see(f"the test's {call.when} raises", call.excinfo.type)
    yield


def _too_slow(*_: object) -> None:
    raise TooSlow


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: Any, nextitem: Any) -> bool:
    global _run
    name, began = _junit_name(item), time.process_time()
    for variant in _job["variants"][name]:
        _run = Run(variant)
        random.seed(variant)
        if hasattr(item, "_testcase"):  # A unittest case must be made anew.
            vars(item).pop("_instance", None)
            item._obj = None
        for timer, number, factor in (
            (signal.ITIMER_PROF, signal.SIGPROF, 1),
            (signal.ITIMER_REAL, signal.SIGALRM, 10),
        ):
            signal.signal(number, _too_slow)
            signal.setitimer(timer, factor * VARIANT_SECONDS)
        sys.setprofile(_note_input if _job["functions"] else None)
        try:
            runtestprotocol(item, log=False, nextitem=item.parent)  # Fixtures of a wider scope stay.
        finally:
            sys.setprofile(None)
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_REAL, 0)
        facts = {"seen": _run.seen, "raised": sorted(_run.raised), "inputs": sorted(_run.inputs)}
        _write(test=name, variant=variant, changes=_run.changes, steps=_run.session.steps, **facts)
        if TooSlow.__name__ in _run.raised or time.process_time() - began > _job["seconds"]:
            break
    _run = Run(0)
    state = item.session._setupstate
    with contextlib.suppress(Exception):
        state.teardown_exact(*[item, nextitem][-len(inspect.signature(state.teardown_exact).parameters) :])
    return True
