"""What a run needs and may share with others: a policy, and an environment with its set-up done."""

import asyncio
import contextlib
from typing import NamedTuple

from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.policies.base import Policy
from ctxagent.agent.policies.choose import open_policy
from ctxagent.sandbox.choose import open_backend
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.recipe import choose_recipe
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import Config


class Resources(NamedTuple):
    policy: Policy
    environment: Environment
    sandbox: str


async def open_resources(
    stack: contextlib.AsyncExitStack, snapshot: Snapshot, config: Config, listener: Listener
) -> Resources:
    # Quick checks come before slow work: the sandbox and the model, and only then set-up.
    backend = await asyncio.to_thread(open_backend, config.sandbox, config.environment.image)
    stack.callback(backend.close)
    policy = await stack.enter_async_context(open_policy(config, listener))
    listener(Notice(f"Model: {policy.model} ({policy.kind}). Sandbox: {backend.description}."))
    recipe = choose_recipe(snapshot, config.environment)
    if names := config.environment.secrets:
        listener(Notice(f"Set-up is given these secrets: {', '.join(names)}."))
    environment = await backend.prepare(snapshot, recipe, lambda text: listener(Notice(text, True)))
    stack.callback(environment.close)
    for warning in environment.warnings:
        listener(Notice(f"Warning: {warning}"))
    return Resources(policy, environment, backend.name)
