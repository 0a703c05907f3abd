"""Building a repository's environment for a user, and telling them what is wrong with it before the model is asked."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from ctxagent.agent.events import Listener
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.sandbox.contract import Backend, Environment
from ctxagent.sandbox.environments.collection import check_collection, unknown_kind
from ctxagent.sandbox.environments.recipe import EnvironmentRecipe, choose_recipe
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import Config
from ctxagent.store.secrets import redactor_for


async def prepare_environment(
    stack: contextlib.ExitStack | contextlib.AsyncExitStack,
    backend: Backend,
    snapshot: Snapshot,
    config: Config,
    listener: Listener,
) -> Environment:
    """Detect the projects and install them, unless that is cached. The environment closes with `stack`."""
    recipe = await asyncio.to_thread(choose_recipe, snapshot, config.environment, config.checks)
    if recipe.request.installs and any(project.inputs for project in recipe.projects):
        listener(Notice(f"Environment: {describe(recipe)}"))
    if names := config.environment.secrets:
        listener(Notice(f"Set-up is given these secrets: {', '.join(names)}."))
    environment = await backend.prepare(snapshot, recipe, lambda text: listener(Notice(text, transient=True)))
    stack.callback(environment.close)
    for warning in environment.warnings:
        listener(Notice(f"Warning: {warning}"))
    return environment


@contextlib.asynccontextmanager
async def checking_environment(
    environment: Environment, config: Config, issue: str, listener: Listener
) -> AsyncIterator[None]:
    """Check the environment before a run, or beside it if the user has nothing installed and so can only be warned."""
    recipe = environment.recipe
    if recipe.script or recipe.request.installs or recipe.config.image or config.checks.test or recipe.config.services:
        await check_environment(environment, config, issue, listener)
        yield
        return
    checking = asyncio.create_task(check_environment(environment, config, issue, listener))
    try:
        yield
    except BaseException:
        checking.cancel()
        await asyncio.gather(checking, return_exceptions=True)
        raise
    await checking


async def check_environment(environment: Environment, config: Config, issue: str, listener: Listener) -> None:
    """Warn if the tests cannot be collected. Raise InputError if the environment is to blame for that."""
    mode, snapshot = config.environment.check, environment.snapshot
    if mode == "off":
        return
    if warning := unknown_kind(environment.recipe, snapshot, config.checks):
        listener(Notice(f"Warning: {warning}"))
    for finding in await check_collection(
        environment, config.checks, lambda text: listener(Notice(text, transient=True))
    ):
        if not finding.problem:
            continue
        problem = redactor_for(config, snapshot.secrets).for_model(finding.problem)
        if mode == "stop" and finding.blames_environment(issue):
            raise InputError(
                f"{problem} `ctxagent doctor REPO` shows what was detected. To go on regardless, "
                "pass --set environment.check=warn."
            )
        listener(Notice(f"Warning: {problem}"))


def describe(recipe: EnvironmentRecipe) -> str:
    """The detected projects, in a sentence or two."""
    text = f"{', '.join(project.title for project in recipe.projects) or 'no project of a known kind'}."
    if recipe.enclosing:
        text += f" It is the member {recipe.enclosing.member} of a workspace, whose other members are read-only."
    if recipe.left_out:
        text += f" Left out: {', '.join(project.title for project in recipe.left_out)}."
    return text
