"""What `ctxagent policy` does: promotion, rollback and export, and keeping the team's server up to date."""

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
    """Serve `policy` from now on. If there is a server, it must first take the adapter and answer with it."""
    registry = Registry()
    base, over = registry.lineage(policy).base, registry.promotions().current
    if over and over.policy == policy:
        raise InputError(f"{policy} is served already.")
    folder = await asyncio.to_thread(registry.verified_folder, policy)
    if server := team_server(config.model, base):
        async with Endpoint(server, listener) as endpoint, on_trial(endpoint, folder) as name:
            await endpoint.request("completions", {"model": name, "prompt": "def", "max_tokens": 1})
    return await _with_server_updated(
        await asyncio.to_thread(registry.promote, policy, "promote", over), config, listener
    )


async def roll_back(config: Config, listener: Listener) -> Promotion | None:
    """Go back one version, even if the server is down."""
    now = await asyncio.to_thread(Registry().roll_back)
    return now and await _with_server_updated(now, config, listener)


async def sync(config: Config, listener: Listener, *, watch: bool) -> None:
    """Bring the server up to date, once or with `watch` until this is cancelled."""
    if not (server := team_server(config.model, None)):
        raise InputError("No server is known. Pass --base-url, or run `ctxagent serve`, which needs no sync.")
    async with Endpoint(server, ignore) as endpoint:
        if watch:
            _remember_server(config)
            await promoted.keep_in_sync(endpoint, config.serve.retire_after, listener)
        await promoted.sync(endpoint, config.serve.retire_after, listener)
    _remember_server(config)


async def update_server(config: Config, base: str, listener: Listener) -> str | None:
    """Bring the server up to date, if there is one. Return a warning if that fails."""
    if not (server := team_server(config.model, base)):
        return None
    try:
        async with Endpoint(server, ignore) as endpoint:
            await promoted.sync(endpoint, config.serve.retire_after, listener, base)
    except ModelError as error:
        return f"The server is not up to date. {error} Then run `ctxagent policy sync`."
    _remember_server(config)
    return None


def export(policy: str, out: Path) -> None:
    """Copy a version out as a standard PEFT folder, with its lineage and settings."""
    registry = Registry()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists, and is not an empty folder. Choose another --out.")
    lineage, folder = registry.lineage(policy), registry.verified_folder(policy)
    out.mkdir(parents=True, exist_ok=True)
    for name in lineage.files:
        shutil.copyfile(folder / name, out / name)
    (out / LINEAGE_NAME).write_text(lineage.model_dump_json(indent=1) + "\n", encoding="utf-8")


async def _with_server_updated(promotion: Promotion, config: Config, listener: Listener) -> Promotion:
    if warning := await update_server(config, Registry().lineage(promotion.policy).base, listener):
        listener(Notice(f"Warning: {warning}"))
    return promotion


def _remember_server(config: Config) -> None:
    if config.model.base_url:
        Registry().remember_server(server_address(config.model.base_url))
