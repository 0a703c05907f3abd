"""Opening a model: the endpoint given, else a running `ctxagent serve`, else vLLM on the GPU, else the CPU."""

import asyncio
import contextlib
import importlib.util
import logging
import os
from collections.abc import AsyncIterator
from typing import Literal
from urllib.parse import urlsplit

from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import Notice, Notify
from ctxagent.common.extras import install_command, optional
from ctxagent.common.records import updated
from ctxagent.models.adapters import STARTER
from ctxagent.models.anthropic import AnthropicChat
from ctxagent.models.chat import ChatModel
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.errors import Rejected
from ctxagent.models.gpus import driver_problem, gpus
from ctxagent.models.listing import find_model
from ctxagent.models.openai_auto import OpenAIAuto
from ctxagent.models.openai_chat import OpenAIChat
from ctxagent.models.openai_responses import OpenAIResponses
from ctxagent.models.serving import managed
from ctxagent.models.tokens import ScalarModel, TokenModel
from ctxagent.models.vllm import VllmModel
from ctxagent.store.config import Config, ModelConfig
from ctxagent.store.config_sources import merge_settings
from ctxagent.store.keys import ANTHROPIC_HOST, origin
from ctxagent.store.registry import LINEAGE_NAME, Registry

Model = ChatModel | TokenModel

CHAT_BACKENDS: dict[str, type[ChatModel]] = {each.kind: each for each in (OpenAIChat, OpenAIResponses, AnthropicChat)}
# As in the LongRM paper. A trained judge must meet the template that it was trained on.
NO_THINKING = {"enable_thinking": False}

_STRONGER = (
    "For real work pass --base-url and --model for any OpenAI-compatible endpoint, "
    "or run on a GPU of 24 GB or more with the `gpu` extra."
)


def route(config: ModelConfig) -> Literal["manual", "endpoint", "serve", "gpu", "cpu"]:
    """Decide where the model runs. `manual` is no model: a person types the actions."""
    if config.name == "manual":
        return "manual"
    if config.base_url:
        return "endpoint"
    if (server := managed.running_server()) and config.name in (None, server.model):
        return "serve"
    _check_local_name(config.name or "")
    needed = 0 if config.name else managed.DEFAULT_MODEL_MEMORY_MB
    if managed.vllm_program() and any(memory >= needed for _, memory in gpus()):
        return "gpu"
    if managed.vllm_program() and (problem := driver_problem()):
        raise ModelError(problem)
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "llguidance"))):
        raise InputError(f"No model is set up. {_STRONGER} For a tiny model on the CPU: {install_command('local')}")
    return "cpu"


@contextlib.asynccontextmanager
async def open_model(config: Config, listener: Notify) -> AsyncIterator[Model]:
    """Reach, start or load the configured model. It is asked in token ids wherever that is possible."""
    settings, chosen = config.model, route(config.model)
    if chosen == "cpu":
        yield _load_on_cpu(settings, listener)
        return
    async with contextlib.AsyncExitStack() as stack:
        if chosen == "gpu":
            started, _ = await stack.enter_async_context(managed.managed_server(config, listener))
            settings = started.applied_to(settings)
        elif chosen == "serve" and (server := managed.running_server()):
            settings = server.applied_to(settings)
        backend = _chat_backend(settings)
        endpoint = await stack.enter_async_context(Endpoint(settings, listener, backend.headers(settings)))
        try:
            # The run's clock has not started, and a Retry-After here could outlast it.
            async with asyncio.timeout(config.agent.max_time):
                served = await find_model(endpoint, promoted=not config.model.name)
                chat = backend(endpoint.with_settings(served.with_its_form(settings), listener), served)
                by_tokens = await token_route(chat)
                wants_tool_calls = settings.api == "auto" and chat.config.actions == "tools"
                if by_tokens and wants_tool_calls and not await by_tokens.has_tool_calls():
                    by_tokens = None  # The server may have a parser for this model's form.
                if by_tokens:
                    await by_tokens.takes_images()  # It asks the server once, which also must not outlast the limit.
        except TimeoutError:
            raise ModelError(
                f"The model server at {endpoint.name} was not ready within --max-time. Try again later."
            ) from None
        yield by_tokens or chat


@contextlib.asynccontextmanager
async def open_chat(config: ModelConfig, listener: Notify) -> AsyncIterator[ChatModel]:
    """Reach the model at `config.base_url` through the chat API that `config.api` names."""
    backend = _chat_backend(config)
    async with Endpoint(config, listener, backend.headers(config)) as endpoint:
        yield backend(endpoint, await find_model(endpoint))


async def token_route(chat: ChatModel) -> TokenModel | None:
    """Return the same model behind the token interface, if its server is vLLM and `model.api` allows that."""
    api = chat.config.api
    if api != "vllm" and not (api == "auto" and chat.served.is_vllm):
        return None
    model = VllmModel(chat.endpoint, chat.served)
    try:
        await model.prompts()
    except Rejected as error:
        if api == "vllm":
            raise
        # A gateway in front of vLLM may pass on the chat route alone.
        logging.getLogger(__name__).debug("Using the chat route, because the tokenizer is hidden: %s", error)
        return None
    return model


def load_local(source: str, config: ModelConfig, *, use_gpu: bool = False) -> TokenModel:
    """Load a model into this process. Only this and `open_scalar_model` import torch."""
    local = optional("ctxagent.models.local.model", "local")
    model: TokenModel = local.LocalModel.load(source, config, use_gpu=use_gpu)
    return model


@contextlib.asynccontextmanager
async def open_scalar_model(config: Config, listener: Notify) -> AsyncIterator[ScalarModel]:
    """Reach, start or load a sequence classifier. Without a URL, `config.model` must name one."""
    settings = without_thinking(config.model)
    if not settings.base_url and route(settings) != "gpu":
        listener(Notice(f"Loading the judge {settings.name}", transient=True))
        local = optional("ctxagent.models.local.scalar", "local")
        yield local.LocalScalarModel(settings.name, settings.extra["chat_template_kwargs"])
        return
    async with contextlib.AsyncExitStack() as stack:
        if not settings.base_url:
            serve = updated(config.serve, vllm_args=["--runner", "pooling", *config.serve.vllm_args])
            started, _ = await stack.enter_async_context(managed.managed_server(updated(config, serve=serve), listener))
            settings = started.applied_to(settings)
        endpoint = await stack.enter_async_context(Endpoint(settings, listener))
        model = VllmModel(endpoint, await find_model(endpoint))
        try:
            await model.prompts()
        except Rejected as error:
            if error.status != 404:
                raise
            raise ModelError(f"A scalar judge needs vLLM, and {endpoint.name} is not. Change `judge.mode`.") from None
        yield model


def without_thinking(config: ModelConfig) -> ModelConfig:
    """Turn thinking off, unless the user turned it on, for an answer that must be the first thing said."""
    return updated(config, extra=merge_settings({"chat_template_kwargs": NO_THINKING}, config.extra))


def _check_local_name(name: str) -> None:
    """Refuse what cannot be a Hugging Face name and is no folder either, before it is looked for on the Hub."""
    if not name or os.path.isdir(os.path.expanduser(name)):
        return
    if name.startswith((".", "/", "~")):
        raise InputError(f"There is no model folder {name}. Check the path, or give a Hugging Face name.")
    if (folder := Registry().folder(name)).joinpath(LINEAGE_NAME).is_file():
        raise InputError(f"{name} is a stored policy, which is named by its folder. Pass --model {folder}")


def _chat_backend(config: ModelConfig) -> type[ChatModel]:
    if config.api == "auto" and urlsplit(origin(config.base_url)).hostname == ANTHROPIC_HOST:
        return AnthropicChat
    return CHAT_BACKENDS.get(config.api, OpenAIAuto)


def _load_on_cpu(config: ModelConfig, listener: Notify) -> TokenModel:
    name = config.name or "the starter policy"
    weak = "" if config.name else "It is a demonstration model, for one-line bugs in tiny projects. "
    listener(Notice(f"No endpoint and no usable GPU, so {name} runs on the CPU. {weak}{_STRONGER}"))
    listener(Notice(f"Loading {name} (the first run downloads the model)", transient=True))
    return load_local(config.name or str(STARTER), updated(config, name=config.name or "starter"))
