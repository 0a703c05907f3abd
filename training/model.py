"""Loading the model that is trained, and saving it."""

import copy
import os
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.distributed.fsdp import FSDPModule

from ctxagent.models.local.loading import frozen_dtype
from ctxagent.models.local.vision import Vision, language_parameters
from ctxagent.training.folder import COMPLETE_NAME
from ctxagent.training.recipe import LoraConfig, Recipe
from ctxagent.training.starting_model import StartingModel


def load_trainable(start: StartingModel, recipe: Recipe) -> Any:
    """Load the model, with an adapter if the recipe has one.

    Trained weights are always fp32, since bf16 would round small steps away.
    """
    transformers.set_seed(recipe.train.seed)
    dtype = frozen_dtype() if recipe.lora.rank else torch.float32
    model = architecture(start.config).from_pretrained(start.base, dtype=dtype)
    if start.images:
        for parameter in set(model.parameters()) - language_parameters(model):
            parameter.requires_grad = False
    if start.adapter:
        return _without_upcasts(peft.PeftModel.from_pretrained(model, start.name, is_trainable=True))
    if recipe.launch.fsdp:
        gather_head_early(model)
    return with_new_adapter(model, recipe.lora) if recipe.lora.rank else model


def with_new_adapter(model: Any, lora: LoraConfig) -> Any:
    rank, targets = lora.rank, list(adapted_modules(model, lora))
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, task_type="CAUSAL_LM")
    return _without_upcasts(peft.get_peft_model(model, config))


def _without_upcasts(model: Any) -> Any:
    """Keep PEFT from copying each adapted map's input to fp32, only for autocast to copy it back and keep that too."""
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.cast_input_dtype_enabled = False
    return model


def gather_head_early(model: Any) -> None:
    """Make FSDP gather the LM head before TRL reads its weight without calling it.

    Accelerate may have made the head a unit of its own. FSDP would then neither gather the weight nor reduce its
    gradient, and each shard would learn from one card alone.
    """
    head = model.get_output_embeddings()

    def gather(*_: object) -> None:
        if isinstance(head, FSDPModule):
            head.unshard()

    model.get_decoder().layers[-1].register_forward_hook(gather)


def vision_of(model: Any, start: StartingModel, recipe: Recipe) -> Vision | None:
    """Wrap the model's vision tower. Under FSDP each process gets a copy, since shards can only be used in step."""
    if start.images and recipe.launch.fsdp:
        model = copy.deepcopy(model.base_model, {id(model.get_decoder()): None})
        if torch.cuda.is_available():
            for parameter in model.parameters():  # Buffers stay as they are: rotary frequencies need fp32.
                parameter.data = parameter.data.bfloat16()
            model.to(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    return Vision(model, start.images) if start.images else None


def architecture(config: Any) -> Any:
    """Find the checkpoint's own class, so that its parameters have the names that vLLM knows."""
    return getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)


def adapted_modules(model: Any, lora: LoraConfig) -> dict[str, torch.nn.Linear]:
    """List the linear maps of the language model's top layers. The backward pass need not go below them."""
    layers = list(model.get_decoder().layers)[-(lora.layers or 0) :]
    chosen = {module for layer in layers for module in layer.modules()}
    return {name: m for name, m in model.named_modules() if m in chosen and isinstance(m, torch.nn.Linear)}


def save_adapter(model: Any, folder: Path) -> None:
    """Save the adapter, without the frozen copy that the KL term uses."""
    model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)


def save_model(trainer: Any, folder: Path) -> None:
    """Save the model or its adapter. Every process must call this, since a sharded model is gathered."""
    if not isinstance(trainer.model, peft.PeftModel):
        trainer.save_model(str(folder))
    elif trainer.is_world_process_zero():
        save_adapter(trainer.model, folder)
    if trainer.is_world_process_zero():
        (folder / COMPLETE_NAME).touch()
    trainer.accelerator.wait_for_everyone()
