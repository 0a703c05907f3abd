"""Prompts with images, as a model in this process takes them: whole for training, or a slice at a time.

The vision tower's features are computed once for each image. Training never changes the tower, so they stay right.
"""

import contextlib
import hashlib
import os
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch

from ctxagent.common.digests import digest
from ctxagent.common.errors import ModelError
from ctxagent.common.files import write_atomically
from ctxagent.common.home import state_dir
from ctxagent.models.local.image_tokens import ImageTokens
from ctxagent.store.trajectory import Image

_BYTES_IN_MEMORY = 4 << 30
_BYTES_ON_DISK = 2 << 30


def content_digest(image: Image) -> str:
    return digest(image.base64, 32)


def language_parameters(model: Any) -> set[torch.nn.Parameter]:
    """Return the parameters that are not the tower's, nor those of its projection into the language model."""
    parts = filter(None, (model.get_decoder(), model.get_output_embeddings()))
    return {parameter for part in parts for parameter in part.parameters()}


class Tower:
    """Computes and caches an image's features, of the shape [streams, tokens, width].

    Most models have one stream. Qwen3-VL adds further ones to its first layers.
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
        """Read features from the disk, or compute and store them. A damaged or unwritable file costs time alone."""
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
        """Name the folder after the tower's weights and the processor's settings, so that fine-tunes share it."""
        processor = self._tokens.processor
        settings = processor.image_processor.to_json_string(), self._tokens.layout(64, 64).ids
        weights, language = hashlib.sha256(ascii(settings).encode()), language_parameters(self._model)
        for parameter in self._model.parameters():
            if parameter not in language:
                weights.update(parameter.detach().flatten().view(torch.uint8).numpy().data)
        _trim(cache := state_dir("cache", "image-features"))
        return cache / weights.hexdigest()[:32]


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


class PromptSlice(NamedTuple):
    """`positions` are [tokens], or [3, tokens] where an image has rows and columns. `features` fill image tokens."""

    ids: list[int]
    positions: torch.Tensor
    features: list[torch.Tensor]


class Vision:
    def __init__(self, model: Any, tokens: ImageTokens) -> None:
        """`model` is a vision-language model or its backbone. Only the tower's weights are used."""
        self.tokens = tokens
        self._backbone = getattr(model, "get_base_model", lambda: model)().base_model
        self.tower = Tower(self._backbone, tokens)

    def sight(self, ids: list[int], images: Sequence[Image]) -> "Sight | None":
        return Sight(self, ids, images) if images else None

    def positions(self, ids: list[int], images: Sequence[Image]) -> torch.Tensor:
        grids = [self.tokens.layout(image.width, image.height).grid for image in images]
        if not grids or not hasattr(self._backbone, "get_rope_index"):
            return torch.arange(len(ids))
        row = torch.tensor([ids])
        kinds = (row == self.tokens.token).int()
        found = self._backbone.get_rope_index(row, mm_token_type_ids=kinds, image_grid_thw=torch.cat(grids))
        positions: torch.Tensor = found[0][:, 0]
        return positions

    def arguments(self, ids: torch.Tensor, images: Sequence[Sequence[Image]]) -> dict[str, Any]:
        """Return what the model needs beside `ids`, [rows, tokens], which are padded on the right."""
        rows = [Sight(self, row, own).stretch(0, len(row)) for row, own in zip(ids.tolist(), images, strict=True)]
        return image_arguments(rows, torch.stack(alike_positions(rows), -2), self._backbone, ids.device)


class Sight:
    """One prompt's images. Its `keys` are its ids, with each image token replaced by a negative number that stands for
    the image's content. A prefix cache that compares keys therefore tells two images of one size apart.
    """

    def __init__(self, vision: Vision, ids: list[int], images: Sequence[Image]) -> None:
        self._vision = vision
        self._ids = ids
        self._placed = list(zip(vision.tokens.spans(ids, images), images, strict=True))
        self._positions = vision.positions(ids, images)
        self.keys = list(ids)
        for span, image in self._placed:
            key = -1 - int(content_digest(image), 16)
            self.keys[span.start : span.stop] = [key if ids[n] == vision.tokens.token else ids[n] for n in span]

    def stretch(self, start: int, end: int) -> PromptSlice:
        """Cut a slice, and run the tower on its images alone. The caller has the ids past the prompt's end."""
        token, features = self._vision.tokens.token, []
        for span, image in self._placed:
            if count := self._ids[max(start, span.start) : min(end, span.stop)].count(token):
                before = self._ids[span.start : start].count(token)
                features.append(self._vision.tower.features(image)[:, before : before + count])
        later = torch.arange(max(start, len(self._ids)), max(end, len(self._ids))) - len(self._ids)
        later = (later + self._positions.max() + 1).expand(*self._positions.shape[:-1], -1)
        return PromptSlice(self._ids[start:end], torch.cat([self._positions[..., start:end], later], -1), features)


def alike_positions(stretches: list[PromptSlice]) -> list[torch.Tensor]:
    """Give all slices the same axes. Beside an image with rows and columns, text has one position on every axis."""
    axes = max(stretch.positions.shape[:-1] for stretch in stretches)
    return [stretch.positions.expand(*axes, -1) for stretch in stretches]


def image_arguments(
    stretches: list[PromptSlice], positions: torch.Tensor, model: Any, device: torch.device
) -> dict[str, Any]:
    arguments: dict[str, Any] = {"position_ids": positions.to(device)}
    if features := [part for stretch in stretches for part in stretch.features]:
        output = TowerOutput(torch.cat(features, 1).to(device), model.config.model_type)
        arguments["mm_encoder_outputs"] = {"image": output}
    return arguments
