"""Faster linear layers for a model that only samples and scores, in fp32 on an x86 CPU.

torch multiplies fp32 matrices with MKL, which is slow on AMD's CPUs, most of all for the few rows of a decoding step.
torch also ships oneDNN, which is not. Both compute in fp32, so results differ only by rounding.
"""

from typing import Any

import torch
from peft.tuners import lora

from ctxagent.models.local.decoding import has_plain_attention

_OPERATORS = ("_reorder_linear_weight", "_linear_pointwise")  # torch.compile calls these, but they are not public.
_USUAL_ROWS = 16  # oneDNN lays a weight out for this many rows. Any other number works too.


class OneDnnLinear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)
        self._bias = None if bias is None else bias.detach()

    def forward(self, rows: torch.Tensor) -> Any:
        if not rows.numel():  # oneDNN refuses an empty input, which the LM head gets while a prompt is read.
            return rows.new_empty(*rows.shape[:-1], self._weight.size(0))
        return torch.ops.mkldnn._linear_pointwise(rows, self._weight, self._bias, "none", [], "")


@torch.no_grad()
def speed_up(model: Any) -> None:
    """Replace the linear layers where that is known to be safe. The model can then be neither trained nor saved."""
    has_onednn = all(hasattr(torch.ops.mkldnn, name) for name in _OPERATORS)
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    is_fp32_on_cpu = model.dtype == torch.float32 and model.device.type == "cpu"
    # Other architectures may read a layer's weight without calling the layer.
    if has_onednn and is_x86 and is_fp32_on_cpu and has_plain_attention(model.config):
        _replace_layers(model)


def _replace_layers(module: torch.nn.Module) -> None:
    for name, child in list(module.named_children()):
        if type(child) is torch.nn.Linear:
            setattr(module, name, OneDnnLinear(child.weight, child.bias))
        elif type(child) is lora.Linear and not child.lora_variant and not any(child.lora_bias.values()):
            # The sum is a new tensor, because an LM head may share its weight with the embedding.
            weight = child.weight + sum(map(child.get_delta_weight, child.active_adapters))
            setattr(module, name, OneDnnLinear(weight, child.bias))
        elif not type(child).__module__.startswith("peft."):
            _replace_layers(child)
