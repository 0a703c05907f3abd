"""Trying the sandbox, the server and the hardware before any long work. Each check returns what it found."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from ctxagent.agent.events import Listener
from ctxagent.common.errors import InputError, ModelError, SandboxError
from ctxagent.common.events import Notice
from ctxagent.common.extras import install_command, optional, require
from ctxagent.common.leases import temporary_folder
from ctxagent.common.records import updated
from ctxagent.evals.batch.attempt import Attempt, Job, open_worker
from ctxagent.evals.batch.cluster import open_cluster
from ctxagent.models.adapters import unload_adapter
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.errors import Rejected
from ctxagent.models.gpus import driver_problem, gpus
from ctxagent.models.listing import find_model
from ctxagent.models.prompts import Prompt
from ctxagent.models.tokens import Sampling
from ctxagent.models.vllm import VllmModel
from ctxagent.store.images import to_record
from ctxagent.store.task import Task
from ctxagent.training.recipe import Recipe

if TYPE_CHECKING:
    from ctxagent.models.local.image_tokens import ImageTokens

_TASKS_TRIED = 3


def check_hardware(recipe: Recipe) -> None:
    if recipe.needs_vllm and not importlib.util.find_spec("vllm"):
        raise InputError(
            "This recipe needs vLLM beside the trainer. Without a GPU use --preset cpu. "
            f"With one, install the `train-gpu` extra: {install_command('train-gpu')}"
        )
    if recipe.rollouts.sampler != "local" and (problem := driver_problem()):
        raise ModelError(problem)
    cards = len(gpus())
    if cards:
        optional("ctxagent.models.local.loading", "train").has_gpu()
    if cards < recipe.launch.processes and (cards or recipe.launch.fsdp):
        raise InputError(
            f"This recipe needs a GPU for each of its processes ({recipe.launch.processes}), and this machine has "
            f"{cards}. {'Lower `launch.processes`, or choose a smaller preset.' if cards else 'Use --preset cpu.'}"
        )
    if recipe.launch.fsdp and recipe.launch.world_size == 1:
        raise InputError("FSDP needs two processes or more. On one GPU set `launch.fsdp=false`, or use --preset gpu.")
    if recipe.rollouts.reward:
        from ctxagent.training.rl.reward import load_reward  # Late, since it brings in the grounding score.

        load_reward(recipe.rollouts.reward)
    if recipe.is_visual:
        require("math_verify", "train")
    if "wandb" in recipe.train.report_to and not importlib.util.find_spec("wandb"):
        raise InputError("`train.report_to` names wandb, which is not installed. Run `pip install wandb`.")


async def check_sandbox(recipe: Recipe, tasks: list[Task], listener: Listener) -> str:
    """Grade a reference fix, since if that earns no reward, no rollout will."""
    settings = recipe.rollouts
    with temporary_folder() as work:
        job = Job(recipe.for_rollouts(None), "gold", settings.test_timeout, False, work, for_training=True)
        async with open_cluster(settings.ray, job, "gold") if settings.ray else open_worker(job, listener) as worker:
            for number, task in enumerate(tasks[:_TASKS_TRIED]):
                outcome = await worker.perform(Attempt(task, 1), work / str(number))
                if outcome.status == "resolved":
                    return f"the reference fix of {task.instance_id} resolves it"
                if outcome.status == "empty_patch":
                    return f"the tree of {task.instance_id} builds; it has no reference fix to try"
    raise SandboxError(
        f"The reference fix does not resolve {outcome.instance_id} ({outcome.status}: {outcome.detail}). "
        "Check the tasks with `ctxagent eval swebench --predictions gold`."
    )


async def check_server(recipe: Recipe, base: str, listener: Listener, images: "ImageTokens | None" = None) -> str:
    async with Endpoint(updated(recipe.model, name=None), listener) as endpoint:
        served = await find_model(endpoint)
        if not served.is_vllm:
            raise ModelError(f"{endpoint.name} is not vLLM, and training needs its token ids and its adapter routes.")
        if served.window and served.window < recipe.train.max_tokens:
            raise InputError(f"The server reads at most {served.window} tokens. Lower `train.max_tokens` to that.")
        await (_check_adapter_routes if recipe.lora.rank else _check_weight_routes)(endpoint)
        if images:
            await _check_image_route(VllmModel(endpoint, served, images), images)
        # A folder can have any name, so a difference is only a suspicion.
        if Path(served.root).name != Path(base).name:
            listener(
                Notice(f"Warning: the server has {served.root}, and training is on {base}. They must be one model.")
            )
        return f"vLLM at {endpoint.name} serves {served.name}"


async def _check_image_route(engine: VllmModel, tokens: "ImageTokens") -> None:
    """Send an image so large that a server with other limits on size would cut it into other tokens."""
    import PIL.Image

    image = to_record(PIL.Image.new("RGB", (1200, 950), "white"))
    await engine.complete(Prompt(tokens.ids(image), images=(image,)), Sampling(1))


async def _check_weight_routes(endpoint: Endpoint) -> None:
    try:
        await endpoint.request("../get_world_size", retries=0)
    except Rejected:
        raise ModelError(
            f"{endpoint.name} cannot be sent weights. Start vLLM with VLLM_SERVER_DEV_MODE=1 and "
            """--weight-transfer-config '{"backend": "nccl"}'."""
        ) from None


async def _check_adapter_routes(endpoint: Endpoint) -> None:
    """Unload an adapter that does not exist. A server that has the route refuses by that name."""
    try:
        await unload_adapter(endpoint, "ctxagent-check")
    except Rejected as error:
        if "ctxagent-check" not in error.said:
            raise ModelError(
                f"{endpoint.name} cannot load adapters. Start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=True and "
                "--enable-lora."
            ) from None
