"""The settings of work that is resumed. A run's folder may come from anyone, and can then ask for nothing."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError
from ctxagent.common.home import state_dir
from ctxagent.common.records import updated
from ctxagent.store.config import Config
from ctxagent.store.config_sources import load_config, merge_settings
from ctxagent.store.keys import origin

# Each of these hands over something of the user's: a variable, a file, a folder, or a say in a program on the host.
_GRANTS = {
    "environment": ("secrets", "credentials"),
    "sandbox": ("mounts", "let_in"),
    "serve": ("vllm_args",),
    "share": ("place",),
}


def remember_as_own(repo: str, stored: Mapping[str, Any]) -> None:
    """Note in the state folder that the user chose these settings for this repository."""
    _mark(repo, stored).mkdir(exist_ok=True)


def is_own(repo: str, stored: Mapping[str, Any]) -> bool:
    return _mark(repo, stored).exists()


def load_resumed_config(
    repo: str, stored: Mapping[str, Any], file: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> Config:
    """The run's settings stand between the user's and `overrides`. Only their own run keeps what it was granted."""
    defaults = {"agent": {"best_of": 1}}  # Defaults are not stored.
    config = load_config(file, merge_settings(merge_settings(defaults, stored), overrides))
    if is_own(repo, stored):
        return config
    users = load_config(file, overrides)
    for section, keys in _GRANTS.items():
        for key in keys:
            wanted = getattr(getattr(config, section), key)
            if wanted and wanted != getattr(getattr(users, section), key):
                raise InputError(
                    f"That run is not known to be yours, and it asks for `{section}.{key}` = {json.dumps(wanted)}. "
                    f"Say what it may have with --set {section}.{key}=VALUE."
                )
    shared = [name for name in config.environment.share if name in users.environment.share]
    environment = updated(config.environment, share=shared)
    update: dict[str, Any] = {"environment": environment}
    if environment.setup != users.environment.setup:
        update["environment"] = environment.distrusted()
    if origin(config.model.base_url) != origin(users.model.base_url):
        update["model"] = updated(
            users.model.at(config.model.base_url), **{name: value for name, value in config.model if name != "api_key"}
        )
    if origin(config.judge.base_url) != origin(users.judge.base_url):
        update["judge"] = updated(config.judge, api_key=None)
    return updated(config, **update)


def load_revised_config(
    repo: str, stored: Mapping[str, Any], file: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> Config:
    """A new round needs nothing of the last one's server or set-up, so someone else's run hands on only its kind."""
    if is_own(repo, stored):
        return load_resumed_config(repo, stored, file, overrides)
    kind = (stored.get("agent") or {}).get("kind")
    return load_config(file, merge_settings({"agent": {"kind": kind}} if kind else {}, overrides))


def _mark(repo: str, stored: Mapping[str, Any]) -> Path:
    """It covers who gets something of the user's and what counts as proven. A resumed run may change its limits."""
    sections = {name: stored.get(name) for name in (*_GRANTS, "model", "judge")}
    for name, keys in (("model", ["base_url"]), ("judge", ["base_url"]), ("sandbox", _GRANTS["sandbox"])):
        section = sections[name] or {}
        sections[name] = [section.get(key) for key in keys]
    agent = stored.get("agent") or {}
    guards = {"checks": stored.get("checks"), "evidence": agent.get("evidence")}
    sections |= {name: value for name, value in guards.items() if value}  # Marks without them stay valid.
    name = digest(json.dumps([repo, sections], sort_keys=True))
    return state_dir("own-settings") / name


def first_difference(earlier: dict[str, Any], now: dict[str, Any]) -> tuple[str, Any] | None:
    """Find a setting that has changed. Returns its dotted key and its earlier value."""
    before, after = dict(_flatten(earlier)), dict(_flatten(now))
    key = next((key for key in [*after, *before] if before.get(key) != after.get(key)), None)
    return None if key is None else (key, before.get(key, "the default"))


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
