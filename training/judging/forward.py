"""One number for each line of an example, also when its tokens are spread over several cards.

Under context parallelism each process gets some of the positions, out of order. So `shift_labels`, which is spread
with them, says which ones count: the token to predict there, or for a scalar model the place of its score.
"""

from typing import Any

import torch
import torch.distributed as distributed

from ctxagent.training.examples import IGNORED
from ctxagent.training.judging.examples import Example

Inputs = dict[str, torch.Tensor]
Group = distributed.ProcessGroup | None


def collate(example: Example, multiple: int = 1) -> Inputs:
    """Lines are padded on the right, where causal attention needs no mask."""
    width = -(-max(len(prompt) + len(target) for prompt, target in example) // multiple) * multiple
    ids = torch.zeros(len(example), width, dtype=torch.long)
    labels = torch.full_like(ids, IGNORED)
    for row, (prompt, target) in enumerate(example):
        ids[row, : len(prompt) + len(target)] = torch.tensor([*prompt, *target])
        labels[row, len(prompt) - 1 :][: len(target) or 1] = torch.tensor(list(target) or [0])
    positions = torch.arange(width).repeat(len(example), 1)
    # Without the mask of ones, transformers would take a gap in the positions for packing, and build a square mask.
    return {"input_ids": ids, "shift_labels": labels, "position_ids": positions, "attention_mask": torch.ones_like(ids)}


def mean_logprobs(model: Any, inputs: Inputs, group: Group = None) -> torch.Tensor:
    """Of each line's target, [lines]. The LM head never runs on the context."""
    wanted = inputs["shift_labels"].ne(IGNORED).any(0)
    # A process that holds none of the target must still take its part in the backward pass.
    positions = wanted.nonzero()[:, 0] if wanted.any() else wanted.new_zeros(1, dtype=torch.long)
    labels = inputs["shift_labels"][:, positions]
    logits = _run(model, inputs, logits_to_keep=positions).float()
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return -_summed(losses.view_as(labels).sum(1), group) / _summed(labels.ne(IGNORED).sum(1).float(), group)


def rewards(model: Any, head: torch.nn.Module, inputs: Inputs, group: Group = None) -> torch.Tensor:
    """The head's output at each line's last token, [lines].

    The model pools by itself, at a position that means nothing here. So the wanted value is put at every position,
    and still leaves through the model's own output, which is where FSDP and DDP expect the gradient.
    """
    is_last = inputs["shift_labels"].ne(IGNORED)[..., None]

    def everywhere(_module: Any, _arguments: Any, values: torch.Tensor) -> torch.Tensor:
        return (values * is_last).sum(1, keepdim=True).expand_as(values)

    with head.register_forward_hook(everywhere):
        return _summed(_run(model, inputs)[:, 0].float(), group)


def _run(model: Any, inputs: Inputs, **options: Any) -> torch.Tensor:
    tokens = {name: inputs[name] for name in ("input_ids", "position_ids", "attention_mask")}
    logits: torch.Tensor = model(**tokens, **options, use_cache=False).logits
    return logits


def _summed(own: torch.Tensor, group: Group) -> torch.Tensor:
    """Over the group. FSDP averages gradients over it too, so each process's part counts `size` times."""
    if group is None:
        return own
    total = own.detach().clone()
    distributed.all_reduce(total, group=group)
    return total + group.size() * (own - own.detach())
