"""A vision tower's features, computed once for each image. Training never changes the tower, so they stay right."""

import contextlib
import hashlib
import os
from collections import OrderedDict
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from ctxagent.agent.policies.image_tokens import ImageTokens
from ctxagent.store.errors import ModelError
from ctxagent.store.home import state_dir, write_atomically
from ctxagent.store.trajectory import Image

_BYTES_IN_MEMORY = 4 << 30
_BYTES_ON_DISK = 2 << 30


def content_digest(image: Image) -> str:
    return hashlib.sha256(image.base64.encode()).hexdigest()[:32]


def language_parameters(model: Any) -> set[torch.nn.Parameter]:
    """The parameters that are not the tower's, nor those of its projection into the language model."""
    parts = filter(None, (model.get_decoder(), model.get_output_embeddings()))
    return {parameter for part in parts for parameter in part.parameters()}


class Tower:
    """Features are [streams, tokens, width]. Qwen3-VL adds further streams to its first layers; most models have one.

    On a CPU, where an image takes seconds, they are also kept on disk for later processes.
    """

    def __init__(self, model: Any, tokens: ImageTokens) -> None:
        self._model = model
        self._tokens = tokens
        self._held: OrderedDict[str, torch.Tensor] = OrderedDict()
        self._bytes = 0

    def features(self, image: Image) -> torch.Tensor:
        key = content_digest(image)
        if key not in self._held:
            self._held[key] = self._stored(key, image) if self._model.device.type == "cpu" else self._computed(image)
            self._bytes += self._held[key].nbytes
        self._held.move_to_end(key)
        while self._bytes > _BYTES_IN_MEMORY and len(self._held) > 1:
            self._bytes -= self._held.popitem(last=False)[1].nbytes
        return self._held[key]

    @torch.no_grad()
    def _computed(self, image: Image) -> torch.Tensor:
        model, device = self._model, self._model.device
        pixels = {name: value.to(device) for name, value in self._tokens.pixels(image).items()}
        with torch.autocast(
            device.type, torch.bfloat16, enabled=device.type == "cuda" or model.dtype == torch.bfloat16
        ):
            output = model.get_image_features(**pixels, return_dict=True)
        streams = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
        features = torch.stack([torch.cat([part.reshape(-1, part.size(-1)) for part in each]) for each in streams])
        if features.size(1) != (places := self._tokens.ids(image).count(self._tokens.token)):
            raise ModelError(
                f"The vision tower gives {features.size(1)} features for an image, and the processor leaves room for "
                f"{places}. Check `model.extra.mm_processor_kwargs`."
            )
        return features.cpu()

    def _stored(self, key: str, image: Image) -> torch.Tensor:
        """The disk is only a cache: a file that is missing, damaged or unwritable costs time alone."""
        path = self._folder / f"{key}.safetensors"
        with contextlib.suppress(OSError, KeyError, safetensors.SafetensorError):
            os.utime(path)
            return safetensors.torch.load(path.read_bytes())["features"]
        features = self._computed(image)
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, safetensors.torch.save({"features": features}))
        return features

    @cached_property
    def _folder(self) -> Path:
        """Named after the tower's weights and the processor's settings, so that a model's fine-tunes share it."""
        processor = self._tokens.processor
        settings = processor.image_processor.to_json_string(), self._tokens.layout(64, 64).ids
        digest, language = hashlib.sha256(ascii(settings).encode()), language_parameters(self._model)
        for parameter in self._model.parameters():
            if parameter not in language:
                digest.update(parameter.detach().flatten().view(torch.uint8).numpy().data)
        _trim(cache := state_dir("cache", "image-features"))
        return cache / digest.hexdigest()[:32]


def _trim(cache: Path) -> None:
    with contextlib.suppress(OSError):  # Another process may be trimming too.
        room = _BYTES_ON_DISK
        for found, path in sorted(((p.stat(), p) for p in cache.glob("*/*")), key=lambda each: -each[0].st_mtime):
            if (room := room - found.st_size) < 0:
                path.unlink()


class TowerOutput:
    """What a model takes in place of pixels. DDP and FSDP would rebuild transformers' own class as a plain mapping."""

    def __init__(self, features: torch.Tensor, model_type: str) -> None:
        # SmolVLM takes no list in transformers 5.19, the last that vLLM allows. Qwen takes nothing else.
        self.pooler_output = features[0] if model_type == "idefics3" else [features[0]]
        self.deepstack_features = [[stream] for stream in features[1:]]

    def to_tuple(self) -> tuple[torch.Tensor | list[torch.Tensor]]:
        return (self.pooler_output,)
