"""Checking, copying and blanking a LoRA adapter's files, without loading its model.

safetensors comes with the `train` extra, so it is imported on use: `nightly schedule` works without it.
"""

import shutil
from pathlib import Path

from ctxagent.common.errors import InputError
from ctxagent.common.files import remove_tree, write_atomically
from ctxagent.models.adapters import read_adapter
from ctxagent.store.config import Config
from ctxagent.store.config_sources import POLICY_CONFIG, merge_settings, policy_settings, policy_toml, validated

WEIGHTS_NAME = "adapter_model.safetensors"


def is_whole(folder: Path) -> bool:
    """Whether the folder reads as an adapter. Only a digest would show a changed weight."""
    import safetensors

    try:
        with safetensors.safe_open(folder / WEIGHTS_NAME, "numpy") as weights:
            return bool(weights.keys()) and read_adapter(str(folder)) is not None
    except (OSError, safetensors.SafetensorError, InputError):
        return False


def copy_adapter(source: Path, target: Path, settings_from: Path, trained: Config | None = None) -> None:
    """Copy an adapter with the settings of the policy in `settings_from`, and the prompt and form it was `trained` on.

    It does not take the limits that it was trained with, since those were set for the cost of training.
    """
    remove_tree(target)
    target.mkdir(parents=True)
    for name in ("adapter_config.json", WEIGHTS_NAME):
        shutil.copyfile(source / name, target / name)
    settings = policy_settings(settings_from)
    validated(Config, settings, str(settings_from / POLICY_CONFIG))
    if trained:
        learnt = trained.model_dump(include={"agent": {"prompt", "tools"}, "model": {"actions"}})
        settings = merge_settings(settings, learnt)
    (target / POLICY_CONFIG).write_text(policy_toml(settings), encoding="utf-8")


def make_blank(folder: Path) -> None:
    """Set LoRA's B to zero. The adapter then changes nothing, which lets a server go back to its base model."""
    import safetensors.torch  # NumPy has no bfloat16.

    path = folder / WEIGHTS_NAME
    tensors = safetensors.torch.load(path.read_bytes())
    for name, tensor in tensors.items():
        if ".lora_B." in name:
            tensor.zero_()
    write_atomically(path, safetensors.torch.save(tensors, {"format": "pt"}))
