"""What only an extra installs, and the command that adds it to this very installation."""

import gc
import importlib
import importlib.metadata
import importlib.util
import json
import os
import shlex
import sys
import tomllib
from functools import cache
from pathlib import Path
from types import ModuleType

from ctxagent.common.errors import InputError


@cache
def optional(module: str, extra: str) -> ModuleType:
    before, was_collecting = set(os.environ), gc.isenabled()
    gc.disable()  # Looking for garbage among the objects of torch and transformers would take over a second.
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _missing(error.name or module, extra) from None
    finally:
        if was_collecting:
            gc.enable()
        # swebench, litellm and mini-swe-agent load a .env file into the environment as they are imported.
        for name in set(os.environ) - before if extra != "ray" else ():
            del os.environ[name]


def require(module: str, extra: str) -> None:
    """Raise if a module of an extra is missing, without the time that importing it takes."""
    if not importlib.util.find_spec(module):
        raise _missing(module, extra)


def install_command(extra: str) -> str:
    """The command that adds an extra. It names the source, since a bare `pip` would look for ctxagent on an index."""
    receipt = Path(sys.prefix, "uv-receipt.toml")
    if receipt.is_file():  # `uv tool` removes whatever the new command does not ask for.
        own, *others = tomllib.loads(receipt.read_text())["tool"]["requirements"]
        wanted = _with_source(",".join(dict.fromkeys([*own.get("extras", []), extra])))
        added = [word for other in others for word in ("--with", other["name"])]
        return shlex.join(["uv", "tool", "install", wanted, *added])
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", f"ctxagent[{extra}]"])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, _with_source(extra)])


def _with_source(extras: str) -> str:
    origin = json.loads(importlib.metadata.distribution("ctxagent").read_text("direct_url.json") or "{}")
    if control := origin.get("vcs_info"):
        return f"ctxagent[{extras}] @ {control['vcs']}+{origin['url']}@{control['commit_id']}"
    return f"ctxagent[{extras}] @ {origin['url']}" if origin else f"ctxagent[{extras}]"


def _missing(module: str, extra: str) -> InputError:
    return InputError(f"This needs {module}, of the `{extra}` extra. Install it: {install_command(extra)}")
