"""Keeping a vLLM server in step with the registry. Clients learn the promoted policy from its list of models."""

import asyncio
import contextlib
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

from ctxagent.common.errors import CtxagentError
from ctxagent.common.events import Notice, Notify
from ctxagent.models.adapters import load_adapter, loaded_adapters, unload_adapter
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.errors import Rejected
from ctxagent.store.registry import DamagedPolicyError, Registry

SECONDS_BETWEEN_LOOKS = 2


def adapters_in_service(registry: Registry, retire_after: float, base: str | None = None) -> dict[str, Path]:
    """Return the adapters' folders by name, the promoted one first. With `base`, only adapters on that model."""
    registry.served()
    adapters = {}
    for promotion in registry.promotions().in_service(datetime.now(UTC), retire_after):
        if base in (None, registry.lineage(promotion.policy).base):
            with contextlib.suppress(DamagedPolicyError):
                adapters[promotion.served_name] = registry.verified_folder(promotion.policy)
    return adapters


async def sync(endpoint: Endpoint, retire_after: float, listener: Notify, base: str | None = None) -> None:
    """Load the adapters in service, and then unload retired ones that this registry once promoted."""
    registry, loaded = Registry(), await loaded_adapters(endpoint)
    for name, folder in (await asyncio.to_thread(adapters_in_service, registry, retire_after, base)).items():
        if name not in loaded:
            await load_adapter(endpoint, name, folder)
            listener(Notice(f"Loaded {name} into {endpoint.name}."))
    promotions = registry.promotions()
    retired = {each.served_name for each in promotions.history}
    retired -= {each.served_name for each in promotions.in_service(datetime.now(UTC), retire_after)}
    for name in sorted(retired & loaded.keys()):
        with contextlib.suppress(Rejected):  # Another process was quicker.
            await unload_adapter(endpoint, name)
            listener(Notice(f"Unloaded {name}, which is retired."))


async def keep_in_sync(endpoint: Endpoint, retire_after: float, listener: Notify, base: str | None = None) -> NoReturn:
    """Sync whenever the server or the registry has changed. A problem is reported once, and does not end this."""
    settled: object = None
    problem = ""
    while True:
        try:
            if (seen := (await loaded_adapters(endpoint), _registry_state(retire_after))) != settled:
                await sync(endpoint, retire_after, listener, base)
                settled = seen
            problem = ""
        except (CtxagentError, OSError) as error:
            settled = None
            if problem != (problem := str(error)):
                listener(Notice(f"Warning: {problem}"))
        await asyncio.sleep(SECONDS_BETWEEN_LOOKS)


def _registry_state(retire_after: float) -> object:
    """vLLM reads an adapter again when its cache has dropped it, so a changed file must be noticed at once."""
    registry = Registry()
    serving = registry.promotions().in_service(datetime.now(UTC), retire_after)
    files = sorted(path for each in serving for path in registry.folder(each.policy).glob("*"))
    return serving, [(path, path.stat().st_mtime_ns) for path in files]
