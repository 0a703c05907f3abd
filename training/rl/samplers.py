"""Making the newest weights available for one batch of rollouts."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple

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
    with _colocated(trainer) if recipe.rollouts.sampler == "colocate" else _local(trainer) as engine:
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


@contextlib.asynccontextmanager
async def _served(trainer: Any, recipe: Recipe, folder: TrainingFolder) -> AsyncIterator[CurrentPolicy]:
    endpoint = Endpoint(recipe.for_rollouts(None).model, ignore)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(endpoint.close)
        if recipe.lora.rank:
            (name,) = broadcast_object_list([f"ctxagent-step-{trainer.state.global_step}-{secrets.token_hex(4)}"])
            if trainer.is_world_process_zero():
                remove_tree(folder.adapters)
                save_adapter(trainer.model, folder.adapters / name)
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
