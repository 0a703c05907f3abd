"""Checking that this machine can run `solve`."""

import asyncio
import contextlib
import shutil
from collections.abc import Awaitable
from dataclasses import dataclass

from ctxagent.agent.policies.choose import open_policy
from ctxagent.common.errors import CtxagentError, DiskFullError, SandboxError, explained_os_errors
from ctxagent.common.events import ignore
from ctxagent.common.extras import install_command
from ctxagent.common.home import state_dir
from ctxagent.common.leases import lease_temporary
from ctxagent.models.connect import route
from ctxagent.models.serving import managed
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.environments.recipe import choose_recipe
from ctxagent.sandbox.git import private_git
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.config import Config, EnvironmentConfig

LEAST_FREE_BYTES = 1 << 30


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


async def run_checks(config: Config) -> list[Check]:
    checks = {"git": _git(), "disk": _disk(), "sandbox": _sandbox(config), "model": _model(config), "gpu": _gpu()}
    return [await _attempt(name, check) for name, check in checks.items()]


async def _attempt(name: str, check: Awaitable[str]) -> Check:
    try:
        with explained_os_errors():
            return Check(name, True, await check)
    except CtxagentError as error:
        return Check(name, False, str(error))


async def _git() -> str:
    return private_git(state_dir(), "--version").decode().strip()


async def _disk() -> str:
    free = shutil.disk_usage(state_dir()).free
    if free < LEAST_FREE_BYTES:
        raise DiskFullError(f"{free >> 20} MB left in {state_dir()}")
    return f"{free >> 30} GB free in {state_dir()}"


async def _sandbox(config: Config) -> str:
    """Runs a real command. On Docker that needs an image, and none is pulled unless one is configured."""
    image = config.environment.image
    with contextlib.ExitStack() as stack:
        backend = await asyncio.to_thread(open_backend, config.sandbox, image)
        stack.callback(backend.close)
        if backend.name == "docker" and not image:
            return f"{backend.description} answers. Pass --image to try a container too."
        repo = lease_temporary()
        stack.callback(repo.discard)
        (repo.folder / "probe").write_text("probe\n")
        snapshot = take_snapshot(repo.folder)
        stack.callback(snapshot.close)
        environment = await backend.prepare(snapshot, choose_recipe(snapshot, EnvironmentConfig(image=image)), ignore)
        stack.callback(environment.close)
        async with await Workspace.start(environment) as workspace:
            outcome = await workspace.run("echo more >> probe", timeout=60)
            if outcome.exit_code or [change.path for change in await workspace.changes()] != ["probe"]:
                raise SandboxError(f"{backend.description} starts, but a change was not seen: {outcome.output}")
        return f"{backend.description} ran a command and saw its change."


async def _model(config: Config) -> str:
    chosen, name = route(config.model), config.model.name
    if chosen == "cpu":
        return f"No endpoint, so {name or 'the starter policy'} would run on the CPU. For real work pass --base-url."
    if chosen == "gpu":
        return f"No endpoint, so vLLM would be started with {name or managed.DEFAULT_GPU_MODEL}."
    async with open_policy(config, ignore) as policy:
        window = f"a window of {policy.window:,} tokens" if policy.window else "a window that it does not state"
        return f"{policy.model} through the {policy.kind} API, with {window}. No completion was asked for."


async def _gpu() -> str:
    cards = ", ".join(f"{name} ({memory // 1024} GB)" for name, memory in managed.gpus())
    if not cards:
        return "No NVIDIA GPU. None is needed with an endpoint."
    return f"{cards}. " + ("vLLM is installed." if managed.vllm_program() else f"To use it: {install_command('gpu')}")
