"""Feeding tokens to a model in this process, for several sequences at once, without computing any of them twice."""

import inspect
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch.nn.functional import pad, scaled_dot_product_attention

from ctxagent.models.local.vision import PromptSlice, Sight, alike_positions, image_arguments
from ctxagent.models.prompts import shared_length

_ATTENTION = "ctxagent_packed"
_GROWTH = 256  # Tokens. A cache grows in blocks, so that a step seldom copies it.
# Every layer of these is plain causal attention, unless the configuration gives it a sliding window.
_PACKABLE = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text")
_PLAIN_LAYERS = {"attention", "full_attention"}


@dataclass(eq=False)
class CachedSequence:
    """`ids` are the tokens whose keys and values are in `cache`."""

    ids: list[int] = field(default_factory=list)
    cache: Any = None


class Feed(NamedTuple):
    """The logits after the last `wanted` of `ids` are returned. With a `sight`, ids are its keys."""

    sequence: CachedSequence
    ids: list[int]
    wanted: int
    sight: Sight | None = None


class Decoder(Protocol):
    can_rewind: bool
    """Whether a sequence may be cut back, by dropping the last of its `ids`."""

    def branch(self, prompt: list[int], idle: list[CachedSequence], busy: list[CachedSequence]) -> CachedSequence:
        """Return a sequence with as much of `prompt` as is known, never all of it. It may be taken out of `idle`."""

    def extend(self, feeds: list[Feed]) -> list[torch.Tensor]: ...


def has_plain_attention(config: Any) -> bool:
    """Whether tokens meet only in causal attention over all earlier ones, so that sequences can share one row."""
    # Granite's type stands for its models with Mamba layers too.
    is_plain_granite = config.model_type == "granitemoehybrid" and set(config.layer_types) <= _PLAIN_LAYERS
    return (config.model_type in _PACKABLE or is_plain_granite) and not getattr(config, "sliding_window", None)


def decoder_for(model: Any) -> Decoder:
    return PackedDecoder(model) if has_plain_attention(model.config.get_text_config()) else OneByOneDecoder(model)


def _arguments(feeds: list[Feed], model: Any) -> dict[str, Any]:
    """Pack the feeds into one row of the model's arguments."""
    ids, stretches = [], []
    for sequence, keys, _, sight in feeds:
        start, end = len(sequence.ids), len(sequence.ids) + len(keys)
        stretches.append(sight.stretch(start, end) if sight else PromptSlice(keys, torch.arange(start, end), []))
        ids += stretches[-1].ids + keys[len(stretches[-1].ids) :]
    positions = torch.cat(alike_positions(stretches), -1).unsqueeze(-2)
    device = model.device
    return {"input_ids": torch.tensor([ids], device=device), **image_arguments(stretches, positions, model, device)}


class PackedDecoder:
    """All sequences go through the weights as one row. On a CPU, reading the weights is most of a step's cost."""

    can_rewind = True

    def __init__(self, model: Any) -> None:
        self._model = model
        transformers.AttentionInterface.register(_ATTENTION, _packed_attention)

    def branch(self, prompt: list[int], idle: list[CachedSequence], busy: list[CachedSequence]) -> CachedSequence:
        best = max([*idle, *busy], key=lambda known: shared_length(known.ids, prompt[:-1]), default=CachedSequence())
        length = shared_length(best.ids, prompt[:-1])
        if length == len(best.ids) and best in idle:
            idle.remove(best)
            return best
        room = (0, 0, 0, len(prompt) - length + _GROWTH)
        cache = {layer: pad(held[..., :length, :], room) for layer, held in best.cache.items()} if length else {}
        return CachedSequence(prompt[:length], cache)

    def extend(self, feeds: list[Feed]) -> list[torch.Tensor]:
        ends = itertools.accumulate(len(feed.ids) for feed in feeds)
        rows = [row for feed, end in zip(feeds, ends, strict=True) for row in range(end - feed.wanted, end)]
        config, device = self._model.config.get_text_config(), self._model.device
        arguments = _arguments(feeds, self._model)
        usual, config._attn_implementation = config._attn_implementation, _ATTENTION
        try:
            output = self._model(
                **arguments,
                logits_to_keep=torch.tensor(rows, dtype=torch.long, device=device),
                use_cache=False,
                feeds=feeds,
            )
        finally:
            config._attn_implementation = usual
        for feed in feeds:
            feed.sequence.ids += feed.ids
        return list(output.logits[0].float().cpu().split([feed.wanted for feed in feeds]))


def _packed_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    """Let each stretch of the row attend to its own sequence alone. Shapes are [1, heads, tokens, width]."""
    feeds: list[Feed] = options["feeds"]
    sizes, outputs = [len(feed.ids) for feed in feeds], []
    for feed, asking, fresh in zip(
        feeds, torch.split(query, sizes, 2), torch.split(torch.stack([key, value]), sizes, 3), strict=True
    ):
        start, end = len(feed.sequence.ids), len(feed.sequence.ids) + len(feed.ids)
        held = feed.sequence.cache.get(module.layer_idx, fresh[..., :0, :])
        if held.size(3) < end:
            held = pad(held, (0, 0, 0, end + _GROWTH - held.size(3)))
            feed.sequence.cache[module.layer_idx] = held
        held[..., start:end, :] = fresh
        keys, values = held[..., :end, :].unbind()
        # Heads that share their keys go as further rows of one query, so that the cache is read once for all.
        rows = asking.reshape(1, keys.size(1), -1, keys.size(3))
        visible = (
            asking.new_ones(end - start, end, dtype=torch.bool).tril(start).repeat(query.size(1) // key.size(1), 1)
        )
        output = scaled_dot_product_attention(rows, keys, values, visible, scale=options.get("scaling"))
        outputs.append(output.reshape_as(asking))
    return torch.cat(outputs, 2).transpose(1, 2), None


class OneByOneDecoder:
    """For any architecture. Its own cache may be one that cannot be cut back, so it is only ever continued."""

    can_rewind = False

    def __init__(self, model: Any) -> None:
        self._model = model
        # transformers renamed it within version 5.
        parameters = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        # Left to itself, such a model would shift positions by the images of whatever it read last.
        self._needs_positions = "image_grid_thw" in parameters

    def branch(self, prompt: list[int], idle: list[CachedSequence], busy: list[CachedSequence]) -> CachedSequence:
        for known in idle:
            if shared_length(known.ids, prompt[:-1]) == len(known.ids):
                idle.remove(known)
                return known
        return CachedSequence()

    def extend(self, feeds: list[Feed]) -> list[torch.Tensor]:
        logits = []
        for feed in feeds:
            sequence, ids, wanted, sight = feed
            device, held = self._model.device, {self._cache_name: sequence.cache}
            is_placed = sight or self._needs_positions
            inputs = _arguments([feed], self._model) if is_placed else {"input_ids": torch.tensor([ids], device=device)}
            output = self._model(**inputs, **held, use_cache=True, logits_to_keep=max(wanted, 1))
            sequence.cache = getattr(output, self._cache_name)
            sequence.ids += ids
            logits.append(output.logits[0, output.logits.size(1) - wanted :].float().cpu())
        return logits
