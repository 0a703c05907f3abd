"""Making the newest weights available for one batch of rollouts."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

import torch
from accelerate.utils import broadcast_object_list

from ctxagent.agent.policies.tokens import TokenPolicy
from ctxagent.common.errors import ModelError
from ctxagent.common.events import ignore
from ctxagent.common.files import remove_tree
from ctxagent.models.adapters import load_adapter, unload_adapter
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.listing import ServedModel, find_model
from ctxagent.models.local.model import LocalModel
from ctxagent.models.local.sampler import Sampler
from ctxagent.models.tokens import Engine, TokenModel
from ctxagent.models.vllm import VllmModel
from ctxagent.store.config import Config
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.model import save_adapter
from ctxagent.training.recipe import Recipe


class CurrentPolicy(NamedTuple):
    """The newest weights. Without a `policy`, `config` names a server, which rollouts reach as `solve` does."""

    config: Config
    model: TokenModel
    policy: TokenPolicy | None = None


@contextlib.asynccontextmanager
async def current_weights(trainer: Any, recipe: Recipe, folder: TrainingFolder) -> AsyncIterator[CurrentPolicy]:
    if recipe.rollouts.sampler == "server":
        async with _served(trainer, recipe, folder) as current:
            yield current
        return
    config = recipe.for_rollouts(f"step {trainer.state.global_step}")
    if recipe.rollouts.sampler == "local":
        sampling = _local(trainer)
    else:
        sampling = _colocated_adapter(trainer, recipe, folder) if recipe.lora.rank else _colocated(trainer)
    with sampling as engine:
        model = LocalModel(config.model, config.model.window, trainer.model, trainer.sampling_tokenizer, engine=engine)
        yield CurrentPolicy(config, model, await TokenPolicy.create(model))


@contextlib.contextmanager
def _local(trainer: Any) -> Iterator[Engine]:
    """Sample in this process, with a new sampler each time, so that nothing cached outlives the weights."""
    trainer.model.eval()
    try:
        yield Sampler(trainer.model, trainer.sampling_tokenizer, trainer.vision)
    finally:
        trainer.model.train()


@contextlib.contextmanager
def _colocated(trainer: Any) -> Iterator[Engine]:
    """Wake the vLLM in this process, and let it give its memory back afterwards.

    TRL has just sent it the weights and reset its prefix cache.
    """
    from ctxagent.training.rl.colocated import ColocatedEngine

    generation = trainer.vllm_generation
    if generation.enable_sleep_mode:
        generation.llm.wake_up(tags=["kv_cache"])
    yield ColocatedEngine(generation.llm, trainer.image_tokens)
    if generation.enable_sleep_mode:
        generation.llm.sleep(level=2)


@contextlib.contextmanager
def _colocated_adapter(trainer: Any, recipe: Recipe, folder: TrainingFolder) -> Iterator[Engine]:
    """Give the vLLM in this process the adapter as it is. While training runs, its base weights wait in main memory."""
    from vllm.lora.request import LoRARequest

    from ctxagent.training.rl.colocated import ColocatedEngine, with_adapters

    name, has_gpu = _saved_adapter(trainer, folder), torch.cuda.is_available()
    trainer.accelerator.wait_for_everyone()
    torch.cuda.empty_cache()
    if trainer.adapter_vllm is None:
        trainer.adapter_vllm = with_adapters(trainer.model, recipe, trainer.accelerator)
    elif has_gpu:
        trainer.adapter_vllm.wake_up()
    adapter = LoRARequest(name, trainer.state.global_step + 1, str(folder.adapters / name))
    yield ColocatedEngine(trainer.adapter_vllm, trainer.image_tokens, adapter)
    trainer.adapter_vllm.llm_engine.remove_lora(adapter.lora_int_id)
    if has_gpu:
        trainer.adapter_vllm.sleep(level=1)


def _saved_adapter(trainer: Any, folder: TrainingFolder) -> str:
    """Have the first process save the adapter under a new name, since vLLM's prefix cache is keyed by the name."""
    (name,) = broadcast_object_list([f"ctxagent-step-{trainer.state.global_step}-{secrets.token_hex(4)}"])
    if trainer.is_world_process_zero():
        remove_tree(folder.adapters)
        save_adapter(trainer.model, folder.adapters / name)
    return str(name)


@contextlib.asynccontextmanager
async def _served(trainer: Any, recipe: Recipe, folder: TrainingFolder) -> AsyncIterator[CurrentPolicy]:
    endpoint = Endpoint(recipe.for_rollouts(None).model, ignore)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(endpoint.close)
        if recipe.lora.rank:
            name = _saved_adapter(trainer, folder)
            if trainer.is_world_process_zero():
                await load_adapter(endpoint, name, folder.adapters / name)
                stack.push_async_callback(_unload_if_possible, endpoint, name)
            trainer.accelerator.wait_for_everyone()
        else:
            name = (await find_model(endpoint)).name
        yield CurrentPolicy(recipe.for_rollouts(name), VllmModel(endpoint, ServedModel(name), trainer.image_tokens))
        trainer.accelerator.wait_for_everyone()


async def _unload_if_possible(endpoint: Endpoint, name: str) -> None:
    with contextlib.suppress(ModelError):  # A server that has died is reported by the rollouts, or the next load.
        await unload_adapter(endpoint, name)
