"""Calls test functions from a plain program, with no test runner in the process. Reads its job from standard input."""

import builtins
import contextlib
import importlib
import json
import os
import re
import sys
import types
from ast import literal_eval
from typing import Any

_RUNNER = re.compile(r"(_?pytest|pluggy|unittest)(\.|$)")


def main() -> None:
    job = json.load(sys.stdin)
    sys.path[:] = job["path"]
    libraries = _set_aside([name for name in ("pytest", "unittest") if name in job["source"]])
    namespace = _load(job["source"], job["package"], libraries)
    for call in job["calls"]:
        owner = namespace[call["owner"]] if call["owner"] else None
        if owner is None:
            namespace[call["function"]](**literal_eval(call["arguments"]))
            continue
        case = owner(call["function"]) if hasattr(owner, "setUp") else owner()
        for step in ("setUpClass", "setUp"):
            getattr(case, step, lambda: None)()
        getattr(case, call["function"])(**literal_eval(call["arguments"]))
        for step in ("tearDown", "doCleanups", "tearDownClass"):
            getattr(case, step, lambda: None)()
    os.write(1, job["token"].encode())
    os._exit(0)


def _set_aside(names: "list[str]") -> "dict[str, Any]":
    """Import the libraries that the tests need, and take them out of `sys.modules`."""
    for name in names:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _RUNNER.match(name)}


def _load(source: str, package: str, libraries: "dict[str, Any]") -> "dict[str, Any]":
    def import_(name: str, scope: Any = None, local: Any = None, members: Any = (), level: int = 0) -> Any:
        if not level and name in libraries and all(hasattr(libraries[name], member) for member in members or ()):
            return libraries[name if members else name.partition(".")[0]]
        return __import__(name, scope, local, members, level)

    module = sys.modules["app"] = types.ModuleType("app")
    vars(module).update(__builtins__=dict(vars(builtins), __import__=import_), __package__=package, __file__="app.py")
    exec(compile(source, "app.py", "exec"), vars(module))
    return vars(module)


if __name__ == "__main__":
    main()
