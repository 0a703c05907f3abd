"""Where a night's policies are sampled: on the vLLM that serves the team, or in this process."""

import contextlib
import ctypes
import gc
import hashlib
from collections.abc import AsyncIterator
from pathlib import Path

from ctxagent.agent.events import Listener, ignore
from ctxagent.agent.policies import managed
from ctxagent.agent.policies.adapters import load_adapter, loaded_adapters, unload_adapter
from ctxagent.agent.policies.endpoint import Endpoint
from ctxagent.agent.policies.served import find_model
from ctxagent.agent.policies.trained import read_adapter
from ctxagent.store.config import ModelConfig
from ctxagent.store.errors import InputError, ModelError
from ctxagent.store.night import nightly_root
from ctxagent.store.registry import Registry, digests
from ctxagent.training.checks import check_server
from ctxagent.training.nightly.settings import Settings

_TRIAL = "ctxagent-trial-"
_OWN_SERVERS_SHARE = 0.45  # Training takes the rest of the card.


class Host:
    """Without an `endpoint`, models run in this process."""

    def __init__(self, endpoint: Endpoint | None = None) -> None:
        self.endpoint = endpoint

    def reaching(self, config: ModelConfig) -> ModelConfig:
        where = self.endpoint.config if self.endpoint else ModelConfig()
        return config.model_copy(update={"base_url": where.base_url, "api_key": where.api_key})

    @contextlib.asynccontextmanager
    async def sampling(self, model: str, config: ModelConfig) -> AsyncIterator[ModelConfig]:
        """On a server an adapter is loaded under a name that no client takes for the promoted policy."""
        async with contextlib.AsyncExitStack() as stack:
            if self.endpoint and read_adapter(model):
                model = await stack.enter_async_context(on_trial(self.endpoint, Path(model)))
            elif self.endpoint:
                model = (await find_model(self.endpoint)).name
            else:
                stack.callback(_release_memory)
            yield self.reaching(config).model_copy(update={"name": model})

    async def check(self) -> None:
        if self.endpoint:
            await loaded_adapters(self.endpoint)


def _release_memory() -> None:
    """glibc would keep the gigabytes of a model's cache, which the training process needs next."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.asynccontextmanager
async def on_trial(endpoint: Endpoint, folder: Path) -> AsyncIterator[str]:
    name = _TRIAL + hashlib.sha256(ascii((str(folder), digests(folder))).encode()).hexdigest()[:12]
    await load_adapter(endpoint, name, folder)
    try:
        yield name
    finally:
        with contextlib.suppress(ModelError):  # The next night unloads it.
            await unload_adapter(endpoint, name)


def team_server(config: ModelConfig, base: str | None) -> ModelConfig | None:
    """The one that is named, else a running `ctxagent serve` of `base`, else the one that was last named."""
    config, running = config.model_copy(update={"name": None}), managed.running_server()
    if config.base_url:
        return config
    if running and base in (None, running.base):
        if not running.takes_adapters:
            raise InputError("`ctxagent serve` runs with `serve.lora_rank = 0`. Start it again without that.")
        return running.applied_to(config).model_copy(update={"name": None})
    remembered = Registry().promotions().server
    return config.model_copy(update={"base_url": remembered}) if remembered else None


@contextlib.asynccontextmanager
async def open_host(settings: Settings, base: str, on_vllm: bool | None, listener: Listener) -> AsyncIterator[Host]:
    """`on_vllm` is how a night that is being resumed began."""
    server = team_server(settings.model, base) if on_vllm is not False else None
    async with contextlib.AsyncExitStack() as stack:
        if not server and settings.rollouts.sampler == "server":
            server = await _own_server(stack, settings, base, listener)
        if not server:
            if on_vllm:
                raise ModelError("This night began on a vLLM server, which is not running. Start it again.")
            yield Host()
            return
        endpoint = await stack.enter_async_context(Endpoint(server, ignore))
        await check_server(settings.recipe(model=dict(server)), base, listener)
        for name, folder in (await loaded_adapters(endpoint)).items():  # Left by a night that was killed.
            if name.startswith(_TRIAL) or Path(folder).is_relative_to(nightly_root()):
                await unload_adapter(endpoint, name)
        yield Host(endpoint)


async def _own_server(
    stack: contextlib.AsyncExitStack, settings: Settings, base: str, listener: Listener
) -> ModelConfig:
    serve = settings.serve
    has_own_cards = serve.gpus and settings.nightly.gpus and not set(serve.gpus) & set(settings.nightly.gpus)
    share = serve.gpu_share or (None if has_own_cards else _OWN_SERVERS_SHARE)
    private = {"host": "127.0.0.1", "port": 0, "gpu_share": share, "lora_rank": settings.lora.rank}
    config = settings.recipe(model={"name": base}, serve=private)
    server, _ = await stack.enter_async_context(managed.managed_server(config, listener, takes_adapters=True))
    return server.applied_to(config.model).model_copy(update={"name": None})
