"""A pytest plugin that notes which lines each test runs. It is copied into the sandbox, and needs only Python 3.7."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections import Counter, defaultdict
from types import FrameType
from typing import Any

ROOT = "/testbed/"
RESULT = "/tmp/ctxagent-trace.json"
# Later calls seldom reach new lines, and tracing them all makes a hot function many times slower.
CALLS_TRACED = 100

_tests: dict[str, dict[str, set[int]]] = {}
_lines: dict[str, set[int]] = defaultdict(set)
_calls: Counter[tuple[str, int]] = Counter()
_seconds: dict[str, float] = defaultdict(float)
_doctests: set[str] = set()


def _on_call(frame: FrameType, event: str, argument: object) -> Any:
    code = frame.f_code
    if not code.co_filename.startswith(ROOT):
        return None
    key = code.co_filename, code.co_firstlineno
    _calls[key] += 1
    return _on_line if _calls[key] <= CALLS_TRACED else None


def _on_line(frame: FrameType, event: str, argument: object) -> Any:
    if event == "line":
        _lines[frame.f_code.co_filename].add(frame.f_lineno)
    return _on_line


def pytest_itemcollected(item: Any) -> None:
    if hasattr(item, "dtest"):
        _doctests.add(item.nodeid)


def pytest_runtest_logstart(nodeid: str) -> None:
    _lines.clear()
    _calls.clear()
    if nodeid not in _doctests:
        threading.settrace(_on_call)
        sys.settrace(_on_call)


def pytest_runtest_logreport(report: Any) -> None:
    _seconds[report.nodeid.partition("[")[0]] += report.duration


def pytest_runtest_logfinish(nodeid: str) -> None:
    sys.settrace(None)
    if nodeid not in _doctests:
        files = _tests.setdefault(nodeid.partition("[")[0], {})
        for name, lines in list(_lines.items()):
            files.setdefault(os.path.relpath(name, ROOT), set()).update(lines)


def pytest_sessionfinish() -> None:
    with open(RESULT, "w") as file:
        result = {test: {"seconds": _seconds[test], "lines": lines} for test, lines in _tests.items()}
        json.dump(result, file, default=list)
