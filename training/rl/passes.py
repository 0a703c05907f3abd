"""Log-probabilities of sampled tokens, computed with as little work as gives the same gradient.

The LM head runs only where a sampled token is predicted. Rollouts that begin alike go through the model as one tree,
so their shared beginning is computed once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import peft
import torch
import transformers
from torch.nn.attention.bias import causal_lower_right
from torch.nn.utils.rnn import pad_sequence

from ctxagent.models.local.decoding import has_plain_attention
from ctxagent.models.prompts import shared_length
from ctxagent.training.data.sft_examples import IGNORED

# Each branch of a tree holds its own copy of the keys and values that it shares.
MAX_TREE_TOKENS = 16_384

_TREE_ATTENTION = "ctxagent_tree"


class Row(NamedTuple):
    """A rollout up to its last sampled token. A label is the next token where that was sampled, and else IGNORED."""

    number: int
    ids: list[int]
    labels: list[int]

    @property
    def keys(self) -> list[int]:
        """Two rows can share a position only if it has the same token and the same label in both."""
        return [token << 32 | label - IGNORED for token, label in zip(self.ids, self.labels, strict=True)]


def rows_of(ids: torch.Tensor, loss_mask: torch.Tensor) -> list[Row]:
    """List the rows that have a sampled token. `ids` is [rows, length], and `loss_mask` lacks the first column."""
    labels = ids[:, 1:].masked_fill(loss_mask == 0, IGNORED)
    ends = (loss_mask.bool() * torch.arange(1, ids.size(1), device=ids.device)).amax(1).tolist()
    return [Row(n, ids[n, :end].tolist(), labels[n, :end].tolist()) for n, end in enumerate(ends) if end]


@dataclass(frozen=True)
class Passes:
    """How rows are dealt into forward passes. Without a `tree_tokens` limit, the rows of a pass stay apart."""

    micro_batch: int
    tree_tokens: int

    @classmethod
    def of(cls, model: Any, micro_batch: int, max_tokens: int, *, has_images: bool) -> "Passes":
        config = model.config.get_text_config()
        uses_sdpa = config._attn_implementation in ("sdpa", _TREE_ATTENTION)
        takes_a_tree = has_plain_attention(config) and uses_sdpa and not has_images
        return cls(micro_batch, min(micro_batch * max_tokens, MAX_TREE_TOKENS) if takes_a_tree else 0)

    def plan(self, rows: Sequence[Row]) -> list[list[Row]]:
        if not self.tree_tokens:
            rows = sorted(rows, key=lambda row: len(row.ids))
            return [rows[start : start + self.micro_batch] for start in range(0, len(rows), self.micro_batch)]
        passes: list[list[Row]] = []
        size = 0
        for row in sorted(rows, key=lambda row: row.keys):
            shared = shared_length(passes[-1][-1].keys, row.keys) if passes else 0
            own = len(row.ids) - shared
            if passes and size + own <= self.tree_tokens:
                passes[-1].append(row)
                size += own
            else:
                passes.append([row])
                size = len(row.ids)
        return passes

    def lay_out(self, rows: Sequence[Row], device: torch.device) -> "Layout":
        """Arrange one pass. An empty one still runs the model, since every process must make as many as the others."""
        rows = rows or [Row(0, [0], [IGNORED])]
        return _tree(rows, device) if self.tree_tokens and len(rows) > 1 else _side_by_side(rows, device)


class Branch(NamedTuple):
    """The next `size` tokens of a tree, and the places of all tokens of their row, which end with their own."""

    size: int
    path: torch.Tensor


class Layout(NamedTuple):
    """The model's `inputs`, their `labels`, and for each row the places of its positions in the flattened labels."""

    inputs: dict[str, Any]
    labels: torch.Tensor
    places: dict[int, torch.Tensor]


def _side_by_side(rows: Sequence[Row], device: torch.device) -> Layout:
    # No token attends to the padding that follows it, so it needs no mask.
    ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True)
    labels = pad_sequence([torch.tensor(row.labels) for row in rows], batch_first=True, padding_value=IGNORED)
    places = {row.number: n * ids.size(1) + torch.arange(len(row.ids), device=device) for n, row in enumerate(rows)}
    return Layout({"input_ids": ids.to(device)}, labels.to(device), places)


def _tree(rows: Sequence[Row], device: torch.device) -> Layout:
    """Pack rows into one sequence, in which a token attends to the tokens before it in its own row alone."""
    ids: list[int] = []
    labels: list[int] = []
    positions: list[int] = []
    places: dict[int, torch.Tensor] = {}
    branches: list[Branch] = []
    keys: list[int] = []
    path: list[int] = []
    for own_keys, row in sorted((row.keys, row) for row in rows):
        shared, keys = shared_length(keys, own_keys), own_keys
        size = len(row.ids) - shared
        path = [*path[:shared], *range(len(ids), len(ids) + size)]
        ids += row.ids[shared:]
        labels += row.labels[shared:]
        positions += range(shared, len(row.ids))
        places[row.number] = torch.tensor(path, device=device)
        if size:
            branches.append(Branch(size, places[row.number]))
    inputs = {
        "input_ids": torch.tensor([ids], device=device),
        "position_ids": torch.tensor([positions], device=device),
        # It is never read. Without one, transformers would build a mask of the whole tree's square.
        "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),
        "branches": branches,
    }
    return Layout(inputs, torch.tensor([labels], device=device), places)


def _tree_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> Any:
    """Let each branch attend to its own path alone. Shapes are [1, heads, tokens, width]."""
    if not (branches := options.pop("branches", None)):
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    outputs = [
        torch.nn.functional.scaled_dot_product_attention(
            asking.to(value.dtype),
            key.index_select(2, path).to(value.dtype),
            value.index_select(2, path),
            causal_lower_right(size, len(path)),
            scale=options.get("scaling"),
            enable_gqa=True,
        )
        for asking, (size, path) in zip(torch.split(query, [each.size for each in branches], 2), branches, strict=True)
    ]
    return torch.cat(outputs, 2).transpose(1, 2), None


transformers.AttentionInterface.register(_TREE_ATTENTION, _tree_attention)
transformers.AttentionMaskInterface.register(_TREE_ATTENTION, transformers.AttentionMaskInterface()["sdpa"])


class Scores(NamedTuple):
    """`logprobs` and `entropies` are [rows, length - 1], and 0 wherever nothing was sampled or scored."""

    logprobs: torch.Tensor
    entropies: torch.Tensor | None
    router_loss: torch.Tensor | None


def score(model: Any, accelerator: Any, layout: Layout, shape: torch.Size, **arguments: Any) -> Scores:
    """Run one pass through TRL's fused LM head, which is handed only the hidden states of labelled positions."""
    unwrapped = accelerator.unwrap_model(model)
    backbone: Any = (unwrapped.get_base_model() if isinstance(unwrapped, peft.PeftModel) else unwrapped).base_model
    if "branches" in layout.inputs:  # It stays set, since checkpointed layers run again in the backward pass.
        backbone.config.get_text_config()._attn_implementation = _TREE_ATTENTION
    is_wanted = layout.labels.ne(IGNORED).any(0)
    is_wanted[0] |= ~is_wanted.any()  # Even an empty pass must reach every weight.

    def keep_wanted(_module: Any, _inputs: Any, output: Any) -> Any:
        output.last_hidden_state = output.last_hidden_state[:, is_wanted]
        return output

    with backbone.register_forward_hook(keep_wanted), accelerator.autocast():
        output = model(**layout.inputs, **arguments, shift_labels=layout.labels[:, is_wanted], fused_lm_head=True)

    def by_row(values: torch.Tensor) -> torch.Tensor:
        flat = values.new_zeros(layout.labels.shape).masked_scatter(is_wanted, values).flatten()
        rows = values.new_zeros(shape)
        for number, places in layout.places.items():
            rows[number, : len(places)] = flat[places]
        return rows

    entropies = None if output.entropy is None else by_row(output.entropy.detach())
    return Scores(by_row(output.log_probs), entropies, output.aux_loss)
