"""Folders that `ctxagent train` wrote: the settings that they carry, and the starter policy that ships."""

import json
from pathlib import Path
from typing import NamedTuple

from ctxagent.common.errors import InputError, ModelError
from ctxagent.models.endpoint import Endpoint, Rejected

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


async def loaded_adapters(endpoint: Endpoint) -> dict[str, str]:
    """Each one's name and folder."""
    listing = (await endpoint.request("models", retries=min(2, endpoint.config.retries))).get("data") or []
    return {str(m["id"]): str(m.get("root")) for m in listing if isinstance(m, dict) and m.get("parent")}


async def load_adapter(endpoint: Endpoint, name: str, folder: Path) -> None:
    """`name` must be new for these weights: vLLM's prefix cache is keyed by it."""
    try:
        body = {"lora_name": name, "lora_path": str(folder)}
        # vLLM answers 500 for an adapter that it cannot take, which no retry would change.
        await endpoint.request("load_lora_adapter", body, retries=min(2, endpoint.config.retries), plain=True)
    except ModelError as error:
        if isinstance(error, Rejected) and "already been loaded" in error.said:
            return
        if "cannot be reached" in str(error) or "no whole reply" in str(error):
            raise
        raise ModelError(
            f"{error} To load adapters, vLLM needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, --enable-lora and a "
            f"--max-lora-rank of at least the adapter's, and it must see {folder.parent} under that path."
        ) from None


async def unload_adapter(endpoint: Endpoint, name: str) -> None:
    await endpoint.request("unload_lora_adapter", {"lora_name": name}, retries=0, plain=True)
