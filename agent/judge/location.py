"""Which model judges, and with which key."""

import contextlib
import json
import os
from pathlib import Path

from ctxagent.store.config import Config, JudgeConfig, ModelConfig
from ctxagent.store.keys import GivenKey, origin
from ctxagent.store.model_spec import LOCAL, parse_model_spec


def with_judge(config: Config, spec: str) -> Config:
    """`spec` is NAME, on the judge's endpoint if there is one; NAME@local; or NAME@URL[#KEY_VARIABLE]."""
    name, place, key = parse_model_spec(spec)
    update: dict[str, object] = {"name": name}
    if place and not _same_place(place, config.judge.base_url):
        update |= {"base_url": place, "api_key": None, "api": "auto", "extra": {}, "prices": None}
    if key:
        update["api_key"] = ModelConfig().at(place, key=key).api_key
    return config.model_copy(update={"judge": config.judge.model_copy(update=update)})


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
    return reached.server_only().model_copy(update={"name": name, "api": api})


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
