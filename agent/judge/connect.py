"""Reaching the judge's model, through the back ends that policies use."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from ctxagent.agent.events import Listener
from ctxagent.agent.judge import readers
from ctxagent.agent.judge.readers import NO_THINKING, Encoder
from ctxagent.agent.policies.base import Policy
from ctxagent.agent.policies.choose import open_policy, route, with_trained_settings
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import Notice
from ctxagent.common.extras import require
from ctxagent.common.records import updated
from ctxagent.models.endpoint import Endpoint, Rejected
from ctxagent.models.listing import find_model
from ctxagent.models.serving import managed
from ctxagent.models.spec import LOCAL, parse_model_spec
from ctxagent.models.tokens import LocalTokenizer
from ctxagent.models.vllm import ServerTokenizer
from ctxagent.store.config import Config, JudgeConfig, ModelConfig
from ctxagent.store.config_sources import merge_settings
from ctxagent.store.keys import GivenKey, origin


def with_judge(config: Config, spec: str) -> Config:
    """`spec` is NAME, on the judge's endpoint if there is one; NAME@local; or NAME@URL[#KEY_VARIABLE]."""
    name, place, key = parse_model_spec(spec)
    update: dict[str, object] = {"name": name}
    if place and not _same_place(place, config.judge.base_url):
        update |= {"base_url": place, "api_key": None, "api": "auto", "extra": {}, "prices": None}
    if key:
        update["api_key"] = ModelConfig().at(place, key=key).api_key
    return updated(config, judge=updated(config.judge, **update))


def own_model(config: Config) -> ModelConfig | None:
    """None if the policy's model judges."""
    judge, policy = config.judge, config.model
    url = judge.base_url or (None if _folder(judge.name) else policy.base_url)
    url = None if url == LOCAL else url
    name, api = judge.name, judge.api
    is_beside_policy = _same_place(url, policy.base_url)
    if is_beside_policy:
        name, api = name or policy.name, policy.api if api == "auto" else api
    if url and judge.base_url and judge.api_key:
        reached = policy.at(url, key=GivenKey(judge.api_key, "`judge.api_key`", origin(url)))
    else:
        reached = policy if is_beside_policy else policy.at(url)
    if is_beside_policy and (name, reached.api_key, api) == (policy.name, policy.api_key, policy.api):
        return None
    return updated(reached.server_only(), name=name, api=api)


def is_scalar(config: Config) -> bool:
    """A folder says so itself. For any other model, `judge.mode` must."""
    model = own_model(config) or config.model
    if config.judge.mode == "auto" and not model.base_url and (folder := _folder(model.name)):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return "SequenceClassification" in json.loads((folder / "config.json").read_bytes())["architectures"][0]
    return config.judge.mode == "scalar"


def fingerprint(model: str, config: Config) -> str:
    """All that decides a model's answers. Weights that were trained again into one folder are another model."""
    judge, folder = config.judge, _folder(model)
    files = sorted(filter(Path.is_file, folder.iterdir())) if folder else []
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    settings = judge.model_dump(include={"api", "window", "max_reply_tokens", "temperature", "constrain", "extra"})
    place = (own_model(config) or config.model).model_dump(include={"base_url", "window", "extra"})
    return ascii((model, place, settings, stamps))


def in_judges_terms(message: str, judge: JudgeConfig) -> str:
    """The back ends' advice names the policy's options."""
    cures = {"--model": "`judge.name`"} if judge.name or judge.base_url else {}
    if judge.base_url:
        cures |= {"--base-url": "`judge.base_url`", "Set OPENAI_API_KEY": "Set CTXAGENT_JUDGE_API_KEY"}
        cures |= {"CTXAGENT_MODEL_": "CTXAGENT_JUDGE_", "[model]": "[judge]"}
    for policys, judges in cures.items():
        message = message.replace(policys, judges)
    return message


def _folder(name: str | None) -> Path | None:
    return Path(os.path.expanduser(name)) if name and os.path.isdir(os.path.expanduser(name)) else None


def _same_place(first: str | None, second: str | None) -> bool:
    return (first or "").strip().rstrip("/") == (second or "").strip().rstrip("/")


_NAME_ONE = "Set `judge.name` to a model that can judge."


async def connect(
    config: Config, listener: Listener, policy: Policy | None, stack: contextlib.AsyncExitStack
) -> readers.Reader:
    """`stack` holds whatever had to be opened."""
    settings, own = config.judge, own_model(config)
    model = _tuned(own or with_trained_settings(config).model, settings)
    # A server that is started for the judge may stand beside the policy's.
    alone = Config(model=model, serve=updated(config.serve, port=0, host="127.0.0.1"))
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
        serve = updated(config.serve, vllm_args=["--runner", "pooling", *config.serve.vllm_args])
        starting = managed.managed_server(updated(config, serve=serve), listener)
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
    from ctxagent.models.local.scalar import local_scalar_reader

    return await local_scalar_reader(name, settings)


def _tuned(model: ModelConfig, settings: JudgeConfig) -> ModelConfig:
    update = {"retries": settings.retries, "request_timeout": settings.request_timeout}
    extra = merge_settings(model.extra, settings.extra)
    return updated(model, **{**update, "extra": extra, "window": settings.window or model.window})


def without_thinking(model: ModelConfig) -> ModelConfig:
    """For a verdict that must be the first thing that the model says."""
    return updated(model, extra=merge_settings({"chat_template_kwargs": NO_THINKING}, model.extra))
