"""Which model judges, and with which key."""

import contextlib
import json
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import SecretStr

from ctxagent.store.config import Config, JudgeConfig, ModelConfig
from ctxagent.store.config_sources import ANTHROPIC_HOST
from ctxagent.store.errors import InputError

LOCAL = "local"

_SPEC = re.compile(r"(.*?)(?:@(local|https?://[^#]*)(?:#(.*))?)?", re.DOTALL)


def with_judge(config: Config, spec: str) -> Config:
    """`spec` is NAME, on the judge's endpoint if there is one; NAME@local; or NAME@URL[#KEY_VARIABLE]."""
    name, url, variable = found.groups() if (found := _SPEC.fullmatch(spec.strip())) else (None, None, None)
    if variable is not None and not os.environ.get(variable):  # It is left unsaid, in case it is the key itself.
        raise InputError("What follows `#` in a model's name must name a variable that holds the key. Set it.")
    update: dict[str, object] = {"name": name or None}
    if url and not _same_place(url, config.judge.base_url):
        update |= {"base_url": url, "api_key": None, "api": "auto", "extra": {}, "prices": None}
    if variable:
        update["api_key"] = SecretStr(os.environ[variable])
    return config.model_copy(update={"judge": config.judge.model_copy(update=update)})


def own_model(config: Config) -> ModelConfig | None:
    """None if the policy's model judges."""
    judge, policy = config.judge, config.model
    url = judge.base_url or (None if _folder(judge.name) else policy.base_url)
    url = None if url == LOCAL else url
    if _same_place(url, policy.base_url):
        key = judge.api_key if judge.base_url and judge.api_key else policy.api_key
        api = policy.api if judge.api == "auto" else judge.api
        if (judge.name or policy.name, key, api) == (policy.name, policy.api_key, policy.api):
            return None
        return ModelConfig(base_url=url, name=judge.name or policy.name, api_key=key, api=api)
    key = (judge.api_key or _providers_key(url, policy)) if url else None
    return ModelConfig(base_url=url, name=judge.name, api_key=key, api=judge.api)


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
        cures |= {"--base-url": "`judge.base_url`", "OPENAI_API_KEY": "CTXAGENT_JUDGE_API_KEY"}
    for policys, judges in cures.items():
        message = message.replace(policys, judges)
    return message


def _folder(name: str | None) -> Path | None:
    return Path(os.path.expanduser(name)) if name and os.path.isdir(os.path.expanduser(name)) else None


def _same_place(first: str | None, second: str | None) -> bool:
    return (first or "").strip().rstrip("/") == (second or "").strip().rstrip("/")


def _providers_key(url: str, policy: ModelConfig) -> SecretStr | None:
    """OPENAI_API_KEY is the policy's wherever that has an endpoint, whoever issued it."""
    variables = {ANTHROPIC_HOST: "ANTHROPIC_API_KEY"} | (
        {} if policy.base_url else {"api.openai.com": "OPENAI_API_KEY"}
    )
    with contextlib.suppress(ValueError, KeyError):  # A malformed URL is reported where the endpoint is opened.
        return SecretStr(os.environ[variables[urlsplit(url).hostname or ""]])
    return None
