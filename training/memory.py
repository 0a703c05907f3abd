"""An estimate of what one training process needs. It is arithmetic on the architecture, not a measurement."""

import os
from dataclasses import dataclass

import torch
import transformers

from ctxagent.common.errors import InputError
from ctxagent.models.gpus import gpus
from ctxagent.models.local.loading import frozen_dtype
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


def check_memory(recipe: Recipe, start: StartingModel, share: float | None = None) -> None:
    """Refuse a run that would run out of memory, which may otherwise take hours to show."""
    memory = estimate_memory(recipe, start, share)
    if memory.needed > memory.available and recipe.train.check_memory:
        cure = "Lower `serve.gpu_share`, give training its own card with `nightly.gpus`, or lower" if share else "Lower"
        raise InputError(
            f"Training needs about {memory.needed:.1f} GB for each process, and has {memory.available:.1f} GB "
            f"({memory.device}). {cure} `train.max_tokens`, or choose a smaller model or preset. "
            "To try it anyway, pass --set train.check_memory=false."
        )


def estimate_memory(recipe: Recipe, start: StartingModel, share: float | None = None) -> Memory:
    """`share` is how much of a card training may take. The driver is asked, since torch would take some to ask."""
    with torch.device("meta"):
        kind = architecture(start.config)
        model = (kind.from_config if kind is transformers.AutoModelForCausalLM else kind._from_config)(start.config)
    card = min(gpus()[: recipe.launch.processes], key=lambda card: card.memory_mb, default=None)
    text, width = start.config.get_text_config(), (torch.bfloat16 if card else frozen_dtype()).itemsize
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

    total = card.memory_mb << 20 if card else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    colocated = card and recipe.uses_tasks and recipe.rollouts.sampler == "colocate"
    return Memory(
        device=card.name if card else "CPU",
        available=total / _GB * ((share or 1) if card else 1 / recipe.launch.processes),
        weights=weights / shards / _GB,
        optimiser=optimiser / shards / _GB,
        gradients=gradients / shards / _GB,
        activations=activations / _GB,
        sampler=recipe.rollouts.gpu_share * total / _GB if colocated else 0.0,
    )
