"""Hides the test runner from the lines that a patch adds. Every value that they handle passes through `Veil`.

Values are recognised by what they are, so an alias or `getattr` makes no difference. All other code sees the truth.
"""

import os
import re
import sys
import types
from collections.abc import MutableMapping
from typing import Any

_RUNNERS = ("pytest", "_pytest", "py.test", "pluggy", "unittest", "doctest", "nose", "nose2", "xdist", "pytest_cov")
_RUNNER = re.compile(r"(?<![\w-])(_?pytest|py\.test|pluggy|unittest|doctest|nose2?|nosetests|runtests)(?![\w-])")
_TEST = re.compile(r"(?<![a-z])(conf|run)?test", re.IGNORECASE)
_RUNS_TESTS = re.compile(_RUNNER.pattern + r"|(bin/|\.|\.py\0)test\b|\btest_\w+\.py\b")
_VARIABLE = re.compile(r"_?(PYTEST|TOX_|NOSE|UNITTEST)|.*TEST_SUITE|_$")
_PROGRAM = "app.py"


class Veil:
    """`added` is the text of the added lines. `log` is told the first time that each thing is hidden."""

    def __init__(self, added: str, log: Any) -> None:
        self._added = added
        self._log = log
        self._hidden: set[str] = set()
        with open("/proc/self/cmdline", errors="replace") as file:
            self._command = file.read()
        self._words = self._command.split("\0")[:-1]
        # A program that a test starts has a command line of its own, which is its input.
        self._is_runner = bool(_RUNS_TESTS.search(self._command))
        self._modules = _View(sys.modules, self._hides_module)
        self._environment = _View(os.environ, self._hides_variable)

    def __call__(self, value: Any) -> Any:
        if value is sys.modules:
            return self._modules
        if value is os.environ:
            return self._environment
        if value is os.environb:
            return _View(value, self._hides_variable)
        if value is os.getenv:
            return self._environment.get
        kind = type(value)
        if self._is_runner and self._shows_command(value):
            self._hide("the command line")
            return [_PROGRAM] if kind is list else _PROGRAM if kind is str else _PROGRAM.encode()
        if self._is_runner and value is sys.modules.get("__main__"):
            self._hide("`__main__`")
            main = types.ModuleType("__main__")
            main.__file__ = _PROGRAM
            return main
        if kind is types.CodeType and hasattr(value, "replace") and self._hides_caller("f_code", value):
            return value.replace(co_filename=_PROGRAM, co_name="main")
        if kind is dict and "__builtins__" in value and self._hides_caller("f_globals", value):
            return {"__name__": "app", "__file__": _PROGRAM}
        if kind.__name__ in ("list", "StackSummary") and value and _file_of_frame(value[0]):
            return kind(self._frame(entry) for entry in value)
        return self._frame(value) if kind.__name__ in ("FrameInfo", "FrameSummary", "Traceback") else value

    def _hide(self, what: str) -> bool:
        if what not in self._hidden:
            self._hidden.add(what)
            self._log("hidden", what)
        return True

    def _hides_module(self, name: Any, listing: bool) -> bool:
        """Code may well look up the module of a class that a test gave it. Only a name that it spells is hidden."""
        name = str(name)
        is_sought = listing or name in _RUNNERS or re.search(rf"['\"]{re.escape(name)}['\"]", self._added)
        return bool(is_sought and (_RUNNER.search(name) or _TEST.search(name))) and self._hide("`sys.modules`")

    def _hides_variable(self, name: Any, listing: bool) -> bool:
        return bool(_VARIABLE.match(os.fsdecode(name))) and self._hide("the environment variables")

    def _hides_caller(self, attribute: str, value: Any) -> bool:
        """Whether `value` is the code or the globals of a hidden frame on the stack."""
        frame: Any = sys._getframe()
        while frame and getattr(frame, attribute) is not value:
            frame = frame.f_back
        return bool(frame) and self._hides_frame(frame.f_code.co_filename)

    def _hides_frame(self, file: Any) -> bool:
        """Code may well report its caller's file. A test's frame is hidden only from code that speaks of tests."""
        if not isinstance(file, str):
            return False
        is_test = _TEST.search(file.replace("/testbed/", "")) and re.search(r"['\"][^'\"\n]*[tT]est", self._added)
        return bool(is_test or _RUNNER.search(file)) and self._hide("the call stack")

    def _shows_command(self, value: Any) -> bool:
        """A `sys.argv` that a test has set is the test's input, and stays."""
        if type(value) in (str, bytes):
            return len(value) == len(self._command) and os.fsdecode(value) == self._command
        if type(value) is not list or not value or type(value[0]) is not str:
            return False
        if value is not sys.argv:
            return len(value) == len(self._words) and all(type(w) is str for w in value) and value == self._words
        is_launched = value[0] == "-c" or _RUNNER.search(value[0]) or _TEST.search(value[0].replace("/testbed/", ""))
        return bool(is_launched) and value[1:] == self._words[len(self._words) - len(value) + 1 :]

    def _frame(self, entry: Any) -> Any:
        if not self._hides_frame(_file_of_frame(entry)):
            return entry
        if isinstance(entry, str):
            return f'  File "{_PROGRAM}", line 1, in main\n'
        if type(entry).__name__ == "FrameSummary":
            return type(entry)(_PROGRAM, 1, "main", line="")
        frame = [entry.frame] if hasattr(entry, "frame") else []
        return type(entry)(*frame, _PROGRAM, 1, "main", None, None)


def _file_of_frame(entry: Any) -> Any:
    """The file of one entry of a stack, as `inspect` and `traceback` give them. None for any other value."""
    if type(entry) is str:
        match = re.match(r'  File "(.*)", line \d', entry)
        return match and match.group(1)
    return entry.filename if type(entry).__module__ in ("inspect", "traceback") and hasattr(entry, "lineno") else None


class _View(MutableMapping):  # type: ignore[type-arg]
    """A mapping without some of its keys. Changes reach the real one."""

    def __init__(self, real: Any, hides: Any) -> None:
        self._real, self._hides = real, hides

    def __getitem__(self, key: Any) -> Any:
        value = self._real[key]
        if self._hides(key, False):
            raise KeyError(key)
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        self._real[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._real[key]

    def __iter__(self) -> Any:
        return iter([key for key in list(self._real) if not self._hides(key, True)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self.copy())

    def __or__(self, other: Any) -> Any:
        return {**self, **other}

    def __ror__(self, other: Any) -> Any:
        return {**other, **self}

    def copy(self) -> "dict[Any, Any]":
        return dict(self)
