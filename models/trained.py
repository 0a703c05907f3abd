"""Which trained policy answers when the user names no model, and the settings that a trained policy brings."""

from pathlib import Path

from ctxagent.common.records import updated
from ctxagent.common.text import without_credentials
from ctxagent.models.adapters import STARTER
from ctxagent.models.connect import route
from ctxagent.models.serving import managed
from ctxagent.store.config import Config, ModelConfig
from ctxagent.store.config_sources import POLICY_CONFIG, with_policy_config
from ctxagent.store.registry import Registry


def with_trained_settings(config: Config) -> Config:
    """Add the prompt and settings of the policy that will answer: a folder's, the promoted one's or the starter's."""
    model = config.model
    if model.name and not model.base_url:
        return with_policy_config(config, Path(model.name).expanduser())
    if not model.name and (promoted := with_promoted_policy(config)):
        return promoted
    if (chosen := route(model)) == "serve" and (server := managed.running_server()):
        return with_policy_config(config, Path(server.model).expanduser())
    return with_policy_config(config, STARTER) if chosen == "cpu" else config


def with_promoted_policy(config: Config) -> Config | None:
    """Point the settings at the promoted policy. On a server the name is left out, since the server lists it.

    Returns None if nothing is promoted, or if another endpoint or model was chosen.
    """
    registry = Registry()
    promotions, url = registry.promotions(), config.model.base_url
    if not promotions.current or (url and server_address(url) != server_address(promotions.server or "")):
        return None
    lineage, running = registry.lineage(promotions.current.policy), None if url else managed.running_server()
    if running and running.base != lineage.base:
        return None
    model = config.model
    if url or running or promotions.server:
        folder = registry.verified_folder(lineage.id, only=POLICY_CONFIG)
        model = model if url or running else model.at(promotions.server, "remembered")
    else:
        folder = registry.folder((registry.served() or promotions.current).policy)
        model = updated(model, name=str(folder))
    return with_policy_config(updated(config, model=model), folder)


def for_remembered_server(model: ModelConfig) -> ModelConfig:
    """Return the settings without an endpoint, and with the key that the promoted policy's server may be sent."""
    return updated(model.at(Registry().promotions().server, "remembered"), base_url=None)


def server_address(url: str) -> str:
    """Return the form in which the registry remembers a server."""
    return without_credentials(url).rstrip("/")
