"""The functions of a Python file, with their exact places. Nothing here runs the file."""

import ast
import codecs
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ctxagent.sandbox.files import Change

Definition = ast.FunctionDef | ast.AsyncFunctionDef
Placed = ast.expr | ast.stmt | ast.keyword


def parse(data: bytes) -> ast.Module | None:
    """Parse a file. None if it is not Python in UTF-8 that this interpreter can read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(data.decode("utf-8-sig"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


@dataclass(frozen=True)
class Module:
    path: str
    data: bytes

    @cached_property
    def lines(self) -> list[bytes]:
        return self.data.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)

    @cached_property
    def line_starts(self) -> list[int]:
        first = len(codecs.BOM_UTF8) if self.data.startswith(codecs.BOM_UTF8) else 0
        return list(itertools.accumulate(map(len, self.lines), initial=first))

    def start(self, node: Placed) -> int:
        return self.line_starts[node.lineno - 1] + node.col_offset

    def end(self, node: Placed) -> int:
        return self.line_starts[last_line(node) - 1] + (node.end_col_offset or 0)

    def text(self, node: Placed) -> str:
        return self.data[self.start(node) : self.end(node)].decode()

    def functions(self) -> list["Function"]:
        """Top-level functions and methods. A nested function is part of the one around it."""
        tree = parse(self.data)
        return [Function(self, name, node) for name, node in _definitions(tree, "")] if tree else []

    def without(self, name: str) -> bytes:
        """Remove a function with the blank lines above it. A class that held nothing else is left with `pass`."""
        function = next((function for function in self.functions() if function.name == name), None)
        if function is None:
            return self.data
        start, end = function.span
        rest = self.data[: start - len(gap(self.data[:start].splitlines(keepends=True)[::-1]))] + self.data[end:]
        stand_in = self.data[self.line_starts[function.node.lineno - 1] : self.start(function.node)] + b"pass\n"
        return rest if parse(rest) else self.data[:start] + stand_in + self.data[end:]


@dataclass(frozen=True)
class Function:
    module: Module
    name: str
    node: Definition

    @property
    def address(self) -> str:
        return f"{self.module.path}::{self.name}"

    @property
    def body_lines(self) -> range:
        return range(self.node.body[0].lineno, last_line(self.node) + 1)

    @property
    def has_docstring(self) -> bool:
        return ast.get_docstring(self.node) is not None

    @property
    def first_line(self) -> int:
        return min(node.lineno for node in (self.node, *self.node.decorator_list))

    @property
    def span(self) -> tuple[int, int]:
        """Whole lines, with the decorators."""
        return self.module.line_starts[self.first_line - 1], self.module.line_starts[last_line(self.node)]

    @property
    def text(self) -> str:
        return self.module.data[slice(*self.span)].decode()


def functions_changed(change: Change) -> Iterator[str]:
    """Yield the functions that a change touches. Outside Python's functions, the file stands for one."""
    before, after = (
        {(function.address, function.text) for function in Module(change.path, file.data).functions()}
        if file and change.path.endswith(".py")
        else set()
        for file in (change.before, change.after)
    )
    yield from sorted({address for address, _ in before ^ after}) or [f"{change.path}::"]


def gap(lines: list[bytes]) -> bytes:
    """Join the blank lines with which `lines` begin."""
    return b"".join(lines[: next((n for n, line in enumerate(lines) if line.strip()), len(lines))])


def last_line(node: Placed) -> int:
    return node.end_lineno or node.lineno


def _definitions(parent: ast.AST, prefix: str) -> Iterator[tuple[str, Definition]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, Definition):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _definitions(node, f"{prefix}{node.name}.")
        elif not isinstance(node, ast.expr):
            yield from _definitions(node, prefix)
