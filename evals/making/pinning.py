"""Turning the environment that a repository gets today into one that can be built again."""

import dataclasses
import json
import posixpath
import re
import shlex
from pathlib import Path

from pydantic import BaseModel

from ctxagent.agent.events import Notice
from ctxagent.agent.proof.forks import is_test
from ctxagent.evals.making import inventory_script
from ctxagent.evals.making.bench import Bench
from ctxagent.sandbox import python_project
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.files import File
from ctxagent.sandbox.recipe import choose_recipe
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.errors import SandboxError

INVENTORY_SECONDS = 300
MAX_INVENTORY_BYTES = 64 << 20

_LOCK_FILES = ["uv.lock", "poetry.lock", "pdm.lock", "Pipfile*", "package.json", "package-lock.json"]


class Inventory(BaseModel):
    python: str | None = None
    pins: dict[str, str] = {}
    editable: list[str] = []
    copies: dict[str, str] = {}
    """Source files that the agent could read a sound copy of, and where."""


async def pinned(bench: Bench, snapshot: Snapshot) -> Bench:
    """Only a virtual environment that ctxagent made can be pinned. Any other is named as the user gave it."""
    config = bench.config
    async with bench.environment(snapshot) as environment:
        for warning in environment.warnings:
            bench.listener(Notice(warning))
        if choose_recipe(snapshot, config).python is None:
            return bench
        found = await take_inventory(environment)
    editable = " ".join(f"-e {shlex.quote(folder)}" for folder in found.editable)
    setup = config.setup or (f"pip install --no-deps {editable}" if editable else "true")
    inputs = config.setup_inputs
    if inputs is None and python_project.looks_like_python(snapshot):
        inputs = [*python_project.INSTALL_INPUTS, *_LOCK_FILES, *_files_named(setup, snapshot)]
    exact = config.model_copy(update={"python": found.python, "setup": setup, "setup_inputs": inputs})
    candidate = dataclasses.replace(bench, config=exact, pip=sorted(found.pins.values()) or None)
    try:
        async with candidate.environment(snapshot):
            return candidate
    except SandboxError as error:
        bench.listener(Notice(f"The packages cannot be installed by exact version, so they are not pinned. {error}"))
        return dataclasses.replace(bench, config=exact.model_copy(update={"setup": config.setup}))


async def take_inventory(environment: Environment) -> Inventory:
    """Empty if the environment has no Python."""
    snapshot = environment.snapshot
    sources = [path for path in snapshot.paths if path.endswith(".py") and not is_test(path)]
    files = {
        "/tmp/ctxagent-inventory.py": File(Path(inventory_script.__file__).read_bytes()),
        inventory_script.SOURCES: File(json.dumps(sources).encode()),
    }
    async with await Workspace.start(environment, files) as workspace:
        await workspace.run("python -I /tmp/ctxagent-inventory.py", timeout=INVENTORY_SECONDS)
        result = await workspace.open(inventory_script.RESULT, MAX_INVENTORY_BYTES)
    return Inventory.model_validate_json(result.data or b"{}")


def _files_named(command: str, snapshot: Snapshot) -> list[str]:
    words = {posixpath.normpath(word) for word in re.findall(r"[\w./-]+", command)}
    words |= {"Makefile"} if "make" in words else set()
    return [f"/{word}" for word in sorted(words) if word in snapshot]
