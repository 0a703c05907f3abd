"""A pytest plugin that selects and orders tests, and logs each result as it comes."""

import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .ctxagent_log import OWNER, Log, Selection, from_root, is_claimed, stable
else:
    from ctxagent_log import OWNER, Log, Selection, from_root, is_claimed, stable

NO_TESTS_COLLECTED = 5


def install(config_module: Any) -> None:
    """Add the plugins to the outermost session alone. PYTEST_PLUGINS would also reach sessions that tests start."""
    get_config = config_module.get_config

    def get_config_with_plugins(*arguments: Any, **keywords: Any) -> Any:
        config = get_config(*arguments, **keywords)
        is_worker = os.environ.get(OWNER) == "xdist" and "PYTEST_XDIST_WORKER" in os.environ and not Log.is_open
        if is_worker or not is_claimed():
            is_old = "collection_path" not in sys.modules["_pytest.hookspec"].pytest_ignore_collect.__code__.co_varnames
            config.pluginmanager.register((_OldSelector if is_old else _NewSelector)(config), "ctxagent-selector")
            if is_worker:
                os.environ[OWNER] = "pytest"
            else:
                given = arguments[0] if arguments and isinstance(arguments[0], list) else sys.argv[1:]
                config.pluginmanager.register(_Reporter(config, list(map(str, given))), "ctxagent-reporter")
        return config

    config_module.get_config = get_config_with_plugins


def _hook(**options: bool) -> Any:
    """Stand in for `pytest.hookimpl`, which cannot be imported yet."""

    def mark(function: Any) -> Any:
        function.pytest_impl = options
        return function

    return mark


def _identify(config: Any, node_id: str, path: object = None) -> "tuple[str, str]":
    """Give a node's id and file, both from /testbed, whichever root folder pytest chose."""
    file, separator, names = node_id.partition("::")
    file = from_root(path or os.path.join(str(getattr(config, "rootpath", None) or config.rootdir), file))
    return stable(file + separator + names.replace("::()::", "::")), file


def _identify_item(item: Any) -> "tuple[str, str]":
    is_outside_root = item.nodeid.startswith("::")
    return _identify(
        item.config, item.nodeid, (getattr(item, "path", None) or item.fspath) if is_outside_root else None
    )


class _Selector:
    def __init__(self, config: Any) -> None:
        self._selection = Selection()
        files = self._selection.files or ()
        self._folders = {file[:end] for file in files for end, letter in enumerate(file) if letter == "/"}

    @_hook(tryfirst=True)  # type: ignore[untyped-decorator]
    def pytest_configure(self, config: Any) -> None:
        settings = {"maxfail": 0, "continue_on_collection_errors": True}
        vars(config.option).update(settings, stepwise=False, stepwise_skip=False, lf=False)
        if self._selection.is_narrow:
            config.known_args_namespace.cov_fail_under = config.option.cov_fail_under = 0

    @_hook(tryfirst=True)  # type: ignore[untyped-decorator]
    def pytest_collection_finish(self, session: Any) -> None:
        """Narrow and order the tests only now, after the project's own hooks have had their say."""
        named = [(item, *_identify_item(item)) for item in session.items]
        named.sort(key=lambda entry: self._selection.rank(entry[2]))
        session.items[:] = [item for item, test, file in named if self._selection.wants(test, file)]

    def _ignores(self, path: object) -> "bool | None":
        file = from_root(path)
        if self._selection.files is None or not file or file in self._folders or file in self._selection.files:
            return None
        return None if file.endswith("__init__.py") else True


class _NewSelector(_Selector):
    @_hook(tryfirst=True)  # type: ignore[untyped-decorator]
    def pytest_ignore_collect(self, collection_path: object) -> "bool | None":
        return self._ignores(collection_path)


class _OldSelector(_Selector):
    @_hook(tryfirst=True)  # type: ignore[untyped-decorator]
    def pytest_ignore_collect(self, path: object) -> "bool | None":
        return self._ignores(path)


class _Reporter:
    def __init__(self, config: Any, arguments: "list[str]") -> None:
        self._config = config
        self._log = Log("pytest", ["-m", "pytest"], arguments)
        self._session: Any = None
        self._names: dict[str, tuple[str, str]] = {}
        self._waiting: set[str] | None = None
        self._reports: dict[str, list[Any]] = {}

    @_hook(optionalhook=True)  # type: ignore[untyped-decorator]
    def pytest_xdist_setupnodes(self) -> None:
        os.environ[OWNER] = "xdist"

    @_hook(optionalhook=True)  # type: ignore[untyped-decorator]
    def pytest_xdist_node_collection_finished(self, ids: "list[str]") -> None:
        self._plan(ids)

    def pytest_sessionstart(self, session: Any) -> None:
        self._session = session

    @_hook(trylast=True)  # type: ignore[untyped-decorator]
    def pytest_collection_finish(self, session: Any) -> None:
        self._names = {item.nodeid: _identify_item(item) for item in session.items}
        self._plan(list(self._names))

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            file = self._name(report.nodeid)[1]
            place = os.path.dirname(file) if os.path.basename(file) == "__init__.py" else file
            self._log.write("unloadable", file=place, message="\n".join(str(report.longrepr).splitlines()[-20:]))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._log.write("started", id=self._name(nodeid)[0])

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._reports.setdefault(report.nodeid, []).append(report)
        if report.when in ("setup", "call"):  # After them comes the teardown, or xdist's word that the worker died.
            return
        reports = self._reports.pop(report.nodeid)
        failures = [each for each in reports if each.failed]
        own = [each for each in reports if not hasattr(each, "context")]  # A skipped subtest skips no test.
        is_skipped = any(each.skipped or hasattr(each, "wasxfail") for each in own)
        status = "failed" if failures else "skipped" if is_skipped else "passed"
        seconds = sum(getattr(each, "duration", 0) for each in own)
        self._log.result(*self._name(report.nodeid), status, _message(failures[0]) if failures else "", seconds)
        if self._waiting:
            self._waiting.discard(report.nodeid)

    def pytest_unconfigure(self) -> None:
        code = int(getattr(self._session, "exitstatus", 0))
        if code == NO_TESTS_COLLECTED and Selection().is_narrow:
            code = self._session.exitstatus = 0
        self._log.end(code, complete=not self._waiting and code in (0, 1, NO_TESTS_COLLECTED))

    def _plan(self, node_ids: "list[str]") -> None:
        if self._waiting is None:
            self._waiting = set(node_ids)
            self._log.write("collected", count=len(self._waiting))

    def _name(self, node_id: str) -> "tuple[str, str]":
        return self._names.get(node_id) or _identify(self._config, node_id)


def _message(report: Any) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is None:
        return "\n".join(str(report.longrepr).splitlines()[-20:])
    name = "AssertionError: " if crash.message.startswith("assert ") else ""
    return f"{from_root(crash.path)}:{crash.lineno}\n{name}{crash.message}"
