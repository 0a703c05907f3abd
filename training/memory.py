"""An estimate of what one training process needs. It is arithmetic on the architecture, not a measurement."""

import os
from dataclasses import dataclass

import torch

from ctxagent.models.local.vision import language_parameters
from ctxagent.training.model import adapted_modules, architecture
from ctxagent.training.recipe import Recipe
from ctxagent.training.starting_model import StartingModel

_GB = 1 << 30
_FP32 = 4


@dataclass(frozen=True)
class Memory:
    """In GB. vLLM sleeps while the model trains, so it and the activations are never there together."""

    device: str
    available: float
    weights: float
    optimiser: float
    gradients: float
    activations: float
    sampler: float

    @property
    def needed(self) -> float:
        return self.weights + self.optimiser + max(self.gradients + self.activations, self.sampler)


def estimate_memory(recipe: Recipe, start: StartingModel) -> Memory:
    with torch.device("meta"):
        model = architecture(start.config)._from_config(start.config)
    has_gpu, text = torch.cuda.is_available(), start.config.get_text_config()
    width = 2 if has_gpu else _FP32
    parameters = sum(parameter.numel() for parameter in model.parameters())
    shards = recipe.launch.world_size if recipe.launch.fsdp else 1
    if rank := start.adapter.rank if start.adapter else recipe.lora.rank:
        trained = sum(rank * (m.in_features + m.out_features) for m in adapted_modules(model, recipe.lora).values())
        weights = parameters * width + trained * _FP32
    else:
        trained = sum(each.numel() for each in language_parameters(model)) if start.images else parameters
        own_tower = (parameters - trained) * width * shards if recipe.launch.fsdp else 0
        weights = parameters * _FP32 * (2 if recipe.loss.kl else 1) + own_tower
    optimiser = trained * _FP32 * 2
    gradients = trained * _FP32 * (2 if recipe.train.method == "contextrl" else 1)  # It holds one term's aside.

    layers = min(recipe.lora.layers or text.num_hidden_layers, text.num_hidden_layers)
    one_layer = 14 * text.hidden_size + 5 * getattr(text, "intermediate_size", 4 * text.hidden_size)
    kept = text.num_hidden_layers * text.hidden_size + 2 * one_layer if recipe.train.recompute else layers * one_layer
    activations = kept * width * recipe.train.max_tokens * recipe.train.micro_batch

    total = torch.cuda.mem_get_info()[1] if has_gpu else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    colocated = has_gpu and recipe.uses_tasks and recipe.rollouts.sampler == "colocate"
    return Memory(
        device=torch.cuda.get_device_name() if has_gpu else "CPU",
        available=total / _GB / (1 if has_gpu else recipe.launch.processes),
        weights=weights / shards / _GB,
        optimiser=optimiser / shards / _GB,
        gradients=gradients / shards / _GB,
        activations=activations / _GB,
        sampler=recipe.rollouts.gpu_share * total / _GB if colocated else 0.0,
    )
