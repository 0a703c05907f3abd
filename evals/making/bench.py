"""Where tasks are tried out: a repository, a sandbox, and the environment that its tasks will name."""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial

from ctxagent.agent.events import Listener, Notice
from ctxagent.evals.making.source import Source
from ctxagent.evals.tasks.trees import export_commit
from ctxagent.sandbox.contract import Backend, Environment
from ctxagent.sandbox.files import Change
from ctxagent.sandbox.patch import make_patch
from ctxagent.sandbox.recipe import choose_recipe
from ctxagent.sandbox.snapshot import Snapshot, built_snapshot
from ctxagent.store.config import EnvironmentConfig
from ctxagent.store.task import JUNIT, Task


@dataclass(frozen=True)
class Rejection:
    """Why a bug or a commit gave no task. `reason` is counted in the summary."""

    instance_id: str
    reason: str


Verdict = Task | Rejection


@dataclass(frozen=True)
class Bench:
    source: Source
    backend: Backend
    listener: Listener
    config: EnvironmentConfig
    pip: list[str] | None = None

    @contextlib.asynccontextmanager
    async def environment(self, snapshot: Snapshot) -> AsyncIterator[Environment]:
        config = self.config
        if self.pip:
            install = f"pip install --no-deps {shlex.join(self.pip)}"
            setup = f"{install} || exit\n{config.setup}" if config.setup else install
            config = config.model_copy(update={"setup": setup})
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
async def snapshot_at(source: Source, commit: str) -> AsyncIterator[Snapshot]:
    export, key = partial(export_commit, source.folder, commit), (str(source.folder), commit)
    snapshot = await asyncio.to_thread(built_snapshot, key, export, source=source.folder, lasting=False)
    with contextlib.closing(snapshot):
        yield snapshot


async def patch_text(changes: Sequence[Change]) -> str:
    """Raises UnicodeDecodeError if a text file is not UTF-8, since a task is JSON."""
    return (await asyncio.to_thread(make_patch, changes)).decode()
