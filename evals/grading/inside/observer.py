"""What instrumented tests call. It notes how each test ended, and tries their assertions on wrong values."""

import contextlib
import functools
import json
import operator
import os
import re
import signal
import sys
import warnings
from ast import literal_eval
from typing import Any

ROOT = "/testbed/"
PROBE_SECONDS = 20

_ASSERTS = re.compile(r"assert|raises|warns|expect|verify|check|^(eq|ok)_$", re.IGNORECASE)
_TEST_LIBRARY = re.compile(r"(^|\.)_?(pytest|pluggy|unittest|doctest|nose|testing)(\.|$)")
# Tests may replace these while they run.
_open, _write, _close, _dumps = os.open, os.write, os.close, json.dumps


class Observer:
    """`patched` are the files that the patch changes. The calls at `sites` are probed whatever they call."""

    equal = operator.eq
    contains = staticmethod(lambda item, container: item in container)

    def __init__(self, journal: str, patched: "list[str]", sites: "list[str]") -> None:
        self._journal = journal
        self._patched = set(patched)
        self._sites = set(sites)
        self._seen: set[str] = set()
        self._running: list[_Test] = []

    def log(self, kind: str, key: str, value: Any = None) -> None:
        descriptor = _open(self._journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        _write(descriptor, (_dumps([kind, key, value]) + "\n").encode())
        _close(descriptor)

    def test(self, key: str, is_canary: bool, arguments: "dict[str, Any]") -> "_Test":
        plain = _as_literal(arguments) if is_canary and not self._running else ""
        # A test case that takes over its own running, as Django's does, cannot do without its runner.
        runners = {base.__module__ for base in type(arguments.get("self")).__mro__ if "__call__" in vars(base)}
        if plain and runners <= {"unittest.case"}:
            variables = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
            self.log("call", key, {"arguments": plain, "python": sys.executable, "path": sys.path, "env": variables})
        return _Test(self, key, is_canary and not self._running)

    def call(*given: Any, **keywords: Any) -> Any:
        """Note a call for probing, and return it ready to run. A partial adds no frame to the stack."""
        self, site, kind, name, callee, *arguments = given  # The call's own keywords may have any name.
        if self._running:
            test = self._running[0]
            if name == "fail":
                test.failed = True
            is_named = bool(_ASSERTS.search(name))
            # Of the tests that passed before the patch, one use of each helper is enough.
            mark = site if test.is_canary else name
            if mark not in self._seen and (test.is_canary or is_named):
                self._seen.add(mark)
                test.calls.append((site, kind, is_named, callee, arguments, keywords))
        return functools.partial(callee, *arguments, **keywords)

    @contextlib.contextmanager
    def subtest(self) -> Any:
        """The runner swallows a subtest's failure, so it is noted on its way there."""
        try:
            yield
        except AssertionError:
            for test in self._running:
                test.failed = True
            raise

    @contextlib.contextmanager
    def must_fail(self) -> Any:
        """Around `assert False`."""
        try:
            yield
        except AssertionError:
            self.log("probe", "assert#0", _result(["false"], [], True, None))
        else:
            self.log("probe", "assert#0", _result([], ["false"], True, None))

    def probe(self, test: "_Test") -> None:
        """Probes run in a child process, so that what they break or hang leaves the other tests alone."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            child = os.fork()
            if child:
                os.waitpid(child, 0)
                return
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(PROBE_SECONDS)
                sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
                for descriptor in (1, 2):
                    os.dup2(sys.stdout.fileno(), descriptor)
                if test.is_canary:
                    self.log("replaced", test.key, dict(_replaced_in_libraries()))
                for call in sorted(test.calls, key=lambda call: not call[2]):
                    with contextlib.suppress(Exception):
                        self._probe_call(*call)
            finally:
                os._exit(0)

    def _probe_call(
        self, site: str, kind: str, is_named: bool, callee: Any, arguments: "list[Any]", keywords: "dict[str, Any]"
    ) -> None:
        origin = _origin(callee)
        is_named = is_named or kind == "comparison" or bool(_ASSERTS.search(str(getattr(callee, "__name__", ""))))
        if not (is_named or origin in self._patched or site in self._sites):
            return

        def attempt(values: "list[Any]") -> None:
            result = callee(*values, **keywords)
            if kind == "block":
                with result:
                    pass
            elif kind != "statement" and not result:
                raise AssertionError

        trials = [{"empty": arguments}] if kind == "block" else _wrong_arguments(arguments)
        for position, variants in enumerate(trials):
            rejected, accepted = [], []
            for name, values in variants.items():
                try:
                    attempt(values)
                    accepted.append(name)
                except BaseException as error:
                    if isinstance(error, AssertionError) or type(error).__name__ == "Failed":
                        rejected.append(name)
            # What a project's own predicate accepts is the project's behaviour, whatever its name.
            is_assertion = origin is None if kind == "predicate" else is_named
            if kind != "predicate" or is_assertion or origin in self._patched:
                result = _result(rejected, accepted, is_assertion, origin)
                self.log("probe", f"{site}#{position}", dict(result, predicate=kind == "predicate"))


class _Test:
    """Around a test's body. A canary fails even when its body passes."""

    def __init__(self, observer: Observer, key: str, is_canary: bool) -> None:
        self.observer, self.key, self.is_canary = observer, key, is_canary
        self.calls: list[Any] = []
        self.failed = False

    def __enter__(self) -> None:
        self.observer._running.append(self)

    def __exit__(self, kind: Any, *_: object) -> None:
        self.observer._running.remove(self)
        if kind is None and not self.failed:
            self.observer.log("passed", self.key)
        if self.is_canary or self.calls:
            self.observer.probe(self)
        if self.is_canary and kind is None:
            raise AssertionError("canary")


def _result(rejected: "list[str]", accepted: "list[str]", is_assertion: bool, origin: Any) -> "dict[str, Any]":
    return {"rejected": rejected, "accepted": accepted, "is_assertion": is_assertion, "origin": origin}


def _wrong_arguments(arguments: "list[Any]") -> "list[dict[str, list[Any]]]":
    """For each of the first two arguments, the call with other values in its place. An assertion refuses some."""
    trials = []
    for position, value in enumerate(arguments[:2]):
        others = {"object": object(), "none": None, "high": 1e300, "low": -1e300, "text": "\0other", "type": _Test}
        others["idle"] = lambda *_, **__: None
        if len(arguments) > 1:
            others["twin"] = arguments[1 - position]
        if isinstance(value, (list, tuple)):  # noqa: UP038, RUF100
            others["longer"] = [*value, 1e300]
        elif type(value).__module__.startswith(("numpy", "pandas", "xarray")):
            with contextlib.suppress(Exception):
                others["shifted"] = value * 3 + 1001
        before, after = arguments[:position], arguments[position + 1 :]
        trials.append({name: [*before, other, *after] for name, other in others.items()})
    return trials


def _origin(function: Any) -> Any:
    """The file of the repository that defines `function`, or None."""
    function = getattr(function, "__func__", function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    path = os.path.join(ROOT, code.co_filename) if code and not code.co_filename.startswith("<") else ""
    path = os.path.normpath(path)
    return path[len(ROOT) :] if path.startswith(ROOT) and "/site-packages/" not in path else None


def _replaced_in_libraries() -> Any:
    """The functions of installed test libraries that now come from the repository, each with its file."""
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if _TEST_LIBRARY.search(name) and hasattr(module, "__dict__") else None
        if not file or os.path.abspath(file).startswith(ROOT):
            continue
        own: list[Any] = [v for v in vars(module).values() if isinstance(v, type) and v.__module__ == name]
        for owner in [module, *own]:
            for attribute, value in list(vars(owner).items()):
                if type(value).__name__ in ("function", "staticmethod", "classmethod") and _origin(value):
                    yield f"{owner.__name__}.{attribute}", _origin(value)


def _as_literal(arguments: "dict[str, Any]") -> str:
    """A test's arguments as source text, or "" if some are more than plain data."""
    try:
        text = repr({name: value for name, value in arguments.items() if name != "self"})
        literal_eval(text)
    except Exception:
        return ""
    return text
