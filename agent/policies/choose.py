"""Picking the policy: the endpoint given, else a running `ctxagent serve`, else the GPU, else the CPU."""

import asyncio
import contextlib
import importlib.util
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

from ctxagent.agent.events import Listener
from ctxagent.agent.policies.base import Policy
from ctxagent.agent.policies.chat import ChatPolicy
from ctxagent.agent.policies.manual import ManualPolicy
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import Notice
from ctxagent.common.extras import install_command
from ctxagent.common.records import updated
from ctxagent.common.text import without_credentials
from ctxagent.models import anthropic
from ctxagent.models.adapters import STARTER
from ctxagent.models.endpoint import Endpoint, Rejected
from ctxagent.models.listing import find_model
from ctxagent.models.serving import managed
from ctxagent.models.vllm import VllmPolicy
from ctxagent.store.config import Config, ModelConfig
from ctxagent.store.config_sources import POLICY_CONFIG, with_policy_config
from ctxagent.store.keys import ANTHROPIC_HOST
from ctxagent.store.registry import Registry

_STRONGER = (
    "For real work pass --base-url and --model for any OpenAI-compatible endpoint, "
    "or run on a GPU of 24 GB or more with the `gpu` extra."
)


def route(config: ModelConfig) -> Literal["manual", "endpoint", "serve", "gpu", "cpu"]:
    if config.name == "manual":
        return "manual"
    if config.base_url:
        return "endpoint"
    if (server := managed.running_server()) and config.name in (None, server.model):
        return "serve"
    needed = 0 if config.name else managed.DEFAULT_MODEL_MEMORY_MB
    if managed.vllm_program() and any(memory >= needed for _, memory in managed.gpus()):
        return "gpu"
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "llguidance"))):
        raise InputError(f"No model is set up. {_STRONGER} For a tiny model on the CPU: {install_command('local')}")
    return "cpu"


def with_trained_settings(config: Config) -> Config:
    """Without a model's name, the promoted policy. A model in a folder may bring its own prompt and settings."""
    model = config.model
    if model.name and not model.base_url:
        return with_policy_config(config, Path(model.name).expanduser())
    if not model.name and (promoted := with_promoted_policy(config)):
        return promoted
    return with_policy_config(config, STARTER) if route(model) == "cpu" else config


def with_promoted_policy(config: Config) -> Config | None:
    """None if nothing is promoted, or if another endpoint or model was chosen. A server names the policy itself."""
    registry = Registry()
    promotions, url = registry.promotions(), config.model.base_url
    if not promotions.current or (url and server_address(url) != server_address(promotions.server or "")):
        return None
    lineage, running = registry.lineage(promotions.current.policy), None if url else managed.running_server()
    if running and running.base != lineage.base:
        return None
    model = config.model
    if url or running or promotions.server:
        folder = registry.mended(lineage.id, only=POLICY_CONFIG)
        model = model if url or running else model.at(promotions.server, "remembered")
    else:
        folder = registry.folder((registry.served() or promotions.current).policy)
        model = updated(model, name=str(folder))
    return with_policy_config(updated(config, model=model), folder)


def for_remembered_server(model: ModelConfig) -> ModelConfig:
    """The settings without an endpoint, and with the key that the promoted policy's server may be sent."""
    return updated(model.at(Registry().promotions().server, "remembered"), base_url=None)


def server_address(url: str) -> str:
    """The form in which the registry remembers a server."""
    return without_credentials(url).rstrip("/")


@contextlib.asynccontextmanager
async def open_policy(config: Config, listener: Listener) -> AsyncIterator[Policy]:
    model = config.model
    chosen = route(model)
    if chosen != "endpoint":
        _check_prices(config, known=False)
    if chosen == "manual":
        yield ManualPolicy()
    elif chosen == "cpu":
        yield await _load_local(model, listener)
    else:
        async with contextlib.AsyncExitStack() as stack:
            if chosen == "gpu":
                started, _ = await stack.enter_async_context(managed.managed_server(config, listener))
                model = started.applied_to(model)
            elif chosen == "serve" and (server := managed.running_server()):
                model = server.applied_to(model)
            endpoint = Endpoint(model, listener)
            stack.push_async_callback(endpoint.close)
            try:
                # The run's clock has not started, and a Retry-After here could outlast it.
                async with asyncio.timeout(config.agent.max_time):
                    policy = await _connect(endpoint, listener, promoted=not config.model.name)
            except TimeoutError:
                raise ModelError(
                    f"The model server at {endpoint.name} was not ready within --max-time. Try again later."
                ) from None
            _check_prices(config, known=policy.prices is not None)
            yield policy


def _check_prices(config: Config, *, known: bool) -> None:
    if config.agent.max_cost and not known:
        raise InputError(
            "--max-cost cannot be kept, because the model's prices are not known. For an endpoint, give them in "
            "dollars per million tokens (--set model.prices.input=3 --set model.prices.output=15), or use --max-tokens."
        )


async def _connect(endpoint: Endpoint, listener: Listener, *, promoted: bool) -> Policy:
    config = endpoint.config
    if config.api == "anthropic" or (config.api == "auto" and endpoint.url.host == ANTHROPIC_HOST):
        endpoint.headers = anthropic.headers(config)
        return anthropic.AnthropicPolicy(endpoint, await find_model(endpoint))
    served = await find_model(endpoint, promoted=promoted)
    if config.api == "vllm":
        return await VllmPolicy.create(endpoint, served)
    if config.api == "auto" and served.is_vllm and config.actions != "tools":
        with contextlib.suppress(Rejected):  # A gateway in front of vLLM may pass on the chat route alone.
            return await VllmPolicy.create(endpoint, served)
    return ChatPolicy(endpoint, served, listener)


async def _load_local(config: ModelConfig, listener: Listener) -> Policy:
    name = config.name or "the starter policy"
    weak = "It is a demonstration model, for one-line bugs in tiny projects. " if not config.name else ""
    listener(Notice(f"No endpoint and no usable GPU, so {name} runs on the CPU. {weak}{_STRONGER}"))
    listener(Notice(f"Loading {name} (the first run downloads the model)", transient=True))
    from ctxagent.models.local.loading import local_policy

    return await local_policy(config.name or str(STARTER), updated(config, name=config.name or "starter"))
