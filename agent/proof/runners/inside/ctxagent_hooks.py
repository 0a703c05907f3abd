"""Wait for a test runner to be imported, and then hook into it. Every Python process loads this, so it is small."""

import os
import sys

_HOOKS = {"_pytest.config": "ctxagent_pytest", "unittest": "ctxagent_unittest"}
_FOLDER = os.path.dirname(__file__)


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        hook = _HOOKS.pop(name, None)
        if hook is None:
            return None
        import importlib.util

        spec = importlib.util.find_spec(name)
        _HOOKS[name] = hook  # It was out of the way only for that search. `python -m` searches twice.
        if spec is None or spec.loader is None or isinstance(spec.loader, type):
            return None
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_hook(module: object) -> None:
            del vars(loader)["exec_module"], _HOOKS[name]
            execute(sys.modules[name])
            if _FOLDER not in sys.path:
                sys.path.append(_FOLDER)
            __import__(hook).install(module)

        vars(loader)["exec_module"] = execute_and_hook
        return spec


if os.environ.get("CTXAGENT_TESTS") and os.environ.get("CTXAGENT_TESTS_OWNER", "xdist") == "xdist":
    sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
