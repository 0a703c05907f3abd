"""Preparing environments and starting boxes with bubblewrap."""

import asyncio
import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError, SandboxError
from ctxagent.common.files import remove_tree
from ctxagent.common.home import home, state_dir
from ctxagent.common.leases import Lease, evict, lease_existing, lease_temporary, publish
from ctxagent.sandbox.bubblewrap import host
from ctxagent.sandbox.bubblewrap.process import ISOLATION, SandboxProcess, watch
from ctxagent.sandbox.bubblewrap.scan import Scanner
from ctxagent.sandbox.bubblewrap.toolchains import find_toolchains
from ctxagent.sandbox.contract import Box, Environment, Overrun, Progress, Stat
from ctxagent.sandbox.environments.ecosystem import ENV, SetupStep
from ctxagent.sandbox.environments.grants import PRIVATE
from ctxagent.sandbox.environments.recipe import EnvironmentRecipe
from ctxagent.sandbox.environments.setup import (
    SETUP_VARIABLES,
    TOUCH_CHANGED_SOURCES,
    extended_key,
    first_step,
    grants_for,
    may_outlive_its_sources,
    run_setup,
)
from ctxagent.sandbox.files import ROOT, parents
from ctxagent.sandbox.shell import driver_script
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import SandboxConfig

ENVIRONMENTS_KEPT = 32

_GIT = "/.ctxagent"
# The objects are borrowed, so a fork costs the same however long the history is.
_ADD_GIT = f"""
    [ -e {ROOT}/.git/HEAD ] && exit
    mkdir -p {ROOT}/.git/objects/{{info,pack}} && echo {_GIT}/git/objects > {ROOT}/.git/objects/info/alternates &&
    cd {_GIT}/git && GLOBIGNORE=objects && cp -a -- * {ROOT}/.git"""


class Bubblewrap:
    name = "bubblewrap"

    def __init__(self, config: SandboxConfig) -> None:
        program = shutil.which("bwrap") if sys.platform == "linux" else None
        if program is None:
            raise SandboxError("bubblewrap is not installed. On Linux, install it, as in `apt install bubblewrap`.")
        self.config = config
        self.command = [program, *ISOLATION, *host.system_arguments()]
        self.has_overlay = self._try_overlay()
        if not self.has_overlay and (problem := self._try([])):
            raise SandboxError(
                f"bubblewrap cannot start ({problem}). It needs unprivileged user namespaces: "
                "docs/guides/sandboxes.md says how to allow them on Ubuntu, on Debian and inside a container."
            )
        self.description = "bubblewrap" if self.has_overlay else "bubblewrap, copying the tree (no overlay support)"

    async def prepare(self, snapshot: Snapshot, recipe: EnvironmentRecipe, progress: Progress) -> Environment:
        toolchains = find_toolchains(self.config.mounts, recipe.python, recipe.versions)
        interpreter = toolchains.interpreter
        launcher = _Launcher(self, toolchains.folders, snapshot, recipe.links)

        async def build(target: Path) -> None:
            if recipe.refusal:
                raise InputError(recipe.refusal)
            # Isolated, or a `venv.py` of the repository's would run in its place, with the network.
            step = first_step(recipe, shlex.join([interpreter.executable, "-I"]) if interpreter else "")
            if step.script:
                progress("Setting up the environment")
            await _build(target, launcher, recipe, [step] if step.script else [], progress)

        lease = await _cached(recipe.cache_key(str(interpreter), str(toolchains.folders)), build)
        return _Environment(launcher, lease, recipe, toolchains.warnings)

    def close(self) -> None:
        """Holds nothing open."""

    def _try_overlay(self) -> bool:
        """A success is remembered, because unmounting the trial waits until a new snapshot is written to the disk."""
        machine = self.command, os.stat(self.command[0]).st_mtime_ns, tuple(os.uname()), state_dir().stat().st_dev
        if (known := state_dir("cache", "overlays") / digest_of_value(machine, 24)).exists():
            return not self._try([])
        trial = lease_temporary()
        try:
            (trial.folder / "lower").mkdir()
            if not self._try(_overlay([trial.folder / "lower"], trial.folder / "upper", ROOT)):
                known.mkdir(exist_ok=True)
            return known.exists()
        finally:
            trial.discard()

    def _try(self, arguments: list[str]) -> str:
        done = subprocess.run([*self.command, *arguments, "/bin/sh", "-c", ":"], capture_output=True, text=True)
        return (done.stderr.strip() or f"exit code {done.returncode}") if done.returncode else ""


class _Launcher:
    """Starts processes that see the same toolchains, for set-up and for boxes alike."""

    def __init__(self, backend: Bubblewrap, toolchains: list[Path], snapshot: Snapshot, links: dict[str, str]) -> None:
        self._links = [word for name, target in links.items() for word in ("--symlink", target, f"/{name}")]
        self.backend = backend
        self.toolchains = toolchains
        self.snapshot = snapshot

    async def launch(
        self,
        folder: Path,
        mounts: list[str],
        variables: dict[str, str],
        *,
        indexes: list[Path] | None = None,
        beside: SandboxProcess | None = None,
    ) -> SandboxProcess:
        """Start a sandbox. Only set-up passes `indexes`, and with them gets the network.

        One for services shares the loopback and /tmp of the sandbox that it is `beside`.
        """
        (folder / "tmp").mkdir()
        (folder / "shm").mkdir()
        hidden = [Path.home(), self.snapshot.source, home()]
        command = [
            *self.backend.command,
            *("--bind", str((beside.folder if beside else folder) / "tmp"), "/tmp"),
            *("--bind", str(folder / "shm"), "/dev/shm", "--remount-ro", "/dev"),
            *host.identity_arguments(folder, network=indexes is not None),
            *mounts,
            *self._links,
            *host.folder_arguments(self.toolchains + (indexes or []), hidden),
        ]
        path = [*(f"{toolchain}/bin" for toolchain in self.toolchains), "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"]
        base = {"PATH": ":".join(path), "HOME": host.HOME, "USER": "agent"}
        # If memory runs out faster than the watchdog looks, the kernel should pick on the sandbox.
        driver = "echo 1000 >/proc/self/oom_score_adj\n"
        driver += driver_script(variables, self.backend.config.max_file_mb, keeps_processes=beside is not None)
        with beside.sharing_its_network(command) if beside else contextlib.nullcontext(command) as command:
            return await SandboxProcess.start(command, driver, base, folder)


async def _cached(key: str, build: Callable[[Path], Awaitable[None]]) -> Lease:
    """The cached folder of an environment, which `build` fills if there is none."""
    cache = state_dir("cache", "environments")
    if lease := lease_existing(cache / key):
        return lease
    building = lease_temporary()
    try:
        await build(building.folder)
    except BaseException:
        building.discard()
        raise
    lease = publish(building, cache / key)
    evict(cache, ENVIRONMENTS_KEPT)
    return lease


async def _build(
    target: Path, launcher: _Launcher, recipe: EnvironmentRecipe, steps: Sequence[SetupStep], progress: Progress
) -> None:
    """Fill `target` with `env`, `home`, and in `products` what set-up added to the repository."""
    snapshot = launcher.snapshot
    places = {ENV: target / "env", host.HOME: target / "home", ROOT: target / "products"}
    for folder in places.values():
        folder.mkdir(exist_ok=True)
    mounts = ["--tmpfs", PRIVATE, *(w for place, folder in places.items() for w in ("--bind", str(folder), place))]
    timeout, warnings = launcher.backend.config.setup_timeout, []
    for step in steps:
        grants = grants_for(step, recipe.config)
        if recipe.script or step.files:
            await asyncio.to_thread(_copy, [snapshot.root], places[ROOT])
            await asyncio.to_thread(_copy, [(await snapshot.git.built()).folder], places[ROOT] / ".git")
        work = lease_temporary()
        try:
            indexes = grants.folders if step.has_network else None
            process = await launcher.launch(work.folder, mounts, SETUP_VARIABLES, indexes=indexes)
            try:
                warnings += await run_setup(
                    process.shell, step, grants, kept=list(places), timeout=timeout, progress=progress
                )
            finally:
                await process.close()
        finally:
            work.discard()
        await asyncio.to_thread(_keep_products_only, places[ROOT], snapshot)
    (target / "warnings.json").write_text(json.dumps(warnings))


def _keep_products_only(tree: Path, snapshot: Snapshot) -> None:
    """The project's own files always come from the snapshot, so that the patch applies to the user's checkout."""
    folders = {folder for folder in snapshot.folders if not (tree / folder).is_symlink() and (tree / folder).is_dir()}
    folders = {folder for folder in folders if folders.issuperset(parents(folder))}
    for path in (".git", *snapshot.paths):
        if "/" not in path or os.path.dirname(path) in folders:
            if (tree / path).is_dir() and not (tree / path).is_symlink():
                remove_tree(tree / path)
            else:
                (tree / path).unlink(missing_ok=True)
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            (tree / folder).rmdir()


class _Environment:
    def __init__(self, launcher: _Launcher, lease: Lease, recipe: EnvironmentRecipe, warnings: list[str]) -> None:
        self._launcher = launcher
        self._lease = lease
        self.recipe = recipe
        self.key = lease.folder.name
        self.snapshot = launcher.snapshot
        self.warnings: list[str] = warnings + json.loads((lease.folder / "warnings.json").read_text())

    async def extended(self, steps: Sequence[SetupStep], progress: Progress) -> Environment:
        async def build(target: Path) -> None:
            await asyncio.to_thread(_copy, [self._lease.folder], target)
            await _build(target, self._launcher, self.recipe, steps, progress)

        lease = await _cached(extended_key(self.key, steps, self.snapshot), build)
        return _Environment(self._launcher, lease, self.recipe, [])

    async def start(self, beside: SandboxProcess | None = None) -> Box:
        backend, built = self._launcher.backend, self._lease.folder
        work = lease_temporary()
        try:
            mounts = ["--ro-bind", str(built / "env"), ENV, "--ro-bind", str(self.snapshot.git.place), _GIT]
            for layers, upper, place in (
                ([built / "products", self.snapshot.root], work.folder / "tree", ROOT),
                ([built / "home"], work.folder / "home", host.HOME),
            ):
                if not any(map(os.listdir, layers)):  # Unmounting an overlay flushes its whole disk.
                    upper.mkdir()
                    mounts += ["--bind", str(upper), place]
                elif backend.has_overlay:
                    mounts += _overlay(layers, upper, place)
                else:
                    await asyncio.to_thread(_copy, layers, upper)
                    mounts += ["--bind", str(upper), place]
            process = await self._launcher.launch(work.folder, mounts, self.recipe.variables, beside=beside)
        except BaseException:
            work.discard()
            raise
        box = _Box(process, work, built / "products", self.snapshot, backend.config, self.start)
        if may_outlive_its_sources(self.recipe) and os.listdir(built / "products"):
            await box.shell.housekeep(TOUCH_CHANGED_SOURCES)
        await box.touched()
        self.snapshot.git.start()
        return box

    def close(self) -> None:
        self._lease.release()


class _Box:
    def __init__(
        self,
        process: SandboxProcess,
        work: Lease,
        products: Path,
        snapshot: Snapshot,
        config: SandboxConfig,
        start_beside: Callable[[SandboxProcess], Awaitable[Box]],
    ) -> None:
        self._start_beside = start_beside
        self._git = snapshot.git
        self.shell = process.shell
        self._process = process
        self._work = work
        self._products = products
        self._config = config
        self._scanners = [Scanner(work.folder / "tree", "", snapshot), Scanner(work.folder / "tmp", "/tmp/", snapshot)]

    @contextlib.asynccontextmanager
    async def limited(self) -> AsyncIterator[Overrun]:
        if wait := max(scanner.time_until_settled() for scanner in self._scanners):
            await asyncio.sleep(wait)
        overrun = Overrun()
        watching = asyncio.create_task(watch(self._process.driver_pid, self._config, overrun))
        try:
            yield overrun
        finally:
            watching.cancel()

    async def touched(self) -> dict[str, Stat | None]:
        return {path: status for scanner in self._scanners for path, status in scanner.touched().items()}

    def preinstalled(self, path: str) -> bool:
        return os.path.lexists(self._products / path)

    async def add_git(self) -> None:
        await self._git.built()
        await self.shell.housekeep(_ADD_GIT)

    async def start_companion(self) -> Box:
        return await self._start_beside(self._process)

    async def close(self) -> None:
        try:
            await self._process.close()
        finally:
            await asyncio.to_thread(self._work.discard)


def _overlay(layers: list[Path], upper: Path, place: str) -> list[str]:
    work = upper.with_suffix(".work")
    upper.mkdir()
    work.mkdir()
    sources = [word for layer in layers for word in ("--overlay-src", str(layer))]
    return [*sources, "--overlay", str(upper), str(work), place]


def _copy(layers: list[Path], target: Path) -> None:
    # cp, unlike copytree, replaces a link in an earlier layer and does not write through it.
    target.mkdir(exist_ok=True)
    for layer in layers:
        command = ["cp", "-a", "--reflink=auto", "--remove-destination", f"{layer}/.", str(target)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SandboxError(f"Could not copy the repository: {done.stderr[:300].strip()}. Check the free space.")
