"""Parsing NAME, NAME@local and NAME@URL#VARIABLE, by which an option names a model and its server."""

import os
import re
from typing import NamedTuple

from pydantic import SecretStr

from ctxagent.common.errors import InputError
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
