"""What every trainer's steps share: the optimiser's settings, resuming, metrics, checkpoints and the stop on NaN."""

import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.tensor import DTensor

from ctxagent.common.errors import CtxagentError
from ctxagent.common.files import remove_tree
from ctxagent.models.local.loading import frozen_dtype
from ctxagent.store.training import Stage, StepMetrics, append_metrics
from ctxagent.training.folder import COMPLETE_NAME, TrainingFolder
from ctxagent.training.recipe import Recipe


def common_arguments(recipe: Recipe, folder: TrainingFolder, stage: Stage, sequences_per_step: int) -> dict[str, Any]:
    train, has_gpu = recipe.train, torch.cuda.is_available()
    sharding = {
        "fsdp": True,
        "fsdp_config": {"version": 2, "activation_checkpointing": train.recompute},
        # Otherwise each card would accumulate a whole gradient, and in bf16.
        "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}},
    }
    return {
        "output_dir": str(folder.checkpoints(stage)),
        "run_name": f"{folder.root.name}-{stage}",
        "seed": train.seed,
        "learning_rate": train.learning_rate,
        "lr_scheduler_type": "constant_with_warmup" if train.schedule == "constant" else train.schedule,
        "warmup_steps": train.warmup_steps,
        "max_grad_norm": train.max_grad_norm,
        "per_device_train_batch_size": train.micro_batch,
        "gradient_accumulation_steps": sequences_per_step // (train.micro_batch * recipe.launch.world_size),
        "gradient_checkpointing": train.recompute and not recipe.launch.fsdp,
        "use_cpu": not has_gpu,
        "bf16": frozen_dtype() == torch.bfloat16,
        "pad_to_multiple_of": None,
        "ddp_find_unused_parameters": False,
        # One process may wait for another's slowest sandbox.
        "ddp_timeout": 6 * 3600,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_steps": train.save_steps,
        "save_total_limit": train.keep_checkpoints,
        "report_to": list(train.report_to),
        "disable_tqdm": True,
        **(sharding if recipe.launch.fsdp else {}),
    }


def train_stage(trainer: Any, stage: Stage, folder: TrainingFolder) -> None:
    """Train to the end of `stage`, from its last whole checkpoint if it has one."""
    checkpoint = folder.last_checkpoint(stage)
    folder.set_status("Training")
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))


class StepCallback(transformers.TrainerCallback):
    """Writes each step's metrics, marks each checkpoint once it is whole, and stops before a NaN is applied."""

    def __init__(self, folder: TrainingFolder, stage: Stage) -> None:
        self._folder = folder
        self._stage = stage
        self._began = time.monotonic()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began = time.monotonic()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if not math.isfinite(gradient_norm(parts["model"].parameters())):
            raise CtxagentError(
                f"The loss or its gradient was NaN or infinite at step {state.global_step + 1}, so that step was not "
                "taken. Lower `train.learning_rate`."
            )

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.is_world_process_zero and "loss" in (logs := parts["logs"]):
            values = {name: value for name, value in logs.items() if value is not None and math.isfinite(value)}
            place = {"step": state.global_step, "steps": state.max_steps, "seconds": time.monotonic() - self._began}
            append_metrics(self._folder.root, StepMetrics(stage=self._stage, **place, values=values))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        if state.is_world_process_zero:
            checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
            # The KL term's frozen adapter is made again on resuming. With it there, transformers 5.19 loads no other.
            remove_tree(checkpoint / "ref")
            (checkpoint / COMPLETE_NAME).touch()


def gradient_norm(parameters: Iterable[torch.Tensor]) -> float:
    """Measure the whole gradient. With sharded parameters, every process must call this."""
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
    return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
