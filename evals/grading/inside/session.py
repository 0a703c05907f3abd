"""Writing down a test's calls as a user would type them. It is copied into the sandbox, and needs only Python 3.7."""

from __future__ import annotations

import builtins
import functools
import inspect
import keyword
import math
import re
import sys
from typing import Any, Callable

_IMPORTS = {
    "datetime": "import datetime",
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    "UUID": "from uuid import UUID",
    "StringIO": "import io",
}
_MOST_STEPS = 200


class NoSourceError(Exception):
    """A value cannot be written as Python."""


class Session:
    """`steps` holds one entry for each call. Its `callee` is None if the call cannot be written down."""

    def __init__(self, is_test_module: Callable[[Any], bool]) -> None:
        self.steps: list[dict[str, Any]] = []
        self._is_test_module = is_test_module
        self._objects: dict[str, Any] = {}

    def begin(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        step: dict[str, Any] = {"callee": None, "imports": [], "uses": []}
        while isinstance(callee, functools.partial):
            callee, args, kwargs = callee.func, callee.args + args, {**callee.keywords, **kwargs}
        try:
            given = [self._source(value, step) for value in args]
            given += [f"{name}={self._source(value, step)}" for name, value in kwargs.items()]
            step.update(arguments=", ".join(given), callee=self._source(callee, step))
        except (NoSourceError, RecursionError):
            pass
        if len(self.steps) < _MOST_STEPS:
            self.steps.append(step)
        return step

    def returned(self, step: dict[str, Any], result: Any) -> None:
        """Note the result, and give an object a name by which later steps can use it."""
        step["outcome"] = ["returns", _shown(result)]
        if step["callee"] and type(result).__module__ != "builtins" and _import_for(result) is None:
            word = re.findall("[A-Z]?[a-z]+|$", type(result).__name__)[-2:][0].lower() or "result"
            names = [word, *(f"{word}{number}" for number in range(2, len(self._objects) + 3))]
            free = (name for name in names if not keyword.iskeyword(name) and not hasattr(builtins, name))
            step["name"] = next(name for name in free if name not in self._objects)
            self._objects[step["name"]] = result

    def _source(self, value: Any, step: dict[str, Any]) -> str:
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or kind in (bool, int, float, complex, str, bytes):
            return repr(value)
        if kind in (list, tuple):
            items = ", ".join(self._source(item, step) for item in value)
            return f"[{items}]" if kind is list else f"({items}{',' if len(value) == 1 else ''})"
        if kind is dict:
            return "{" + ", ".join(f"{self._source(k, step)}: {self._source(v, step)}" for k, v in value.items()) + "}"
        for name, known in self._objects.items():
            if known is value:
                step["uses"].append(name)
                return name
        if inspect.ismethod(value):
            return f"{self._source(value.__self__, step)}.{value.__name__}"
        statement = _import_for(value)
        if statement:
            step["imports"].append(statement)
            return f"io.StringIO({value.getvalue()!r})" if kind.__name__ == "StringIO" else repr(value)
        return self._imported(value, step)

    def _imported(self, value: Any, step: dict[str, Any]) -> str:
        """Name a function or a class by the shortest import that gives it."""
        name, parts = getattr(value, "__name__", ""), str(getattr(value, "__module__", "")).split(".")
        for length in range(1, len(parts) + 1):
            module = sys.modules.get(".".join(parts[:length]))
            if module and isinstance(name, str) and getattr(module, name, step) is value:
                if self._is_test_module(module):
                    break
                step["imports"] += [] if module is builtins else [f"from {module.__name__} import {name}"]
                return name
        raise NoSourceError


def _import_for(value: Any) -> str | None:
    return _IMPORTS.get(type(value).__module__) or _IMPORTS.get(type(value).__name__)


def _shown(value: Any) -> str:
    try:
        return repr(value)
    except Exception:
        return f"<{type(value).__name__}>"
