"""Importing what only an extra installs."""

import importlib
import os
from functools import cache
from types import ModuleType

from ctxagent.store.errors import InputError


@cache
def optional(module: str, extra: str) -> ModuleType:
    before = set(os.environ)
    try:
        return importlib.import_module(module)
    except ImportError as error:
        cure = f'In your clone of ctxagent run `pip install ".[{extra}]"`.'
        raise InputError(f"This needs {error.name or module}, which is not installed. {cure}") from None
    finally:
        # swebench, litellm and mini-swe-agent load a .env file into the environment as they are imported.
        for name in set(os.environ) - before if extra != "ray" else ():
            del os.environ[name]
