"""Where settings come from: defaults, then TOML, then the environment, then flags."""

import contextlib
import difflib
import json
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ctxagent.store.config import Config, Section
from ctxagent.store.errors import InputError
from ctxagent.store.home import home
from ctxagent.store.text import decode_saved_text

REPO_CONFIG = "ctxagent.toml"
POLICY_CONFIG = "policy.toml"
# A model's folder may come from anyone, so it has no say in where requests go, in the sandbox or in the gate.
POLICY_SETTINGS = {"agent": {"prompt", "tools", "tries", "max_steps"}, "model": {"temperature", "max_reply_tokens"}}
ANTHROPIC_HOST = "api.anthropic.com"
MAX_CONFIG_BYTES = 1_000_000

Layer = dict[str, Any]

Settings = TypeVar("Settings", bound=Config)


def _sections(kind: type[Config]) -> dict[str, type[Section]]:
    return {
        name: type(field.default) for name, field in kind.model_fields.items() if isinstance(field.default, Section)
    }


_SECTIONS = _sections(Config)
_KEY_VARIABLES = {"OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GITHUB_TOKEN", "GH_TOKEN"}
_KEY_VARIABLES |= {"CTXAGENT_MODEL_API_KEY", "CTXAGENT_JUDGE_API_KEY"}


def load_config(
    file: str | os.PathLike[str] | None = None, overrides: Mapping[str, Mapping[str, Any]] | None = None
) -> Config:
    """Read `file` (default: `config.toml` in the state folder), the environment, then `overrides`.

    `overrides` is shaped like the file, as in `{"agent": {"max_steps": 20}}`. A value of None changes nothing.
    """
    path = Path(file).expanduser() if file else home() / "config.toml"
    merged: Layer = {}
    for source, layer in [
        (str(path), read_toml(path, str(path)) if file or path.exists() else {}),
        *_environment_layers(),
        ("the options", overrides or {}),
    ]:
        merged = merge_settings(merged, layer)
        validated(Config, merged, source)
    return validated(Config, merge_settings(_provider_defaults(merged.get("model", {})), merged), "the environment")


def with_repo_config(config: Config, repo: Path, *, trusted: bool) -> Config:
    """Fill in the `[environment]` settings that the user left unset from the repository's own file.

    A repository that was cloned from a URL is not `trusted`, and cannot ask for secrets.
    """
    path = repo / REPO_CONFIG
    if not path.is_file():
        return config
    source = f"the repository's {REPO_CONFIG}"
    layer = read_toml(path, source)
    if forbidden := sorted(set(layer) & set(_SECTIONS) - {"environment"}):
        raise InputError(
            f"{REPO_CONFIG} in the repository sets [{forbidden[0]}], but a repository may only set [environment]. "
            f"Move that section to {home() / 'config.toml'}, or pass it with --config."
        )
    wanted = validated(Config, layer, source).environment
    chosen = config.environment.model_dump(exclude_unset=True)
    if wanted.secrets and "secrets" not in chosen:
        if keys := sorted(_KEY_VARIABLES.intersection(wanted.secrets)):
            raise InputError(f"{REPO_CONFIG} in the repository asks for {keys[0]}, which is your own key. Remove it.")
        if not trusted:
            flags = " ".join(f"--secret {name}" for name in wanted.secrets)
            raise InputError(f"The cloned repository's set-up asks for secrets. If you trust it, pass {flags}.")
    return config.model_copy(update={"environment": wanted.model_copy(update=chosen)})


def with_policy_config(config: Config, folder: Path) -> Config:
    """Fill in what the user left unset from a trained policy's own file, so that it meets the prompt it knows."""
    path = folder / POLICY_CONFIG
    if not os.path.isfile(path):
        return config
    wanted = validated(Config, read_toml(path, str(path)), str(path))
    sections = {}
    for name, keys in POLICY_SETTINGS.items():
        ours: Section = getattr(config, name)
        theirs = getattr(wanted, name).model_dump(include=keys - ours.model_fields_set, exclude_unset=True)
        sections[name] = ours.model_copy(update=theirs)
    return config.model_copy(update=sections)


def read_toml(path: Path, source: str) -> Layer:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the configuration file {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for a configuration file. Check the path.")
    try:
        return tomllib.loads(decode_saved_text(data, str(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"Cannot read {source} as TOML: {error}. Correct that line.") from None


def _environment_layers() -> Iterator[tuple[str, Layer]]:
    """`CTXAGENT_AGENT_MAX_STEPS=20` sets `max_steps` in `[agent]`. Lists and tables are written as JSON."""
    for variable, text in sorted(os.environ.items()):
        section, _, key = variable.removeprefix("CTXAGENT_").lower().partition("_")
        if variable.startswith("CTXAGENT_") and section in _SECTIONS and text:
            value: Any = text
            if text.startswith(("[", "{")):
                with contextlib.suppress(ValueError):
                    value = json.loads(text)
            yield variable, {section: {key: value}}


def _provider_defaults(model: Layer) -> Layer:
    """The variables that providers' own tools read, for the settings that nothing else gave."""
    base_url = model.get("base_url") or os.environ.get("OPENAI_BASE_URL")
    key = os.environ.get("OPENAI_API_KEY")
    with contextlib.suppress(ValueError):  # A malformed URL is reported where the endpoint is opened.
        if urlsplit(base_url or "").hostname == ANTHROPIC_HOST:
            key = os.environ.get("ANTHROPIC_API_KEY") or key
    return {"model": {name: value for name, value in (("base_url", base_url), ("api_key", key)) if value}}


def merge_settings(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Layer:
    """Tables merge key by key. A value of None changes nothing."""
    merged = dict(lower)
    for key, value in upper.items():
        if isinstance(value, Mapping):
            merged[key] = merge_settings(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
        elif value is not None:
            merged[key] = value
    return merged


def validated(kind: type[Settings], layer: Layer, source: str) -> Settings:
    try:
        return kind.model_validate(layer)
    except ValidationError as error:
        # Values are left out of the message: one of them may be a key.
        problems = " ".join(_explain(problem, kind) for problem in error.errors())
        raise InputError(f"Bad setting in {source}: {problems}") from None


def _explain(problem: ErrorDetails, kind: type[Config]) -> str:
    name = ".".join(str(part) for part in problem["loc"])
    if name == "version":
        return "this release reads `version = 1` only. Upgrade ctxagent, or correct the number."
    if problem["type"] != "extra_forbidden":
        return f"`{name}`: {problem['msg']}."
    sections = _sections(kind)
    known = [*sections, *(f"{section}.{key}" for section, model in sections.items() for key in model.model_fields)]
    close = [key for key in known if key.endswith(f".{problem['loc'][-1]}")] or difflib.get_close_matches(name, known)
    return f"`{name}` is not a setting. " + (f"Did you mean `{close[0]}`?" if close else "See docs/configuration.md.")


def policy_toml(settings: Mapping[str, Any]) -> str:
    """The text of a `policy.toml`, from those of the settings that a policy may bring."""
    lines = ["version = 1"]
    for section, keys in POLICY_SETTINGS.items():
        values = [f"{key} = {json.dumps(value)}" for key, value in settings.get(section, {}).items() if key in keys]
        lines += ["", f"[{section}]", *values] if values else []
    return "\n".join(lines) + "\n"
