"""Finding the user's secrets in their settings and their environment."""

import os
from collections.abc import Iterable, Iterator, Mapping

from pydantic import BaseModel, SecretStr

from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.redaction.values import secrets_in_urls, secrets_in_variables
from ctxagent.store.config import Config, EnvironmentConfig
from ctxagent.store.config_sources import load_config


def redactor_for(config: Config | None = None, snapshot_secrets: Iterable[str] = ()) -> Redactor:
    """A redactor that knows the environment's credentials, the configuration's, and a snapshot's `secrets`."""
    values = [*secrets_in_variables(os.environ), *snapshot_secrets]
    if config:
        values += secrets_in_settings(config)
        values += updated(config.model, base_url=None).secrets  # With the keys for other servers.
        values += (os.environ.get(name, "") for name in config.environment.secrets)
    return Redactor(values, hides_all_from_model=bool(config and config.agent.redact))


def users_redactor() -> Redactor:
    """A redactor for a command that needs no settings, and so must not fail at a mistake in them."""
    try:
        return redactor_for(load_config())
    except InputError:
        return redactor_for()


def secrets_in_settings(value: object) -> Iterator[str]:
    """Find keys and URLs' credentials in settings, whether they are validated or as they were written."""
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, str):
        yield from secrets_in_urls(value)
    elif isinstance(value, EnvironmentConfig):  # Its variables are meant for the model, and a replay needs them.
        yield from secrets_in_settings([item for name, item in value if name not in ("variables", "services")])
    elif isinstance(value, BaseModel):
        yield from secrets_in_settings(dict(value))
    elif isinstance(value, Mapping):
        yield from secrets_in_variables({str(name): item for name, item in value.items() if isinstance(item, str)})
        yield from secrets_in_settings(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in_settings(item)
