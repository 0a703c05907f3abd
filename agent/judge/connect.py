"""Reaching the judge's model, through the back ends that policies use."""

import contextlib
from typing import Any

from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.judge import readers
from ctxagent.agent.judge.encoding import NO_THINKING, Encoder
from ctxagent.agent.judge.location import is_scalar, own_model
from ctxagent.agent.policies import managed
from ctxagent.agent.policies.base import Policy
from ctxagent.agent.policies.choose import open_policy, route, with_trained_settings
from ctxagent.agent.policies.endpoint import Endpoint, Rejected
from ctxagent.agent.policies.served import find_model
from ctxagent.agent.policies.token_policy import LocalTokenizer
from ctxagent.agent.policies.vllm import ServerTokenizer
from ctxagent.store.config import Config, JudgeConfig, ModelConfig
from ctxagent.store.config_sources import merge_settings
from ctxagent.store.errors import InputError, ModelError
from ctxagent.store.extras import require

_NAME_ONE = "Set `judge.name` to a model that can judge."


async def connect(
    config: Config, listener: Listener, policy: Policy | None, stack: contextlib.AsyncExitStack
) -> readers.Reader:
    """`stack` holds whatever had to be opened."""
    settings, own = config.judge, own_model(config)
    model = _tuned(own or with_trained_settings(config).model, settings)
    # A server that is started for the judge may stand beside the policy's.
    alone = Config(model=model, serve=config.serve.model_copy(update={"port": 0, "host": "127.0.0.1"}))
    if is_scalar(config):
        return await _scalar_reader(alone, settings, listener, stack)
    if policy is None and not model.name and route(model) == "cpu":
        raise InputError("The starter policy cannot judge. Name a model that can, with --model or `judge.name`.")
    if policy is None or (own and (own.base_url or policy.kind != "local" or own.name != policy.model)):
        policy = await stack.enter_async_context(open_policy(alone, listener))
    parts: Any = policy
    room, reply = readers.limits(settings, policy.window)
    if policy.kind == "local":
        options = NO_THINKING | model.extra.get("chat_template_kwargs", {})
        encoder = await Encoder.create(LocalTokenizer(parts.tokenizer, options))
        sample = readers.sample_in_process(parts.engine, parts.tokenizer)
        return readers.TokenReader(policy.model, room, reply, encoder, settings, sample)
    if policy.kind not in ("chat", "anthropic", "vllm"):
        raise InputError(f"The policy is no model, so it cannot judge. {_NAME_ONE}")
    theirs: Endpoint = parts._endpoint
    reach, prices = _tuned(theirs.config, settings), settings.prices or policy.prices
    by_tokens = policy.kind == "vllm"
    endpoint = await stack.enter_async_context(Endpoint(without_thinking(reach) if by_tokens else reach, listener))
    endpoint.headers = theirs.headers
    if not by_tokens:
        return readers.ChatReader(policy.model, room, endpoint, settings, prices, policy.kind == "anthropic")
    encoder = await Encoder.create(ServerTokenizer(endpoint, policy.model))
    sample = readers.sample_on_vllm(endpoint, policy.model, prices)
    return readers.TokenReader(policy.model, room, reply, encoder, settings, sample)


async def _scalar_reader(
    config: Config, settings: JudgeConfig, listener: Listener, stack: contextlib.AsyncExitStack
) -> readers.Reader:
    model = config.model
    if not model.base_url:
        if not model.name:
            raise InputError(f"The policy is no scalar model. {_NAME_ONE}")
        if route(model) != "gpu":
            return await _load_scalar(model.name, settings, listener)
        serve = config.serve.model_copy(update={"vllm_args": ["--runner", "pooling", *config.serve.vllm_args]})
        starting = managed.managed_server(config.model_copy(update={"serve": serve}), listener)
        model = (await stack.enter_async_context(starting))[0].applied_to(model)
    endpoint = await stack.enter_async_context(Endpoint(without_thinking(model), listener))
    served = await find_model(endpoint)
    try:
        encoder = await Encoder.create(ServerTokenizer(endpoint, served.name))
    except Rejected as error:
        if error.status != 404:
            raise
        raise ModelError(f"A scalar judge needs vLLM, and {endpoint.name} is not. Change `judge.mode`.") from None
    room, _ = readers.limits(settings, served.window, replies=False)
    return readers.ScalarReader(served.name, room, encoder, readers.score_on_vllm(endpoint, served.name))


async def _load_scalar(name: str, settings: JudgeConfig, listener: Listener) -> readers.Reader:
    require("transformers", "local")
    listener(Notice(f"Loading the judge {name}", transient=True))
    from ctxagent.agent.judge.scalar import local_scalar_reader

    return await local_scalar_reader(name, settings)


def _tuned(model: ModelConfig, settings: JudgeConfig) -> ModelConfig:
    update = {"retries": settings.retries, "request_timeout": settings.request_timeout}
    extra = merge_settings(model.extra, settings.extra)
    return model.model_copy(update={**update, "extra": extra, "window": settings.window or model.window})


def without_thinking(model: ModelConfig) -> ModelConfig:
    """For a verdict that must be the first thing that the model says."""
    return model.model_copy(update={"extra": merge_settings({"chat_template_kwargs": NO_THINKING}, model.extra)})
