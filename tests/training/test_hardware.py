"""Nothing falls back to the CPU in silence, and memory is weighed before any work."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from ctxagent.common.errors import InputError, ModelError
from ctxagent.models.connect import route
from ctxagent.models.local.loading import frozen_dtype
from ctxagent.store.config import ModelConfig
from ctxagent.training.checks import check_hardware
from ctxagent.training.memory import check_memory
from ctxagent.training.nightly.host import OWN_SERVERS_SHARE, WHOLE_CARD
from ctxagent.training.nightly.settings import load_settings
from ctxagent.training.recipe import load_recipe
from ctxagent.training.starting_model import StartingModel
from support.command import ctxagent
from support.repos import write_files

# The defaults of transformers' Qwen3.5 text model are those of the 9B size.
NINE_B = transformers.Qwen3_5Config(architectures=["Qwen3_5ForConditionalGeneration"])
EIGHT_B = transformers.Qwen3Config(num_hidden_layers=36, num_key_value_heads=8, intermediate_size=12288)


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Eight H100s on a driver that is too old for CUDA 13."""
    script = '#!/bin/sh\ncase $1 in *driver*) echo 550.54.15;; *) yes "NVIDIA H100, 81559" | head -n 8;; esac'
    (write_files(tmp_path / "bin", {"nvidia-smi": script}) / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def start_of(config):
    return StartingModel("model", None, config, None)


def test_a_card_that_torch_cannot_use_is_refused_with_the_cause(cards, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for attempt in (frozen_dtype, lambda: check_hardware(load_recipe("cpu"))):
        with pytest.raises(ModelError, match=r"driver 580 or later, and the driver is 550\.54"):
            attempt()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert frozen_dtype() == torch.float32


def test_a_broken_driver_sends_no_work_to_the_cpu(cards, tmp_path):
    write_files(
        tmp_path / "bin", {"nvidia-smi": "#!/bin/sh\necho Driver/library version mismatch; exit 18", "vllm": ""}
    )
    for program in (tmp_path / "bin").iterdir():
        program.chmod(0o755)
    served = load_recipe("gpu", None, {"model": {"base_url": "http://127.0.0.1"}, "rollouts": {"sampler": "server"}})
    for attempt in (lambda: route(ModelConfig()), lambda: check_hardware(served)):
        with pytest.raises(ModelError, match="version mismatch"):
            attempt()


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch would find the real card")
def test_doctor_tries_the_card(cards):
    done = ctxagent("doctor", "--json")
    (gpu,) = [check for check in json.loads(done.stdout)["checks"] if check["name"] == "gpu"]
    assert not gpu["ok"] and "torch cannot use it" in gpu["detail"]


@pytest.mark.parametrize(("preset", "config"), [("gpu", NINE_B), ("paper", EIGHT_B), ("cluster", EIGHT_B)])
def test_each_preset_fits_its_cards_and_a_longer_sequence_is_refused(cards, preset, config):
    place = {"model": {"base_url": "http://127.0.0.1"}, "launch": {"address": "first:1"}}
    check_memory(load_recipe(preset, None, place), start_of(config))
    with pytest.raises(InputError, match=r"Training needs about .* and has 79\.6 GB"):
        check_memory(load_recipe(preset, None, place | {"train": {"max_tokens": 131_072}}), start_of(config))


def test_a_night_fits_beside_its_own_server_and_not_beside_a_larger_one(cards):
    recipe = load_settings("gpu", None, {"nightly": {"repos": ["."]}}).recipe()
    check_memory(recipe, start_of(NINE_B), WHOLE_CARD - OWN_SERVERS_SHARE)
    with pytest.raises(InputError, match=r"serve\.gpu_share"):
        check_memory(recipe, start_of(NINE_B), 0.5)


@pytest.mark.full
def test_the_gpu_check_trains_at_a_tiny_size():
    script = Path(__file__).parents[2] / "benchmarks/gpu_check.py"
    printed = subprocess.check_output([sys.executable, script, "--tiny"], text=True)
    assert "tokens a second" in printed and "against an estimate" in printed
