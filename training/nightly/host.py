"""Where a night's policies are sampled: on the vLLM that serves the team, or in this process."""

import contextlib
import ctypes
import gc
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from ctxagent.agent.events import Listener
from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import ignore
from ctxagent.common.records import updated
from ctxagent.models.adapters import base_of, load_adapter, loaded_adapters, read_adapter, unload_adapter
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.gpus import gpus
from ctxagent.models.listing import find_model
from ctxagent.models.serving import managed
from ctxagent.store.config import ModelConfig
from ctxagent.store.config_sources import with_trained_form
from ctxagent.store.night import Night, nightly_root
from ctxagent.store.registry import Registry, file_digests
from ctxagent.training.checks import check_server
from ctxagent.training.nightly.settings import NightSettings

_TRIAL = "ctxagent-trial-"
# Of a card's memory. The rest of it goes to the processes' CUDA contexts.
WHOLE_CARD, OWN_SERVERS_SHARE, _LEAST_SHARE = 0.95, 0.33, 0.1


@dataclass(frozen=True)
class Host:
    """A vLLM server, or without an `endpoint` this process. `training_share` caps training's memory on each card."""

    endpoint: Endpoint | None = None
    training_share: float | None = None

    def connected(self, config: ModelConfig) -> ModelConfig:
        """Return `config` with this host's address and key."""
        where = self.endpoint.config if self.endpoint else ModelConfig()
        return updated(config, base_url=where.base_url, api_key=where.api_key)

    @contextlib.asynccontextmanager
    async def sampling(self, model: str, config: ModelConfig) -> AsyncIterator[ModelConfig]:
        """Make `model` available on this host for the block, and yield the settings that reach it."""
        config = with_trained_form(config, Path(model))
        async with contextlib.AsyncExitStack() as stack:
            if self.endpoint and read_adapter(model):
                model = await stack.enter_async_context(on_trial(self.endpoint, Path(model)))
            elif self.endpoint:
                model = (await find_model(self.endpoint)).name
            else:
                stack.callback(_release_memory)
            yield updated(self.connected(config), name=model)

    async def check(self) -> None:
        """Raise ModelError if the server has gone down."""
        if self.endpoint:
            await loaded_adapters(self.endpoint)


def _release_memory() -> None:
    """Give a model's gigabytes back to the system. glibc would keep them, and training needs them next."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.asynccontextmanager
async def on_trial(endpoint: Endpoint, folder: Path) -> AsyncIterator[str]:
    """Load an adapter for the block, under a name that no client takes for the promoted policy, and yield that."""
    name = trial_name(folder, file_digests(folder))
    await load_adapter(endpoint, name, folder)
    try:
        yield name
    finally:
        with contextlib.suppress(ModelError):  # The next night unloads it.
            await unload_adapter(endpoint, name)


def trial_name(folder: Path, files: dict[str, str]) -> str:
    """Name an adapter by its folder and its files' digests. A resumed batch must meet the same name."""
    return _TRIAL + digest_of_value((str(folder), files), 12)


def team_server(config: ModelConfig, base: str | None) -> ModelConfig | None:
    """Find the server: that of `config`, else a running `ctxagent serve` of `base`, else the one last named."""
    config, running = updated(config, name=None), managed.running_server()
    if config.base_url:
        return config
    if running and base in (None, running.base):
        if not running.takes_adapters:
            raise InputError("`ctxagent serve` runs with `serve.lora_rank = 0`. Start it again without that.")
        return updated(running.applied_to(config), name=None)
    remembered = Registry().promotions().server
    return updated(config, base_url=remembered) if remembered else None


@contextlib.asynccontextmanager
async def open_host(settings: NightSettings, night: Night, listener: Listener) -> AsyncIterator[Host]:
    """Find or start the night's host. A night that is resumed keeps to the kind of host that it began on."""
    base, has_begun = base_of(night.start), "tasks" in night.stages
    server = team_server(settings.model, base) if night.on_vllm or not has_begun else None
    ours = managed.running_server()
    ours = ours if ours and server and ours.base_url == server.base_url else None
    async with contextlib.AsyncExitStack() as stack:
        if not server and settings.rollouts.sampler == "server":
            ours = await _own_server(stack, settings, night.start, listener)
            server = updated(ours.applied_to(settings.model), name=None)
        if not server:
            if night.on_vllm and has_begun:
                raise ModelError("This night began on a vLLM server, which is not running. Start it again.")
            yield Host(None, settings.nightly.gpu_share)
            return
        endpoint = await stack.enter_async_context(Endpoint(server, ignore))
        await check_server(settings.recipe(model=dict(server)), base, listener)
        loaded = await loaded_adapters(endpoint)
        for name, folder in loaded.items():  # Left by a night that was killed.
            if name.startswith(_TRIAL) or Path(folder).is_relative_to(nightly_root()):
                await unload_adapter(endpoint, name)
        if not night.incumbent:
            _check_start(night.start, ours, loaded)
        yield Host(endpoint, _training_share(settings, ours))


def _check_start(start: str, ours: managed.ManagedServer | None, loaded: dict[str, str]) -> None:
    """Check that the team is served the night's starting model, which is the incumbent until the first promotion."""
    if ours and os.path.realpath(os.path.expanduser(ours.model)) != os.path.realpath(start):
        raise InputError(
            f"`ctxagent serve` serves {ours.model}, and this night would compare with {start}. Give both one --model."
        )
    if read_adapter(start) and start not in map(os.path.realpath, loaded.values()):
        raise InputError(
            f"The server does not serve {start}, so a candidate that beats it could be worse than what is served. "
            "Load it there, or start from the server's own model and put it through the gate with --candidate."
        )


def _training_share(settings: NightSettings, ours: managed.ManagedServer | None) -> float | None:
    """Work out training's share of a card. It leaves vLLM's share free, so that vLLM can restart during the night."""
    wanted = settings.nightly.gpu_share
    if not ours or not gpus() or not set(ours.gpus or [0]) & set(settings.nightly.gpus or [0]):
        return wanted
    left = WHOLE_CARD - (ours.gpu_share or WHOLE_CARD)
    if left + 1e-9 < (wanted or _LEAST_SHARE):
        raise InputError(
            "vLLM leaves too little of its card for training. Start `ctxagent serve` with --set serve.gpu_share=0.33, "
            "or give each its own cards with `serve.gpus` and `nightly.gpus`."
        )
    return wanted or left


async def _own_server(
    stack: contextlib.AsyncExitStack, settings: NightSettings, model: str, listener: Listener
) -> managed.ManagedServer:
    """Start a private vLLM, which stops when `stack` closes."""
    serve = settings.serve
    has_own_cards = not set(serve.gpus or [0]) & set(settings.nightly.gpus or [0])
    share = serve.gpu_share or (None if has_own_cards else OWN_SERVERS_SHARE)
    private = {"host": "127.0.0.1", "port": 0, "gpu_share": share, "lora_rank": settings.lora.rank}
    config = settings.recipe(model={"name": model}, serve=private)
    return (await stack.enter_async_context(managed.managed_server(config, listener, takes_adapters=True)))[0]
