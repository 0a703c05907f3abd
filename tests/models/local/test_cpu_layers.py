"""The faster layers, against the layers that they replace."""

import peft
import pytest
import torch

from ctxagent.models.local.cpu_layers import OneDnnLinear, speed_up
from ctxagent.models.local.loading import load_model
from support.models import random_model

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="Only x86 CPUs get other layers."
)
IDS = torch.tensor([list(range(100, 140))])
ADAPTERS = {
    "none": None,
    "plain": {"target_modules": "all-linear", "lora_alpha": 24},
    "on a tied head": {"target_modules": ["lm_head", "v_proj"], "use_rslora": True},
    "dora": {"target_modules": ["q_proj"], "use_dora": True},
    "with a bias": {"target_modules": ["q_proj"], "lora_bias": True},
    "with a whole layer": {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]},
}


def has_fast_layers(model):
    return any(isinstance(layer, OneDnnLinear) for layer in model.modules())


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT warns of the tied head.
@pytest.mark.parametrize("adapter", ADAPTERS.values(), ids=ADAPTERS)
@torch.no_grad()
def test_logits_stay_the_same(adapter, tmp_path):
    model, _ = load_model(str(random_model(tmp_path, attention_bias=True)), torch.float32)
    if adapter:
        model.add_adapter(peft.LoraConfig(**adapter))
    for weight in model.parameters():  # Biases and adapters begin as zeros, which would hide their loss.
        weight.normal_(std=0.3)
    before = model.eval()(IDS).logits

    speed_up(model)

    assert has_fast_layers(model)
    torch.testing.assert_close(model(IDS).logits, before, atol=1e-4, rtol=1e-4)
    assert model(IDS, logits_to_keep=torch.tensor([], dtype=torch.long)).logits.shape == (1, 0, before.size(2))


@pytest.mark.parametrize(("dtype", "model_type"), [(torch.bfloat16, "llama"), (torch.float32, "other")])
def test_other_number_formats_and_architectures_keep_their_layers(dtype, model_type, tmp_path):
    model, _ = load_model(str(random_model(tmp_path)), dtype)
    model.config.model_type = model_type
    speed_up(model)
    assert not has_fast_layers(model)
