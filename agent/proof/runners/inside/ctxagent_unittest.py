"""Hooks for unittest and Django that select and order tests, and log each result as it comes."""

import fnmatch
import functools
import os
import re
import sys
import traceback
import unittest
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .ctxagent_log import Log, Selection, from_root, is_claimed, now, stable
else:
    from ctxagent_log import Log, Selection, from_root, is_claimed, now, stable

_FIXTURE = re.compile(r"(?:setUp|tearDown)(?:Class|Module) \((.*)\)")
_loaded_from: "dict[type, set[str]]" = {}
"""The test files in which each class was found, which may only have imported it."""


def install(module: Any) -> None:
    if is_claimed():
        return
    selection = Selection()
    _wrap(module.TextTestRunner, "run", functools.partial(_run, selection))
    _wrap(module.TestLoader, "loadTestsFromName", _load_name)
    if selection.is_narrow:
        _wrap(module.TestLoader, "_match_path", functools.partial(_match_path, selection))
        _wrap(module.TestLoader, "loadTestsFromModule", _load_module)
    if selection.files is not None and _script() == "runtests.py":
        import argparse

        _wrap(argparse.ArgumentParser, "parse_args", functools.partial(_choose_django_apps, selection.files))


def _wrap(owner: Any, name: str, wrapper: Any) -> None:
    """Send a method's calls through `wrapper`, except those that tests make."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return original(*arguments, **keywords) if is_claimed() else wrapper(original, *arguments, **keywords)

    setattr(owner, name, method)


def _script() -> str:
    return os.path.basename(str(getattr(sys, "argv", [""])[0]))


def _open_log() -> Log:
    script, arguments = sys.argv[0], sys.argv[1:]
    if " -m " in script:  # unittest rewrites it so, for its help.
        return Log("unittest", ["-m", "unittest"], arguments)
    if "django.test.runner" not in sys.modules or not (arguments[:1] == ["test"] or _script() == "runtests.py"):
        return Log("unittest", [script], arguments)
    program = ["-m", "django"] if script.endswith("__main__.py") else [script]
    subcommand = ["test"] if arguments[:1] == ["test"] else []
    return Log("django", program + subcommand, arguments[len(subcommand) :])


def _match_path(selection: Selection, original: Any, loader: Any, name: str, path: str, pattern: str) -> bool:
    """Keep discovery from importing other files, unless a wanted file can be reached only through one of them."""
    if not original(loader, name, path, pattern):
        return False
    indirect = (
        file
        for file in selection.files or ()
        if not fnmatch.fnmatch(os.path.basename(file), pattern) and file.endswith((".py", ".txt", ".rst", ".md"))
    )
    return selection.wants_file(from_root(path)) or any(indirect)


def _load_module(original: Any, loader: Any, module: Any, *arguments: Any, **keywords: Any) -> Any:
    suite = original(loader, module, *arguments, **keywords)
    for test in _cases(suite):
        _loaded_from.setdefault(type(test), set()).add(from_root(getattr(module, "__file__", "")))
    return suite


def _load_name(original: Any, loader: Any, name: str, module: Any = None) -> Any:
    """Let the other names run after any error. unittest itself does so only after an ImportError."""
    try:
        suite = original(loader, name, module)
    except Exception:
        suite = vars(unittest.loader)["_make_failed_import_test"](name, loader.suiteClass)[0]
    for test in _cases(suite):
        if type(test).__name__ == "_FailedTest":
            test.full_name = name
    return suite


def _choose_django_apps(files: "set[str]", original: Any, parser: Any, *arguments: Any, **keywords: Any) -> Any:
    """Give Django's own runtests.py the labels of the wanted files. Without any, it sets up 200 apps."""
    options = original(parser, *arguments, **keywords)
    script = vars(sys.modules["__main__"])
    if "SUBDIRS_TO_SKIP" not in script or not hasattr(options, "modules"):
        return options
    folder = from_root(script["RUNTESTS_DIR"]) + "/"
    apps = {file[len(folder) :].partition("/")[0] for file in files if file.startswith(folder)}
    skipped = script["SUBDIRS_TO_SKIP"]
    apps -= set(skipped[""] if isinstance(skipped, dict) else skipped)
    if (options.settings or os.environ.get("DJANGO_SETTINGS_MODULE", "test_sqlite")) == "test_sqlite":
        apps.discard("gis_tests")
    elif "gis_tests" in apps:  # Only the script knows whether this database can run them.
        return options
    labels = [app for app in sorted(apps) if os.path.isfile(os.path.join(script["RUNTESTS_DIR"], app, "__init__.py"))]
    if options.modules:
        labels = [label for label in options.modules if "/" in label or label.partition(".")[0] in apps]
    if not labels:
        _open_log().end(0, complete=True)
        sys.exit(0)
    options.modules = labels
    return options


def _members(suite: Any) -> "list[Any] | None":
    members = getattr(suite, "subsuites", getattr(suite, "_tests", None))
    return members if isinstance(members, list) and isinstance(suite, unittest.BaseTestSuite) else None


def _cases(suite: Any) -> "list[Any]":
    members = _members(suite)
    return [suite] if members is None else [test for member in members if member for test in _cases(member)]


def _module_file(name: str) -> str:
    """Find the file or package that a dotted name leads into, without importing it."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        for folder in sys.path:
            path = os.path.join(folder, *parts[:length])
            if os.path.isfile(path + ".py"):
                return from_root(path + ".py")
            if os.path.isdir(path):
                return from_root(path if length == len(parts) else os.path.join(path, parts[length] + ".py"))
    return from_root(os.path.join(*parts) + ".py")


def _identify(test: Any) -> "tuple[str, str]":
    """Give a test's dotted name and its file."""
    name, module = test.id() if hasattr(test, "id") else str(test), type(test).__module__
    if module == "unittest.loader":  # It stands for a module that failed to load, or that skipped itself.
        name = getattr(test, "full_name", test._testMethodName)
        return name, _module_file(name)
    path = test._dt_test.filename if hasattr(test, "_dt_test") else getattr(sys.modules.get(module), "__file__", None)
    file = from_root(path) if path else ""
    if name.startswith("__main__."):
        name = os.path.splitext(os.path.basename(file))[0] + name[len("__main__") :]
    return stable(name), file


def _arrange(suite: Any, selection: Selection, names: "dict[int, tuple[str, str]]") -> "tuple[bool, int] | None":
    """Drop the unwanted tests and sort the others, in place. Returns the suite's sort key, or None if it is empty."""
    members = _members(suite)
    if members is not None:
        keys = [(_arrange(member, selection, names), index) for index, member in enumerate(members) if member]
        kept = sorted((key, index) for key, index in keys if key)
        members[:] = [members[index] for _, index in kept]
        return kept[0][0] if kept else None
    test, file = names[id(suite)]
    if type(suite).__module__ == "unittest.loader":
        is_wanted = selection.wants_file(file) or any(path.startswith(file + "/") for path in selection.files or ())
    else:
        is_wanted = any(selection.wants(test, path) for path in (file, *_loaded_from.get(type(suite), ())))
    # Django's TransactionTestCase empties the database, so it has to stay behind the tests that roll back.
    bases = {base.__name__ for base in type(suite).__mro__ if base.__module__ == "django.test.testcases"}
    return ("TransactionTestCase" in bases and "TestCase" not in bases, selection.rank(file)) if is_wanted else None


def _run(selection: Selection, original: Any, runner: Any, suite: Any) -> Any:
    log = _open_log()
    names = {id(test): _identify(test) for test in _cases(suite)}
    if selection.is_narrow or selection.ranks:
        _arrange(suite, selection, names)
    tests = [test for test in _cases(suite) if type(test).__name__ != "_FailedTest"]
    log.write("collected", count=len({names[id(test)] for test in tests}))
    is_empty = not _cases(suite)
    runner.failfast = False
    if hasattr(suite, "subsuites"):  # Django's parallel suite. Its workers log, since it hears of them late.
        suite.failfast = False
        suite.runner_class = functools.partial(_worker_runner, suite.runner_class, log)
    else:
        make_result, planned = runner._makeResult, list(map(_identify, tests))
        runner._makeResult = lambda: _Observer(make_result(), planned, log, is_remote=False).result
    if is_empty and selection.is_narrow:
        result = unittest.TestResult()
        result.testsRun = 1  # Else Python 3.12 exits with 5, for "no tests".
    else:
        result = original(runner, suite)
    log.end(int(not result.wasSuccessful()), complete=not result.shouldStop)
    return result


def _worker_runner(runner_class: Any, log: Log, **keywords: Any) -> Any:
    runner = runner_class(**keywords)
    run, result_class = runner.run, runner.resultclass

    def run_observed(suite: Any) -> Any:
        planned = list(map(_identify, _cases(suite)))
        observer = _Observer(result_class(), planned, log, is_remote=True)
        runner.resultclass = lambda: observer.result
        run(suite)
        observer.detach()  # The result may be pickled.
        return observer.result

    runner.run = run_observed
    return runner


class _Observer:
    """Listens to one result object. Its class stays as it is, since projects bring and test their own."""

    _EVENTS = ("startTest", "stopTest", "addError", "addFailure", "addSubTest", "addSkip")
    _EXPECTATIONS = ("addExpectedFailure", "addUnexpectedSuccess")

    def __init__(self, result: Any, planned: "list[tuple[str, str]]", log: Log, *, is_remote: bool) -> None:
        self.result = result
        self._planned = planned
        self._log = log
        self._is_remote = is_remote
        self._test: Any = None
        self._name = ("", "")
        self._status, self._message, self._began = "passed", "", 0.0
        for event in self._EVENTS + self._EXPECTATIONS:
            setattr(result, event, functools.partial(self._hear, event, getattr(result, event)))

    def detach(self) -> None:
        for event in self._EVENTS + self._EXPECTATIONS:
            delattr(self.result, event)

    def _hear(self, event: str, original: Any, test: Any, *details: Any, **keywords: Any) -> Any:
        details += tuple(keywords.values())
        error = details[-1] if details and isinstance(details[-1], tuple) else None
        text = _describe(error) if error else ""
        if event == "startTest":
            self._start(test)
        elif event == "stopTest":
            self._stop(test)
        elif event in ("addSkip", "addExpectedFailure"):
            self._note(test, "skipped", "")
        elif event == "addUnexpectedSuccess":
            self._note(test, "failed", "The test was expected to fail, and passed.")
        elif error:
            self._note(test, "failed", text)
        if self._is_remote and error:
            # Django gives up the whole run if it cannot pickle a failure, as it cannot without tblib.
            portable = (AssertionError, AssertionError(text), None)
            send = type(self.result).addFailure if event == "addSubTest" else getattr(type(self.result), event)
            return send(self.result, test, portable)
        return original(test, *details)

    def _start(self, test: Any) -> None:
        self._test, self._name = test, _identify(test)
        self._status, self._message, self._began = "passed", "", now()
        if type(test).__name__ != "_FailedTest":
            self._log.write("started", id=self._name[0])

    def _stop(self, test: Any) -> None:
        if test is not self._test:
            return
        self._test = None
        name, file = self._name
        if type(test).__name__ == "_FailedTest" and not isinstance(test._exception, AttributeError):
            self._log.write("unloadable", file=file, message="\n".join(str(test._exception).splitlines()[-12:]))
        else:
            self._log.result(name, file or None, self._status, self._message, now() - self._began)

    def _note(self, test: Any, status: str, message: str) -> None:
        if test is self._test:
            if self._status != "failed":
                self._status, self._message = status, message
        elif not hasattr(test, "test_case"):  # That would be a skipped subtest, which skips no test.
            name, file = _identify(test)
            fixture = _FIXTURE.fullmatch(name)
            owner = fixture.group(1).replace("__main__", os.path.splitext(_script())[0]) + "." if fixture else None
            covered = [entry for entry in self._planned if owner and entry[0].startswith(owner)]
            for each, its_file in covered or [(name, file)]:
                self._log.result(each, its_file or None, status, message)


def _describe(error: Any) -> str:
    frames = [frame for frame in traceback.extract_tb(error[2]) if "/unittest/" not in frame.filename]
    return "".join(traceback.format_list(frames[-2:]) + traceback.format_exception_only(error[0], error[1]))
