"""The environment in which candidate tasks are tried out, and pinning it so that the tasks can build it again."""

import asyncio
import contextlib
import dataclasses
import json
import posixpath
import re
import shlex
import tomllib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from ctxagent.agent.events import Listener
from ctxagent.agent.proof.paths import is_test
from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import SandboxError
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.evals.tasks.making.inside import inventory_script
from ctxagent.evals.tasks.making.repository import SourceRepo
from ctxagent.evals.tasks.trees import export_commit
from ctxagent.sandbox.contract import Backend, Environment
from ctxagent.sandbox.environments.python import INSTALL_INPUTS, looks_like_python
from ctxagent.sandbox.environments.recipe import choose_recipe
from ctxagent.sandbox.environments.tree import table
from ctxagent.sandbox.files import ROOT, Change, File
from ctxagent.sandbox.patch import make_patch
from ctxagent.sandbox.snapshot import Snapshot, built_snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.config import EnvironmentConfig
from ctxagent.store.task import JUNIT, Task


@dataclass(frozen=True)
class Rejection:
    """Why a bug or a commit gave no task. `reason` is counted in the summary."""

    instance_id: str
    reason: str


@dataclass(frozen=True)
class MadeTask:
    """A task, and all the functions that its fix changes, as `path::qualified.name`."""

    task: Task
    functions: Sequence[str]


TaskOrRejection = MadeTask | Rejection


@dataclass(frozen=True)
class TaskFactory:
    """Builds environments for one repository, and task records that name the same environment.

    With `shares_builds`, the set-up only installs the project, and commits that build it alike share one environment.
    """

    source: SourceRepo
    backend: Backend
    listener: Listener
    config: EnvironmentConfig
    pip: list[str] | None = None
    shares_builds: bool = False

    def at(self, snapshot: Snapshot) -> "TaskFactory":
        """Adapt the set-up to a commit. Its text is a part of the cache's key, so a comment can stand for the build."""
        if not self.shares_builds:
            return self
        setup = f"{_INSTALL_PROJECT}  # {digest_of_value((self.source.name, _build_settings(snapshot)), 16)}"
        return dataclasses.replace(self, config=updated(self.config, setup=setup))

    @contextlib.asynccontextmanager
    async def environment(self, snapshot: Snapshot) -> AsyncIterator[Environment]:
        config = self.config
        if self.pip:
            install = f"pip install --no-deps {shlex.join(self.pip)}"
            setup = f"{install} || exit\n{config.setup}" if config.setup else install
            config = updated(config, setup=setup)
        environment = await self.backend.prepare(
            snapshot, choose_recipe(snapshot, config), lambda text: self.listener(Notice(text, transient=True))
        )
        with contextlib.closing(environment):
            yield environment

    def task(self, **fields: object) -> Task:
        pinned = self.config.model_dump(include={"image", "python", "setup", "setup_inputs"}) | {"pip": self.pip}
        place = {"repo": self.source.name, "path": str(self.source.folder), "base_commit": self.source.commit}
        return Task.model_validate({"log_parser": JUNIT, **pinned, **place, **fields})


@contextlib.asynccontextmanager
async def snapshot_at(source: SourceRepo, commit: str) -> AsyncIterator[Snapshot]:
    export, key = partial(export_commit, source.folder, commit), (str(source.folder), commit)
    snapshot = await asyncio.to_thread(built_snapshot, key, export, source=source.folder, lasting=False)
    with contextlib.closing(snapshot):
        yield snapshot


async def patch_text(changes: Sequence[Change]) -> str:
    """Write changes as a patch. Raises UnicodeDecodeError if a text file is not UTF-8, since a task is JSON."""
    return (await asyncio.to_thread(make_patch, changes)).decode()


INVENTORY_SECONDS = 300
MAX_INVENTORY_BYTES = 64 << 20

_INSTALL_PROJECT = f"pip install --no-deps -e {ROOT}"
# Once every package is pinned, these have no say in what `_INSTALL_PROJECT` leaves.
_LISTS_OF_PACKAGES = {"*requirements*.txt", "requirements/", "constraints*.txt"}
_PROJECT_NOTES = {"optional-dependencies", "classifiers", "urls", "description", "keywords", "authors", "maintainers"}
_CHECKERS = {"black", "codespell", "coverage", "isort", "mypy", "pylint", "pyright", "pytest", "ruff", "tox"}
_LOCK_FILES = ["uv.lock", "poetry.lock", "pdm.lock", "Pipfile*", "package.json", "package-lock.json"]


class Inventory(BaseModel):
    python: str | None = None
    pins: dict[str, str] = {}
    editable: list[str] = []
    copies: dict[str, str] = {}
    """Source files that the agent could read a sound copy of, and where."""


async def pinned(factory: TaskFactory, snapshot: Snapshot) -> TaskFactory:
    """Pin the Python version and packages. An environment that ctxagent did not make stays as the user gave it."""
    config = factory.config
    async with factory.environment(snapshot) as environment:
        for warning in environment.warnings:
            factory.listener(Notice(warning))
        if choose_recipe(snapshot, config).python is None:
            return factory
        found = await take_inventory(environment)
    editable = " ".join(f"-e {shlex.quote(folder)}" for folder in found.editable)
    setup = config.setup or (f"pip install --no-deps {editable}" if editable else "true")
    inputs = config.setup_inputs
    if inputs is None and looks_like_python(snapshot):
        inputs = [*INSTALL_INPUTS, *_LOCK_FILES, *_files_named(setup, snapshot)]
    exact = updated(config, python=found.python, setup=setup, setup_inputs=inputs)
    candidate = dataclasses.replace(factory, config=exact, pip=sorted(found.pins.values()) or None)
    if config.setup is None and config.setup_inputs is None and setup == _INSTALL_PROJECT:
        inputs = [each for each in INSTALL_INPUTS if each not in {*_LISTS_OF_PACKAGES, "/pyproject.toml"}]
        candidate = dataclasses.replace(candidate, config=updated(exact, setup_inputs=inputs), shares_builds=True)
        candidate = candidate.at(snapshot)
    try:
        async with candidate.environment(snapshot):
            return candidate
    except SandboxError as error:
        factory.listener(Notice(f"The packages cannot be installed by exact version, so they are not pinned. {error}"))
        return dataclasses.replace(factory, config=updated(exact, setup=config.setup))


async def take_inventory(environment: Environment) -> Inventory:
    """List an environment's packages and its copies of source files. It is empty if there is no Python."""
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


def _build_settings(snapshot: Snapshot) -> str:
    """Reduce pyproject.toml to what a build may read. Most commits change it only for a linter or a new Python."""
    text = snapshot.text("pyproject.toml") if "pyproject.toml" in snapshot else ""
    try:
        settings = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return text
    project = {name: value for name, value in table(settings.get("project")).items() if name not in _PROJECT_NOTES}
    tools = {name: value for name, value in table(settings.get("tool")).items() if name not in _CHECKERS}
    return json.dumps([settings.get("build-system"), project, tools], sort_keys=True, default=str)


def _files_named(command: str, snapshot: Snapshot) -> list[str]:
    words = {posixpath.normpath(word) for word in re.findall(r"[\w./-]+", command)}
    words |= {"Makefile"} if "make" in words else set()
    return [f"/{word}" for word in sorted(words) if word in snapshot]
