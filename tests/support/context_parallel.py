"""A judge's gradients in one process. As a script, one of two that share each sequence.

torch spreads the tokens, as accelerate has it do, and FSDP reduces the gradients. Ring attention has no CPU kernel,
so attention here gathers every key.
"""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as distributed
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel

from ctxagent.training.judge.examples import TokenSequence
from ctxagent.training.judge.trainer import collate, mean_logprobs, rewards
from ctxagent.training.losses import logo_loss

PROMPT = list(range(100, 121))
EXAMPLES = {
    "sft": [TokenSequence(PROMPT, [7, 8])],  # One process holds none of the target.
    "logo": [TokenSequence(PROMPT, [7, 8, 9]), TokenSequence(PROMPT, list(range(10, 22))), TokenSequence(PROMPT, [5])],
    "scalar": [TokenSequence(PROMPT), TokenSequence(PROMPT[:9])],
}


def load(folder, method):
    if method == "scalar":
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder, pad_token_id=0)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "base")


def loss_of(method, values):
    if method == "logo":
        return logo_loss(values[:1], values[None, 1:])
    return -values[0] if method == "sft" else -torch.nn.functional.logsigmoid(values[0] - values[1])


def gradient(model, method, mesh=None):
    inputs, group = collate(EXAMPLES[method], 4), mesh and mesh.get_group()
    buffers = list(inputs.values())
    spread = {"buffers": buffers, "buffer_seq_dims": [1] * 4, "no_restore_buffers": set(buffers)}
    with context_parallel(mesh, **spread) if mesh else contextlib.nullcontext():
        values = (
            rewards(model, model.score, inputs, group) if method == "scalar" else mean_logprobs(model, inputs, group)
        )
        loss_of(method, values).backward()
    return torch.cat([(each.grad.full_tensor() if mesh else each.grad).flatten() for each in model.parameters()])


class Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, own):
        distributed.all_gather(parts := [torch.empty_like(own.contiguous()) for _ in range(2)], own.contiguous())
        return torch.cat(parts, 2)

    @staticmethod
    def backward(ctx, grad):
        distributed.all_reduce(total := grad.contiguous().clone())
        return total.chunk(2, 2)[distributed.get_rank()]


def gathering_attention(module, query, key, value, _mask, scaling, position_ids, **_):
    key, value = (Gathered.apply(each).repeat_interleave(module.num_key_value_groups, 1) for each in (key, value))
    is_hidden = Gathered.apply(position_ids[:, None])[:, :, None] > position_ids[:, None, :, None]
    weights = (query @ key.mT * scaling).masked_fill(is_hidden, -torch.inf).softmax(-1)
    return (weights @ value).transpose(1, 2), None


if __name__ == "__main__":
    folder, out = map(Path, sys.argv[1:])
    transformers.AttentionInterface.register("gathering", gathering_attention)
    distributed.init_process_group("gloo")
    mesh = distributed.init_device_mesh("cpu", (2,))
    for method in EXAMPLES:
        model = load(folder, method)
        model.config._attn_implementation = "gathering"
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
        torch.save(gradient(model, method, mesh), out / f"{method}-{distributed.get_rank()}.pt")
    distributed.destroy_process_group()
