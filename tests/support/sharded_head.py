"""The gradient of a vision model's head through TRL's fused loss. As a script, one of two processes under FSDP."""

import sys
from pathlib import Path

import torch
import torch.distributed as distributed
import transformers
from torch.distributed.fsdp import fully_shard
from trl.trainer.utils import add_fused_lm_head

from ctxagent.training.model import gather_head_early

SEQUENCES = torch.arange(60, 76).view(2, 8)


def load(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    add_fused_lm_head(model)
    return model


def head_gradient(model, ids):
    for _ in range(2):  # As under accumulation.
        model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs.mean().backward()
    return model.lm_head.weight.grad


if __name__ == "__main__":
    folder, out = map(Path, sys.argv[1:])
    distributed.init_process_group("gloo")
    mesh, rank = distributed.init_device_mesh("cpu", (2,)), distributed.get_rank()
    for name, prepare in (("plain", id), ("gathered", gather_head_early)):
        prepare(model := load(folder))
        # accelerate's units, for a model whose last norm it does not find.
        for module in [*model.get_decoder().layers, model.get_input_embeddings()]:
            fully_shard(module, mesh=mesh)
        fully_shard([model.lm_head], mesh=mesh, reshard_after_forward=False)
        fully_shard(model, mesh=mesh)
        torch.save(head_gradient(model, SEQUENCES[rank, None]).full_tensor(), out / f"{name}-{rank}.pt")
    distributed.destroy_process_group()
