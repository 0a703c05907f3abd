"""Trees and environments for many tasks at once. Each is built once, however many attempts wait for it."""

import asyncio
import contextlib
import os
import shlex
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from packaging.specifiers import SpecifierSet

from ctxagent.common.digests import digest_of_file, digest_of_value
from ctxagent.common.errors import ImageMissingError
from ctxagent.common.records import updated
from ctxagent.evals.tasks import trees
from ctxagent.sandbox.bubblewrap.toolchains import find_interpreter
from ctxagent.sandbox.contract import Backend, Environment, Progress
from ctxagent.sandbox.environments.recipe import EnvironmentRecipe, choose_recipe
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import EnvironmentConfig
from ctxagent.store.task import Task

if TYPE_CHECKING:
    from ctxagent.sandbox.docker.backend import Docker

CONDA_ENVIRONMENT = "/opt/miniconda3/envs/testbed"


@dataclass
class Stage:
    """All that one task runs on. `source` is the tree before the bug, and `image` the official image's id and size."""

    source: Snapshot
    image: tuple[str, int] | None
    agent: Environment | None = None
    note: str = ""
    users: int = 0
    preparing: asyncio.Lock = field(default_factory=asyncio.Lock)
    resources: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)


class Workbench:
    def __init__(
        self, backend: Backend, defaults: EnvironmentConfig, progress: Progress, leave_out: Sequence[Path] = ()
    ) -> None:
        self.backend = backend
        self._defaults = defaults.distrusted()  # A row may come from anyone, and so may the repository that it names.
        self._progress = progress
        self._leave_out = leave_out
        self._stages: dict[Hashable, Stage] = {}
        self._building: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)

    @contextlib.asynccontextmanager
    async def stage(self, task: Task, *, keep_image: bool = False) -> AsyncIterator[Stage]:
        changes = task.bug_patch, *task.hidden_files, *task.hidden_tests
        key = (*_source_key(task), self._config(task).model_dump_json(), *changes)
        async with self._building[_source_key(task)]:
            if key not in self._stages:
                self._stages[key] = await self._new_stage(task, keep_image)
            stage = self._stages[key]
            stage.users += 1
        try:
            yield stage
        finally:
            stage.users -= 1
            if not stage.users:
                await self._stages.pop(key).resources.aclose()

    async def for_agent(self, task: Task, stage: Stage) -> Environment:
        """Prepare the agent's environment, which holds neither the fix, the hidden tests nor any history."""
        async with stage.preparing:
            if stage.agent is None:
                snapshot = stage.source
                if task.bug_patch or task.hidden_files or task.hidden_tests:
                    snapshot = await asyncio.to_thread(trees.agent_snapshot, task, stage.source)
                    stage.resources.callback(snapshot.close)
                recipe = self._recipe(task, snapshot)
                async with self._building[recipe.cache_key(task.image or "")]:
                    stage.agent = await self.backend.prepare(snapshot, recipe, self._progress)
                stage.resources.callback(stage.agent.close)
            return stage.agent

    async def for_grading(self, task: Task, stage: Stage, *, network: bool) -> Environment:
        """Prepare the tests' environment. An official image is used as it is: its script needs the history."""
        if stage.image:
            return self._docker(task).untouched(stage.image[0], stage.source, network=network)
        return await self.for_agent(task, stage)

    async def fingerprint(self, task: Task) -> str:
        """A digest of what the task's tests run on, apart from an image. It downloads and builds nothing."""
        parts: list[object] = [self.backend.name, self._config(task).model_dump()]
        local = [task.sdist, *(asset.url for asset in (*task.image_assets.test_patch, *task.image_assets.patch))]
        for file in filter(os.path.isfile, filter(None, local)):
            parts.append(await asyncio.to_thread(digest_of_file, file))
        python = SpecifierSet(f"=={version}.*" if (version := self._config(task).python) else "")
        if task.path and not task.sdist:
            async with self._building[_source_key(task)]:
                source = await asyncio.to_thread(trees.source_snapshot, task, self._leave_out)
            with contextlib.closing(source):
                recipe = self._recipe(task, source)
                parts += [source.digest, recipe.cache_key()]
                python = recipe.python or python
        if self.backend.name == "bubblewrap" and not task.image:
            parts.append((await asyncio.to_thread(find_interpreter, python)).version)
        return digest_of_value(parts)

    async def image_id(self, task: Task) -> str:
        """The id of the task's image, or "" if it has none or the engine no longer holds it."""
        name = self._config(task).image
        if not name or self.backend.name != "docker":
            return ""
        from ctxagent.sandbox.docker.engine import explained  # The Docker client is slow to import.

        reference = name if ":" in name else f"{name}:latest"
        with explained(f"look up the image {name}"):
            images = await asyncio.to_thread(self._docker(task).api.images, reference, quiet=True)
        return str(images[0]) if images else ""

    async def remove_images(self) -> None:
        """Remove the images that were pulled for these tasks."""
        if self.backend.name == "docker":
            await asyncio.to_thread(cast("Docker", self.backend).task_images.remove_used)

    async def _new_stage(self, task: Task, keep_image: bool) -> Stage:
        async with contextlib.AsyncExitStack() as stack:
            if task.image:
                docker = self._docker(task)
                using = docker.task_images.using(task.image, self._progress, keep=keep_image)
                image = await stack.enter_async_context(using)
            if not task.image or task.sdist or task.path:
                stage = Stage(await asyncio.to_thread(trees.source_snapshot, task, self._leave_out), None)
                if trees.lacks_base_commit(task):
                    stage.note = f"The repository has no commit {task.base_commit}, so its working tree was used."
            else:

                def export(archive: Path) -> None:
                    asyncio.run(docker.export_tree(image[0], archive))

                stage = Stage(await asyncio.to_thread(trees.image_snapshot, image[0], export), image)
            stack.callback(stage.source.close)
            stage.resources = stack.pop_all()
        return stage

    def _docker(self, task: Task) -> "Docker":
        if self.backend.name != "docker":
            raise ImageMissingError(
                f"The image {task.image} needs Docker. Start an engine, or use tasks without images."
            )
        return cast("Docker", self.backend)

    def _config(self, task: Task) -> EnvironmentConfig:
        own: dict[str, object] = {"image": task.image, "python": task.python, "setup_inputs": task.setup_inputs}
        own["setup"] = task.setup
        if task.pip is not None:
            install = f"pip install --no-deps {shlex.join(task.pip)} || exit\n" if task.pip else ""
            own["setup"] = install + (task.setup or "") or "true"
            if task.setup is None and not any(word.startswith((".", "-e", "-r")) for word in task.pip):
                own["setup_inputs"] = []
        return updated(self._defaults, **{name: value for name, value in own.items() if value is not None})

    def _recipe(self, task: Task, snapshot: Snapshot) -> EnvironmentRecipe:
        recipe = replace(choose_recipe(snapshot, self._config(task)), follows_patches=False)
        if task.sdist or task.path:
            return recipe
        conda = {"PATH": f"{CONDA_ENVIRONMENT}/bin:/opt/miniconda3/bin:$PATH", "CONDA_PREFIX": CONDA_ENVIRONMENT}
        return replace(recipe, variables=recipe.variables | conda)


def _source_key(task: Task) -> tuple[str | None, ...]:
    return task.image, task.sdist, task.sdist_sha256, task.path, task.base_commit if task.path else None
