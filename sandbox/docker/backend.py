"""Preparing environments and starting boxes with Docker."""

import contextlib
import os
import shlex
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ctxagent.common.errors import SandboxError
from ctxagent.sandbox.by_products import CACHE_FOLDER_PREFIX, CACHE_FOLDERS, is_cache_folder
from ctxagent.sandbox.contract import Box, Environment, Overrun, Progress, Stat
from ctxagent.sandbox.docker.container import Container
from ctxagent.sandbox.docker.engine import connect, explained, sweep_containers
from ctxagent.sandbox.docker.images import build_image, extend_image, key_of, warnings_of
from ctxagent.sandbox.docker.task_images import TaskImages
from ctxagent.sandbox.environments.ecosystem import SetupStep
from ctxagent.sandbox.environments.grants import PRIVATE
from ctxagent.sandbox.environments.recipe import EnvironmentRecipe, choose_recipe
from ctxagent.sandbox.files import ROOT, absolute, relative
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import EnvironmentConfig, SandboxConfig

_KINDS = {b"f": stat.S_IFREG, b"d": stat.S_IFDIR, b"l": stat.S_IFLNK}


class Docker:
    name = "docker"

    def __init__(self, config: SandboxConfig) -> None:
        self.config = config
        self.api = connect(patience=config.setup_timeout)
        self.task_images = TaskImages(self.api, config)
        self.description = f"Docker (API {self.api.api_version})"
        with explained("list containers"):
            self.swept = sweep_containers(self.api)

    async def prepare(self, snapshot: Snapshot, recipe: EnvironmentRecipe, progress: Progress) -> Environment:
        image = await build_image(self.api, self.config, snapshot, recipe, progress)
        return self.environment_in(image, snapshot, recipe)

    def environment_in(self, image: dict[str, Any], snapshot: Snapshot, recipe: EnvironmentRecipe) -> Environment:
        start = partial(Container.start, self.api, image["Id"], self.config, recipe.variables)
        return _Environment(self, image["Id"], start, snapshot, recipe, key_of(image), warnings_of(image))

    async def export_tree(self, image: str, archive: Path) -> None:
        """Write the unignored files of the image's /testbed into a tar file."""
        listing = "git -c safe.directory='*' ls-files -z --cached --others --exclude-standard"
        packing = "tar -c --null --ignore-failed-read --exclude=.git -f - -T -"
        script = f"set -o pipefail; cd {ROOT} && {listing} 2>/dev/null | {packing} 2>/dev/null"
        container = await Container.start(self.api, image, self.config, {})
        try:
            with archive.open("wb") as file:
                code = await container.shell.stream(script, file.write, timeout=self.config.setup_timeout)
        finally:
            await container.close()
        if code != 0:
            raise SandboxError(f"The image has no git repository at {ROOT}. Give the task a `path` or an `sdist` too.")

    def untouched(self, image: str, snapshot: Snapshot, *, network: bool) -> Environment:
        """The image as it is, history and all, whose /testbed is `snapshot`. For grading, never for a model."""
        start = partial(Container.start, self.api, image, self.config, {}, setup=network)
        return _Environment(
            self, image, start, snapshot, choose_recipe(snapshot, EnvironmentConfig(image=image)), image, []
        )

    def close(self) -> None:
        self.api.close()


class _Environment:
    def __init__(
        self,
        backend: Docker,
        image: str,
        start: Callable[..., Awaitable[Container]],
        snapshot: Snapshot,
        recipe: EnvironmentRecipe,
        key: str,
        warnings: list[str],
    ) -> None:
        self._backend = backend
        self._image = image
        self._start = start
        self._listing = _listing_script(snapshot)
        self.snapshot = snapshot
        self.recipe = recipe
        self.key = key
        self.warnings = warnings

    async def start(self, beside: Container | None = None) -> Box:
        container = await self._start(beside=beside, lends_tmp=bool(self.recipe.config.services) and not beside)
        try:
            box = _Box(container, self._listing, self.start)
            box.initial = set(await box.touched())
        except BaseException:
            await container.close()
            raise
        return box

    async def extended(self, steps: Sequence[SetupStep], progress: Progress) -> Environment:
        image = await extend_image(self._backend.api, self._backend.config, self, self._image, steps, progress)
        return self._backend.environment_in(image, self.snapshot, self.recipe)

    def close(self) -> None:
        """The image stays, as the cache."""


class _Box:
    def __init__(self, container: Container, listing: str, start_beside: Callable[[Container], Awaitable[Box]]) -> None:
        self._start_beside = start_beside
        self.shell = container.shell
        self.initial: set[str] = set()
        self._container = container
        self._listing = listing

    @contextlib.asynccontextmanager
    async def limited(self) -> AsyncIterator[Overrun]:
        yield Overrun()  # The engine's cgroups hold the limits.

    async def touched(self) -> dict[str, Stat | None]:
        gone: dict[str, Stat | None] = {}
        present: dict[str, Stat | None] = {}
        for entry in filter(None, (await self.shell.housekeep(self._listing)).split(b"\0")):
            kind, permissions, size, _, name = entry.removeprefix(b"\t").split(b" ", 4)
            path = relative(os.fsdecode(name))
            if entry.startswith(b"\t"):
                present[path] = Stat(_KINDS.get(kind, stat.S_IFIFO) | int(permissions, 8), int(size))
            else:
                gone[path] = None
        return gone | present

    def preinstalled(self, path: str) -> bool:
        return path in self.initial

    async def add_git(self) -> None:
        """The image has it."""

    async def start_companion(self) -> Box:
        return await self._start_beside(self._container)

    async def close(self) -> None:
        await self._container.close()


def _listing_script(snapshot: Snapshot) -> str:
    """Lists the tree and prints how that differs from the last listing: old entries plain, new ones after a tab."""
    caches = " -o ".join(f"-name {shlex.quote(name)}" for name in [*sorted(CACHE_FOLDERS), CACHE_FOLDER_PREFIX + "*"])
    project_owned = [folder for folder in snapshot.folders if is_cache_folder(os.path.basename(folder))]
    exceptions = " ".join(f"! -path {shlex.quote(absolute(folder))}" for folder in project_owned)
    return f"""
        cd {PRIVATE} || exit
        find {ROOT} /tmp -mindepth 1 \\( {caches} \\) {exceptions} -prune -o -printf '%y %m %s %i:%C@ %p\\0' \\
            2>/dev/null | sort -z -T . > now || exit
        touch before && comm -z -3 before now && mv now before"""
