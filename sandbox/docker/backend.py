"""Preparing environments and starting boxes with Docker."""

import contextlib
import os
import shlex
import stat
from collections.abc import AsyncIterator

from docker import APIClient

from ctxagent.sandbox.contract import Box, Environment, Overrun, Progress, Stat
from ctxagent.sandbox.docker.container import Container
from ctxagent.sandbox.docker.engine import connect, explained, sweep_containers
from ctxagent.sandbox.docker.images import build_image, warnings_of
from ctxagent.sandbox.files import ROOT, absolute, relative
from ctxagent.sandbox.grants import PRIVATE
from ctxagent.sandbox.ignore import CACHE_FOLDER_PREFIX, CACHE_FOLDERS, is_cache_folder
from ctxagent.sandbox.recipe import Recipe
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import SandboxConfig

_KINDS = {b"f": stat.S_IFREG, b"d": stat.S_IFDIR, b"l": stat.S_IFLNK}


class Docker:
    name = "docker"

    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        self.api = connect(patience=config.setup_timeout)
        self.description = f"Docker (API {self.api.api_version})"
        with explained("list containers"):
            self.swept = sweep_containers(self.api)

    async def prepare(self, snapshot: Snapshot, recipe: Recipe, progress: Progress) -> Environment:
        image = await build_image(self.api, self._config, snapshot, recipe, progress)
        return _Environment(self.api, self._config, image["Id"], snapshot, recipe, warnings_of(image))

    def close(self) -> None:
        self.api.close()


class _Environment:
    def __init__(
        self, api: APIClient, config: SandboxConfig, image: str, snapshot: Snapshot, recipe: Recipe, warnings: list[str]
    ) -> None:
        self._api = api
        self._config = config
        self._image = image
        self._recipe = recipe
        self._listing = _listing_script(snapshot)
        self.snapshot = snapshot
        self.warnings = warnings

    async def start(self) -> Box:
        container = await Container.start(self._api, self._image, self._config, self._recipe.variables)
        try:
            box = _Box(container, self._listing)
            box.initial = set(await box.touched())
        except BaseException:
            await container.close()
            raise
        return box

    def close(self) -> None:
        """The image stays, as the cache."""


class _Box:
    def __init__(self, container: Container, listing: str) -> None:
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
