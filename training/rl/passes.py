"""Log-probabilities of sampled tokens, computed with as little work as gives the same gradient.

The LM head runs only where a sampled token is predicted. Rollouts that begin alike go through the model as one tree,
so their shared beginning is computed once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from ctxagent.models.local.decoding import has_plain_attention
from ctxagent.models.prompts import shared_length
from ctxagent.training.data.sft_examples import IGNORED

# A tree's attention mask grows with the square of its size.
MAX_TREE_TOKENS = 16_384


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
    hidden_size: int

    @classmethod
    def of(cls, model: Any, micro_batch: int, max_tokens: int, *, has_images: bool) -> "Passes":
        config = model.config.get_text_config()
        takes_a_tree = has_plain_attention(config) and config._attn_implementation == "sdpa" and not has_images
        return cls(
            micro_batch, min(micro_batch * max_tokens, MAX_TREE_TOKENS) if takes_a_tree else 0, config.hidden_size
        )

    def plan(self, rows: Sequence[Row]) -> list[list[Row]]:
        if not self.tree_tokens:
            rows = sorted(rows, key=lambda row: len(row.ids))
            return [rows[start : start + self.micro_batch] for start in range(0, len(rows), self.micro_batch)]
        passes: list[list[Row]] = []
        size = 0
        for row in sorted(rows, key=lambda row: row.keys):
            shared = shared_length(passes[-1][-1].keys, row.keys) if passes else 0
            own = len(row.ids) - shared
            # Each new token also meets the tree's other branches, and 3 * hidden_size such pairs cost about one token.
            pays = shared * 3 * self.hidden_size > own * size
            if passes and size + own <= self.tree_tokens and (pays or len(passes[-1]) < self.micro_batch):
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


class Layout(NamedTuple):
    """The model's `inputs`, their `labels`, and for each row the places of its positions in the flattened labels."""

    inputs: dict[str, torch.Tensor]
    labels: torch.Tensor
    places: dict[int, torch.Tensor]


def _side_by_side(rows: Sequence[Row], device: torch.device) -> Layout:
    # No token attends to the padding that follows it, so it needs no mask.
    ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True)
    labels = pad_sequence([torch.tensor(row.labels) for row in rows], batch_first=True, padding_value=IGNORED)
    places = {row.number: n * ids.size(1) + torch.arange(len(row.ids), device=device) for n, row in enumerate(rows)}
    return Layout({"input_ids": ids.to(device)}, labels.to(device), places)


def _tree(rows: Sequence[Row], device: torch.device) -> Layout:
    """Pack sorted rows into one sequence, in which a token attends to the tokens before it in its own row alone."""
    ids: list[int] = []
    labels: list[int] = []
    positions: list[int] = []
    branches: list[tuple[int, list[int]]] = []
    for before, row in zip([Row(0, [], []), *rows], rows, strict=False):
        shared = shared_length(before.keys, row.keys)
        path = branches[-1][1][:shared] if branches else []
        branches.append((shared, [*path, *range(len(ids), len(ids) + len(row.ids) - shared)]))
        ids += row.ids[shared:]
        labels += row.labels[shared:]
        positions += range(shared, len(row.ids))
    visible = torch.zeros(len(ids), len(ids), dtype=torch.bool, device=device)
    for shared, path in branches:
        if own := path[shared:]:
            visible[own[0] : own[-1] + 1, path] = True
    inputs = {
        "input_ids": torch.tensor([ids], device=device),
        "position_ids": torch.tensor([positions], device=device),
        "attention_mask": visible.tril()[None, None],
    }
    places = {row.number: torch.tensor(path, device=device) for row, (_, path) in zip(rows, branches, strict=True)}
    return Layout(inputs, torch.tensor([labels], device=device), places)


class Scores(NamedTuple):
    """`logprobs` and `entropies` are [rows, length - 1], and 0 wherever nothing was sampled or scored."""

    logprobs: torch.Tensor
    entropies: torch.Tensor | None
    router_loss: torch.Tensor | None


def score(model: Any, backbone: Any, layout: Layout, shape: torch.Size, **arguments: Any) -> Scores:
    """Run one pass through TRL's fused LM head, which is handed only the hidden states of labelled positions."""
    is_wanted = layout.labels.ne(IGNORED).any(0)
    is_wanted[0] |= ~is_wanted.any()  # Even an empty pass must reach every weight.

    def keep_wanted(_module: Any, _inputs: Any, output: Any) -> Any:
        output.last_hidden_state = output.last_hidden_state[:, is_wanted]
        return output

    with backbone.register_forward_hook(keep_wanted):
        output = model(**layout.inputs, **arguments, shift_labels=layout.labels[:, is_wanted], fused_lm_head=True)

    def by_row(values: torch.Tensor) -> torch.Tensor:
        flat = values.new_zeros(layout.labels.shape).masked_scatter(is_wanted, values).flatten()
        rows = values.new_zeros(shape)
        for number, places in layout.places.items():
            rows[number, : len(places)] = flat[places]
        return rows

    entropies = None if output.entropy is None else by_row(output.entropy.detach())
    return Scores(by_row(output.log_probs), entropies, output.aux_loss)
