"""Promotion and rollback, with the server that is to serve the result."""

import asyncio
import shutil
from pathlib import Path

from ctxagent.agent.events import Listener
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import Notice, ignore
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.serving import promoted
from ctxagent.models.trained import server_address
from ctxagent.store.config import Config
from ctxagent.store.policy import Promotion
from ctxagent.store.registry import LINEAGE_NAME, Registry
from ctxagent.training.nightly.host import on_trial, team_server


async def promote(policy: str, config: Config, listener: Listener) -> Promotion:
    """Nothing changes unless the server has taken the adapter, and answered with it."""
    registry = Registry()
    base, over = registry.lineage(policy).base, registry.promotions().current
    if over and over.policy == policy:
        raise InputError(f"{policy} is served already.")
    folder = await asyncio.to_thread(registry.mended, policy)
    if server := team_server(config.model, base):
        async with Endpoint(server, listener) as endpoint, on_trial(endpoint, folder) as name:
            await endpoint.request("completions", {"model": name, "prompt": "def", "max_tokens": 1})
    return await _announced(await asyncio.to_thread(registry.promote, policy, "promote", over), config, listener)


async def roll_back(config: Config, listener: Listener) -> Promotion | None:
    """A server that is down does not hold it up."""
    now = await asyncio.to_thread(Registry().roll_back)
    return now and await _announced(now, config, listener)


async def sync(config: Config, listener: Listener, *, watch: bool) -> None:
    if not (server := team_server(config.model, None)):
        raise InputError("No server is known. Pass --base-url, or run `ctxagent serve`, which needs no sync.")
    async with Endpoint(server, ignore) as endpoint:
        if watch:
            _remember(config)
            await promoted.keep_in_sync(endpoint, config.serve.retire_after, listener)
        await promoted.sync(endpoint, config.serve.retire_after, listener)
    _remember(config)


async def update_server(config: Config, base: str, listener: Listener) -> str | None:
    """Returns a warning if the server could not be brought up to date."""
    if not (server := team_server(config.model, base)):
        return None
    try:
        async with Endpoint(server, ignore) as endpoint:
            await promoted.sync(endpoint, config.serve.retire_after, listener, base)
    except ModelError as error:
        return f"The server is not up to date. {error} Then run `ctxagent policy sync`."
    _remember(config)
    return None


def export(policy: str, out: Path) -> None:
    """A standard PEFT folder, with its lineage and settings."""
    registry = Registry()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists, and is not an empty folder. Choose another --out.")
    lineage, folder = registry.lineage(policy), registry.mended(policy)
    out.mkdir(parents=True, exist_ok=True)
    for name in lineage.files:
        shutil.copyfile(folder / name, out / name)
    (out / LINEAGE_NAME).write_text(lineage.model_dump_json(indent=1) + "\n", encoding="utf-8")


async def _announced(promotion: Promotion, config: Config, listener: Listener) -> Promotion:
    if warning := await update_server(config, Registry().lineage(promotion.policy).base, listener):
        listener(Notice(f"Warning: {warning}"))
    return promotion


def _remember(config: Config) -> None:
    if config.model.base_url:
        Registry().remember_server(server_address(config.model.base_url))
