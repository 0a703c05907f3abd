"""Prompts with images, as a model in this process takes them: whole for training, or a stretch at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ctxagent.agent.policies.image_tokens import ImageTokens
from ctxagent.agent.policies.tower import Tower, TowerOutput, content_digest
from ctxagent.store.trajectory import Image


class Stretch(NamedTuple):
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
        """What the model needs beside `ids`, [rows, tokens], which are padded on the right."""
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

    def stretch(self, start: int, end: int) -> Stretch:
        """Past the prompt's end there is only text, whose ids the caller has. The tower runs only on what is asked."""
        token, features = self._vision.tokens.token, []
        for span, image in self._placed:
            if count := self._ids[max(start, span.start) : min(end, span.stop)].count(token):
                before = self._ids[span.start : start].count(token)
                features.append(self._vision.tower.features(image)[:, before : before + count])
        later = torch.arange(max(start, len(self._ids)), max(end, len(self._ids))) - len(self._ids)
        later = (later + self._positions.max() + 1).expand(*self._positions.shape[:-1], -1)
        return Stretch(self._ids[start:end], torch.cat([self._positions[..., start:end], later], -1), features)


def alike_positions(stretches: list[Stretch]) -> list[torch.Tensor]:
    """Beside an image that has rows and columns, plain text has the same position on every axis."""
    axes = max(stretch.positions.shape[:-1] for stretch in stretches)
    return [stretch.positions.expand(*axes, -1) for stretch in stretches]


def image_arguments(
    stretches: list[Stretch], positions: torch.Tensor, model: Any, device: torch.device
) -> dict[str, Any]:
    arguments: dict[str, Any] = {"position_ids": positions.to(device)}
    if features := [part for stretch in stretches for part in stretch.features]:
        output = TowerOutput(torch.cat(features, 1).to(device), model.config.model_type)
        arguments["mm_encoder_outputs"] = {"image": output}
    return arguments
