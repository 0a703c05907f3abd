"""An adapter's files, handled without loading it."""

import json
import shutil
import struct
from pathlib import Path
from typing import Any

from ctxagent.common.errors import InputError
from ctxagent.common.files import remove_tree
from ctxagent.models.adapters import read_adapter
from ctxagent.store.config import AgentConfig, Config
from ctxagent.store.config_sources import POLICY_CONFIG, merge_settings, policy_toml, read_toml, validated

WEIGHTS_NAME = "adapter_model.safetensors"

_FILES = ("adapter_config.json", WEIGHTS_NAME)
_LARGEST_HEADER = 100_000_000  # The format's own limit.


def is_whole(folder: Path) -> bool:
    """Whether it reads as an adapter. Only a digest would show a changed weight."""
    try:
        start, tensors = _layout(folder / WEIGHTS_NAME)
        size = start + max(tensor["data_offsets"][1] for tensor in tensors.values())
        return read_adapter(str(folder)) is not None and size == (folder / WEIGHTS_NAME).stat().st_size
    except (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error, InputError):
        return False


def copy_adapter(source: Path, target: Path, settings_from: Path, agent: AgentConfig | None = None) -> None:
    """A policy keeps its parent's limits, since training's are set for its own cost. `agent` has its prompt."""
    remove_tree(target)
    target.mkdir(parents=True)
    for name in _FILES:
        shutil.copyfile(source / name, target / name)
    path = settings_from / POLICY_CONFIG
    settings = read_toml(path, str(path)) if path.is_file() else {}
    validated(Config, settings, str(path))
    settings = merge_settings(settings, {"agent": agent.model_dump(include={"prompt", "tools"})} if agent else {})
    (target / POLICY_CONFIG).write_text(policy_toml(settings))


def make_blank(folder: Path) -> None:
    """With B at zero an adapter changes nothing, and can still be trained. It lets a server go back to its base."""
    start, tensors = _layout(folder / WEIGHTS_NAME)
    with (folder / WEIGHTS_NAME).open("r+b") as file:
        for name, tensor in tensors.items():
            if ".lora_B." in name:
                first, last = tensor["data_offsets"]
                file.seek(start + first)
                file.write(bytes(last - first))


def _layout(weights: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry in the header."""
    with weights.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(min(length, _LARGEST_HEADER)))
    return 8 + length, {name: tensor for name, tensor in header.items() if name != "__metadata__"}
