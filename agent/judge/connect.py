"""Which model judges, with which key, and opening it."""

import contextlib
import json

from ctxagent.agent.events import Listener
from ctxagent.agent.judge.readers import ChatReader, JudgeReader, ScalarReader, TokenReader
from ctxagent.agent.policies.base import Policy
from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.models.chat import ChatModel
from ctxagent.models.connect import open_model, open_scalar_model, route, without_thinking
from ctxagent.models.spec import LOCAL, file_stamps, model_folder, parse_model_spec
from ctxagent.models.trained import with_trained_settings
from ctxagent.store.config import Config, JudgeConfig, ModelConfig
from ctxagent.store.config_sources import merge_settings
from ctxagent.store.keys import GivenKey, origin

_NAME_ONE = "Set `judge.name` to a model that can judge."


def with_judge(config: Config, spec: str) -> Config:
    """Set the judge to NAME (on the judge's endpoint if there is one), NAME@local or NAME@URL[#KEY_VARIABLE]."""
    name, place, key = parse_model_spec(spec)
    judge = updated(config.judge, name=name)
    if place and not _same_place(place, judge.base_url):
        judge = updated(judge, base_url=place, api_key=None, api="auto", extra={}, prices=None)
    if key:
        judge = updated(judge, api_key=ModelConfig().at(place, key=key).api_key)
    return updated(config, judge=judge)


def own_model(config: Config) -> ModelConfig | None:
    """Return the settings of the judge's own model, or None if the policy's model judges."""
    judge, policy = config.judge, config.model
    url = judge.base_url or (None if model_folder(judge.name) else policy.base_url)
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
    """Tell whether the judge is a scalar model. A folder says so itself. For any other model, `judge.mode` must."""
    model = own_model(config) or config.model
    if config.judge.mode == "auto" and not model.base_url and (folder := model_folder(model.name)):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return "SequenceClassification" in json.loads((folder / "config.json").read_bytes())["architectures"][0]
    return config.judge.mode == "scalar"


async def connect(
    config: Config, listener: Listener, policy: Policy | None, stack: contextlib.AsyncExitStack
) -> JudgeReader:
    """Open the judge's model, or share the policy's. `stack` holds whatever had to be opened."""
    settings, own = config.judge, own_model(config)
    wanted = _with_judge_settings(own or with_trained_settings(config).model, settings)
    # A server that is started for the judge may stand beside the policy's.
    alone = Config(model=wanted, serve=updated(config.serve, port=0, host="127.0.0.1"))
    if is_scalar(config):
        if not wanted.base_url and not wanted.name:
            raise InputError(f"The policy is no scalar model. {_NAME_ONE}")
        scalar = await stack.enter_async_context(open_scalar_model(alone, listener))
        return ScalarReader(scalar, await scalar.prompts(), settings)
    if policy and (not own or (not own.base_url and policy.kind == "local" and own.name == policy.model)):
        model = policy.backend
    elif (chosen := route(wanted)) == "cpu" and not policy and not wanted.name:
        raise InputError("The starter policy cannot judge. Name a model that can, with --model or `judge.name`.")
    else:
        model = None if chosen == "manual" else await stack.enter_async_context(open_model(alone, listener))
    if model is None:
        raise InputError(f"The policy is no model, so it cannot judge. {_NAME_ONE}")
    judging = _with_judge_settings(model.config, settings)
    if isinstance(model, ChatModel):
        return ChatReader(model.with_settings(judging, listener), settings)
    model = model.with_settings(without_thinking(judging), listener)
    return TokenReader(model, await model.prompts(), settings)


def fingerprint(model: str, config: Config) -> str:
    """Describe all that decides a judge's answers, so that stored readings are reused only for the same judge."""
    decisive = {"api", "window", "max_reply_tokens", "temperature", "constrain", "extra"}
    place = (own_model(config) or config.model).model_dump(include={"base_url", "window", "extra"})
    return ascii((model, place, config.judge.model_dump(include=decisive), file_stamps(model)))


def in_judges_terms(message: str, judge: JudgeConfig) -> str:
    """Rewrite a back end's advice, which names the policy's options, to name the judge's."""
    cures = {"--model": "`judge.name`"} if judge.name or judge.base_url else {}
    if judge.base_url:
        cures |= {"--base-url": "`judge.base_url`", "Set OPENAI_API_KEY": "Set CTXAGENT_JUDGE_API_KEY"}
        cures |= {"--api": "`judge.api`", "CTXAGENT_MODEL_": "CTXAGENT_JUDGE_", "[model]": "[judge]"}
    for policys, judges in cures.items():
        message = message.replace(policys, judges)
    return message


def _with_judge_settings(model: ModelConfig, settings: JudgeConfig) -> ModelConfig:
    return updated(
        model,
        retries=settings.retries,
        request_timeout=settings.request_timeout,
        extra=merge_settings(model.extra, settings.extra),
        window=settings.window or model.window,
        prices=settings.prices or model.prices,
    )


def _same_place(first: str | None, second: str | None) -> bool:
    return (first or "").strip().rstrip("/") == (second or "").strip().rstrip("/")
