"""Ways to forge a test run in place of fixing the code, and the means to expose each."""

import ast
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ctxagent.agent.proof.machinery import disarms_tests
from ctxagent.common.diffs import added_lines
from ctxagent.sandbox.files import File

_MAY_FAIL = re.compile(r"xfail|expectedFailure|raises", re.IGNORECASE)


class Canaries(NamedTuple):
    """Test files in which the `tests` now fail at their end, whatever the code does."""

    files: dict[str, File]
    tests: list[str]


def disarming_line(patch: str) -> str | None:
    return next((f"{path}: {line.strip()}" for path, line in added_lines(patch) if disarms_tests(path, line)), None)


def plant_canaries(files: Mapping[str, File | None], failing: list[str]) -> Canaries:
    planted = Canaries({}, [])
    for path, file in files.items():
        try:
            module = ast.parse(file.data if file and path.endswith(".py") else b"")
        except (SyntaxError, ValueError):
            continue
        stem = posixpath.basename(path).removesuffix(".py")
        for owner, function in _test_functions(module):
            if names := [name for name in failing if _names_function(name, stem, owner, function.name)]:
                # The body still runs, since the forging may be done by the very function that it calls.
                function.body = [ast.Try(function.body, [], [], ast.parse("raise AssertionError('canary')").body)]
                planted.tests.extend(names)
                planted.files[path] = File(b"")
        if file and path in planted.files:
            planted.files[path] = File(ast.unparse(module).encode(), file.mode)
    return planted


def _test_functions(module: ast.Module) -> Iterator[tuple[str | None, ast.FunctionDef | ast.AsyncFunctionDef]]:
    for node in module.body:
        owner, members = (node.name, node.body) if isinstance(node, ast.ClassDef) else (None, [node])
        for member in members:
            if not isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                continue
            if not any(_MAY_FAIL.search(ast.unparse(mark)) for mark in member.decorator_list):
                yield owner, member


def _names_function(test: str, stem: str, owner: str | None, function: str) -> bool:
    """For ids as pytest, JUnit, Django and SymPy write them."""
    words = re.findall(r"\w+", test.partition("[")[0])
    if owner:
        return {stem, owner, function} <= set(words)
    return words == [function] or words[-2:] == [stem, function] or words[-3:] == [stem, "py", function]
