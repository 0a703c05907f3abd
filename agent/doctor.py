"""Checking that this machine can run `solve`, and that a repository's environment works."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass, replace

from ctxagent.agent.environment import describe
from ctxagent.agent.events import Listener
from ctxagent.agent.policies.choose import open_policy
from ctxagent.common.errors import CtxagentError, DiskFullError, SandboxError, explained_os_errors
from ctxagent.common.events import Notice, ignore
from ctxagent.common.extras import install_command
from ctxagent.common.home import state_dir
from ctxagent.common.leases import lease_temporary
from ctxagent.common.text import counted
from ctxagent.models.connect import route
from ctxagent.models.gpus import gpu_problem, gpus
from ctxagent.models.serving import managed
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.checkout import open_checkout
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.environments.collection import check_collection, unknown_kind
from ctxagent.sandbox.environments.recipe import ECOSYSTEMS, EnvironmentRecipe, choose_recipe
from ctxagent.sandbox.git import private_git
from ctxagent.sandbox.history import find_history
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.config import Config, EnvironmentConfig
from ctxagent.store.config_sources import with_repo_config
from ctxagent.store.secrets import redactor_for

LEAST_FREE_BYTES = 1 << 30


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    is_warning: bool = False


async def run_checks(config: Config, repo: str | None = None, listener: Listener = ignore) -> list[Check]:
    """Check the machine. With a repository, also build its environment and collect its tests, as `solve` would."""
    checks = {"git": _git(), "disk": _disk(), "sandbox": _sandbox(config), "model": _model(config), "gpu": _gpu()}
    found = [await _attempt(name, check) for name, check in checks.items()]
    if config.model.base_url and not found[-1].ok:  # With an endpoint, `solve` needs no GPU.
        found[-1] = replace(found[-1], ok=True, is_warning=True)
    if repo is None or not all(check.ok for check in found if check.name == "sandbox"):
        return found
    try:
        with explained_os_errors():
            async for check in _repository(repo, config, listener):
                found.append(check)
    except SandboxError as error:
        found.append(Check("set-up", False, str(error)))
    return found


async def _repository(repo: str, config: Config, listener: Listener) -> AsyncIterator[Check]:
    def progress(text: str) -> None:
        listener(Notice(text, transient=True))

    with contextlib.ExitStack() as stack:
        progress("Copying the repository")
        checkout = await asyncio.to_thread(stack.enter_context, open_checkout(repo, history=config.sandbox.history))
        config = with_repo_config(config, checkout.folder, trusted=not checkout.cloned)
        files = await asyncio.to_thread(take_snapshot, checkout.folder, (), config.sandbox.let_in)
        stack.callback(files.close)
        history = find_history(checkout.folder, checkout.commit if config.sandbox.history else None)
        snapshot = stack.enter_context(contextlib.closing(files.with_history(history)))
        recipe = choose_recipe(snapshot, config.environment, config.checks)
        unknown = unknown_kind(recipe, snapshot, config.checks)
        yield Check("detected", True, describe(recipe))
        if unknown:
            yield Check("detected", True, unknown, is_warning=True)
        backend = await asyncio.to_thread(open_backend, config.sandbox, config.environment.image)
        stack.callback(backend.close)
        environment = await backend.prepare(snapshot, recipe, progress)
        stack.callback(environment.close)
        yield Check("set-up", True, _how_installed(recipe, backend.name))
        for warning in environment.warnings:
            yield Check("set-up", True, warning, is_warning=True)
        if versions := await _toolchain_versions(environment):
            yield Check("toolchains", True, versions)
        if commands := recipe.test_commands(config.checks):
            yield Check("tests", True, "\n".join(commands))
        else:
            yield Check("tests", True, "No test command was found. Name one in `checks.test`.", is_warning=True)
        findings = await check_collection(environment, config.checks, progress, afresh=True)
        redactor = redactor_for(config, snapshot.secrets)
        for finding in findings:
            if finding.problem:
                yield Check("collection", not finding.missing, redactor.for_model(finding.problem), not finding.missing)
        if findings and not any(finding.problem for finding in findings):
            collected = sum(finding.collected or 0 for finding in findings)
            count = f" pytest collects {counted(collected, 'test')}." if collected else ""
            yield Check("collection", True, f"Nothing that the tests and checks need was found to be missing.{count}")


def _how_installed(recipe: EnvironmentRecipe, sandbox: str) -> str:
    image = recipe.config.image or (recipe.dev_image if sandbox == "docker" else None)
    if not recipe.script:
        done = "Nothing is installed."
    else:
        done = "The detected projects are installed." if recipe.request.installs else "Your own command has run."
    return done + (f" The image is {image}." if image else "")


async def _toolchain_versions(environment: Environment) -> str:
    names = dict.fromkeys(project.ecosystem for project in environment.recipe.projects)
    if not names:
        return ""
    script = "; ".join(f"({ECOSYSTEMS[name].VERSION_COMMAND}) 2>&1 | head -n 1" for name in names)
    async with await Workspace.start(environment) as workspace:
        return ", ".join((await workspace.run(script, timeout=60)).output.splitlines())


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
    if problem := await asyncio.to_thread(gpu_problem):
        raise CtxagentError(problem)
    cards = ", ".join(f"{name} ({memory // 1024} GB)" for name, memory in gpus())
    if not cards:
        return "No NVIDIA GPU. None is needed with an endpoint."
    return f"{cards}. " + ("vLLM is installed." if managed.vllm_program() else f"To use it: {install_command('gpu')}")
