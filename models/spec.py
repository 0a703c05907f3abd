"""How an option names a model: as NAME or a folder, NAME@local, or NAME@URL#KEY_VARIABLE."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import SecretStr

from ctxagent.common.errors import InputError
from ctxagent.store.config import ModelConfig
from ctxagent.store.keys import GivenKey, origin

LOCAL = "local"

_SPEC = re.compile(r"@(?:(local)\Z|(https?://[^#]*)(?:#(.*))?)", re.DOTALL | re.IGNORECASE)


class ModelSpec(NamedTuple):
    """`place` is a URL, LOCAL, or None if the spec leaves that to the settings. `key` is for that URL alone."""

    name: str | None
    place: str | None
    key: GivenKey | None


def parse_model_spec(spec: str) -> ModelSpec:
    spec = spec.strip()
    if not (found := _SPEC.search(spec)):
        return ModelSpec(spec or None, None, None)
    name, (local, url, variable) = spec[: found.start()] or None, found.groups()
    if variable is None:
        return ModelSpec(name, LOCAL if local else url, None)
    if not os.environ.get(variable):  # The name is left out of the message, in case it is the key itself.
        raise InputError("What follows `#` after a URL must name an environment variable that holds the key. Set it.")
    return ModelSpec(name, url, GivenKey(SecretStr(os.environ[variable]), f"#{variable}", origin(url)))


def model_of(spec: str, configure: Callable[[dict[str, Any]], ModelConfig]) -> ModelConfig:
    """Return the settings for the model that `spec` names. `configure` adds its argument to the user's settings."""
    name, place, key = parse_model_spec(spec)
    config = configure({"name": name})
    return config.at(None if place == LOCAL else place, key=key) if place else config


def model_folder(name: str | None) -> Path | None:
    """Return the folder that a model's name stands for, if it is one."""
    return Path(os.path.expanduser(name)) if name and os.path.isdir(os.path.expanduser(name)) else None


def file_stamps(name: str | None) -> list[tuple[str, int, int]]:
    """List the name, size and time of a model folder's files, which change if it is trained again."""
    folder = model_folder(name)
    files = sorted(filter(Path.is_file, folder.iterdir())) if folder else []
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
