"""Where settings come from: defaults, then TOML, then the environment, then flags."""

import contextlib
import difflib
import json
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import SecretStr, ValidationError
from pydantic_core import ErrorDetails

from ctxagent.common.errors import InputError
from ctxagent.common.home import home
from ctxagent.common.records import updated
from ctxagent.common.text import REDACTED, decode_saved_text, without_credentials
from ctxagent.store.config import Config, ModelConfig, Section
from ctxagent.store.keys import OPENAI_VARIABLE, GivenKey, Role, choose_key, origin
from ctxagent.store.repo_config import REPO_CONFIG, granted, reaches_for_credentials

POLICY_CONFIG = "policy.toml"
# A model's folder may come from anyone, so it has no say in where requests go, in the sandbox or in the gate.
POLICY_SETTINGS = {
    "agent": {"prompt", "tools", "tries", "max_steps", "max_output_chars"},
    "model": {"actions", "temperature", "max_reply_tokens"},
}
MAX_CONFIG_BYTES = 1_000_000

Layer = dict[str, Any]
Source = tuple[str, Mapping[str, Any]]
"""Where settings were written, in words, and the settings."""

Settings = TypeVar("Settings", bound=Config)


def _sections(kind: type[Config]) -> dict[str, type[Section]]:
    return {
        name: type(field.default) for name, field in kind.model_fields.items() if isinstance(field.default, Section)
    }


_SECTIONS = _sections(Config)
_ENVIRONMENT = "the environment"


def load_config(
    file: str | os.PathLike[str] | None = None, overrides: Mapping[str, Mapping[str, Any]] | None = None
) -> Config:
    """Read `file` (default: `config.toml` in the state folder), the environment, then `overrides`.

    `overrides` is shaped like the file, as in `{"agent": {"max_steps": 20}}`. A value of None changes nothing.
    """
    sources = user_sources(file)
    default_url = {"model": {"base_url": os.environ.get("OPENAI_BASE_URL") or None}}
    return from_sources(Config, [("OPENAI_BASE_URL", default_url), *sources], overrides or {})


def user_sources(file: str | os.PathLike[str] | None = None) -> list[Source]:
    """The user's configuration file, and then their CTXAGENT_ variables."""
    path = Path(file).expanduser() if file else home() / "config.toml"
    saved = read_toml(path, str(path)) if file or path.exists() else {}
    saved = policy_settings(path.parent) if path.name == POLICY_CONFIG else saved
    validated(Config, saved, str(path))
    variables: Layer = {}
    for variable, layer in _environment_layers():
        variables = merge_settings(variables, layer)
        validated(Config, merge_settings(saved, variables), variable)
    return [(str(path), saved), (_ENVIRONMENT, variables)]


def from_sources(
    kind: type[Settings], sources: Sequence[Source], options: Mapping[str, Any], keys_from: Sequence[Source] = ()
) -> Settings:
    """Merge `sources` and then `options`, and give each server its own key. `keys_from` adds keys and nothing else."""
    merged: Layer = {}
    for source, layer in [*sources, ("the options", options)]:
        merged = _with_whole_urls(merge_settings(merged, layer), merged)
        settings = validated(kind, merged, source)
    model, judge = settings.model, settings.judge
    for url, flag in ((model.base_url, "--base-url URL"), (judge.base_url, "--set judge.base_url=URL")):
        if url and REDACTED in url:
            raise InputError(f"{url} was stored without its query, which may hold a key. Give it again with {flag}.")

    def keys(section: str, url: str | None) -> tuple[GivenKey, ...]:
        # A key among the options is for the server that is in effect, wherever that was named.
        last = ("the options", merge_settings(options, {section: {"base_url": url}}))
        return _given_keys([*sources, last], section) + _given_keys(keys_from, section)

    judges_keys = keys("judge", judge.base_url)
    judges_choice = choose_key(judge.base_url, judges_keys, {}, "main").key if judge.base_url else judge.api_key
    role: Role = "main" if model.base_url else "remembered"
    for_others = tuple(key for key in judges_keys if key.server)
    update: Layer = {
        "model": model.with_keys(keys("model", model.base_url) + _openai_key(model.base_url), role, for_others)
    }
    if judges_choice != judge.api_key:
        update["judge"] = updated(judge, api_key=judges_choice)
    return updated(settings, **update)


def _given_keys(sources: Sequence[Source], section: str) -> tuple[GivenKey, ...]:
    """The last source's key first. A key is for the URL beside it, or else for an earlier URL that has no key yet."""
    keys, keyless_url = [], None
    for source, layer in sources:
        settings = layer.get(section) or {}
        url, key = settings.get("base_url") or keyless_url, settings.get("api_key")
        keyless_url = None if key else url
        if key:
            place = f"CTXAGENT_{section.upper()}_API_KEY" if source == _ENVIRONMENT else source
            keys.append(GivenKey(key if isinstance(key, SecretStr) else SecretStr(key), place, url and origin(url)))
    return tuple(reversed(keys))


def _openai_key(main_url: str | None) -> tuple[GivenKey, ...]:
    """OPENAI_API_KEY is for OPENAI_BASE_URL if that is set, else for the main server, else for OpenAI."""
    if not (text := os.environ.get(OPENAI_VARIABLE)):
        return ()
    if url := os.environ.get("OPENAI_BASE_URL"):
        return (GivenKey(SecretStr(text), OPENAI_VARIABLE, origin(url)),)
    general = GivenKey(SecretStr(text), OPENAI_VARIABLE)
    return (general,) if main_url else (general, GivenKey(general.value, OPENAI_VARIABLE, "https://api.openai.com"))


def _with_whole_urls(merged: Layer, earlier: Layer) -> Layer:
    """A resumed run's URL lacks its credentials. If the user's own settings hold the whole URL, that one is kept."""
    for section in ("model", "judge"):
        whole, now = earlier.get(section, {}).get("base_url"), merged.get(section)
        if whole and isinstance(now, dict) and now.get("base_url") == without_credentials(whole):
            merged = merge_settings(merged, {section: {"base_url": whole}})
    return merged


def with_repo_config(config: Config, repo: Path, *, trusted: bool) -> Config:
    """Fill in the `[environment]` and `[checks]` settings that the user left unset from the repository's own file.

    No repository can ask for a variable. One that was cloned from a URL is not `trusted`, and its set-up gets none
    of the user's index or proxy credentials unless the user asks for that.
    """
    theirs = _repo_settings(repo)
    environment = granted(theirs.environment, config.environment)
    if not trusted or reaches_for_credentials(repo):
        environment = environment.distrusted()
    checks = updated(theirs.checks, **config.checks.model_dump(exclude_unset=True))
    return updated(config, environment=environment, checks=checks)


def _repo_settings(repo: Path) -> Config:
    path, source = repo / REPO_CONFIG, f"the repository's {REPO_CONFIG}"
    if not os.path.isfile(path):
        return Config()
    if not path.resolve().is_relative_to(repo.resolve()):
        raise InputError(f"{REPO_CONFIG} in the repository is a link to a file outside it. Make it a plain file.")
    layer = read_toml(path, source)
    if forbidden := sorted(set(layer) & set(_SECTIONS) - {"environment", "checks"}):
        raise InputError(
            f"{REPO_CONFIG} in the repository sets [{forbidden[0]}], but a repository may only set [environment] "
            f"and [checks]. Move that section to {home() / 'config.toml'}, or pass it with --config."
        )
    return validated(Config, layer, source)


def with_policy_config(config: Config, folder: Path) -> Config:
    """Fill in what the user left unset from a trained policy's own file, so that it meets the prompt it knows."""
    settings = policy_settings(folder)
    wanted = validated(Config, settings, str(folder / POLICY_CONFIG))
    sections = {}
    for name, keys in POLICY_SETTINGS.items():
        ours: Section = getattr(config, name)
        theirs = getattr(wanted, name).model_dump(include=keys - ours.model_fields_set, exclude_unset=True)
        sections[name] = updated(ours, **theirs)
    return updated(config, **sections) if settings else config


def policy_settings(folder: Path) -> Layer:
    """Read a policy's own file, if it has one. A file that names no form dates from when text was the only one."""
    path = folder / POLICY_CONFIG
    return merge_settings({"model": {"actions": "text"}}, read_toml(path, str(path))) if os.path.isfile(path) else {}


def with_trained_form(model: ModelConfig, folder: Path) -> ModelConfig:
    """Take only the form of actions from a policy's own file, unless one has been chosen."""
    if model.actions != "auto":
        return model
    return updated(model, actions=with_policy_config(Config(), folder).model.actions)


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


def merge_settings(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Layer:
    """Lay `upper` over `lower`. Tables merge key by key, and a value of None changes nothing."""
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
    return f"`{name}` is not a setting. " + (
        f"Did you mean `{close[0]}`?" if close else "See docs/reference/settings.md."
    )


def policy_toml(settings: Mapping[str, Any]) -> str:
    """The text of a `policy.toml`, from those of the settings that a policy may bring."""
    lines, settings = ["version = 1"], merge_settings({"model": {"actions": "auto"}}, settings)
    for section, keys in POLICY_SETTINGS.items():
        values = [f"{key} = {json.dumps(value)}" for key, value in settings.get(section, {}).items() if key in keys]
        lines += ["", f"[{section}]", *values] if values else []
    return "\n".join(lines) + "\n"
