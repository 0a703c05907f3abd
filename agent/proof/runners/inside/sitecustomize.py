"""Load the hooks when Python starts, and then the `sitecustomize` that this one hides."""

import os
import sys

if sys.version_info >= (3, 6):  # noqa: UP036
    import importlib.machinery

    __import__("ctxagent_hooks")
    _others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    _hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
    if _hidden and _hidden.loader:
        import importlib.util

        sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
        _hidden.loader.exec_module(sys.modules["sitecustomize"])
