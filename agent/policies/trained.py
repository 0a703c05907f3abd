"""Folders that `ctxagent train` wrote: the settings that they carry, and the starter policy that ships."""

import json
from pathlib import Path
from typing import NamedTuple

from ctxagent.store.errors import InputError

STARTER = Path(__file__).with_name("starter")


class Adapter(NamedTuple):
    base: str
    rank: int


def read_adapter(name: str) -> Adapter | None:
    """None unless `name` is the folder of a PEFT adapter."""
    file = Path(name).expanduser() / "adapter_config.json"
    try:
        fields = json.loads(file.read_bytes())
        return Adapter(str(fields["base_model_name_or_path"]), int(fields["r"]))
    except OSError:
        return None
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{file} does not describe a LoRA adapter. Restore it, or choose another --model.") from None


def base_of(model: str) -> str:
    return adapter.base if (adapter := read_adapter(model)) else model


def servable_rank(rank: int) -> int:
    """For `--max-lora-rank`, which takes only these."""
    return next((size for size in (8, 16, 32, 64, 128, 256, 320, 512) if size >= rank), rank)
