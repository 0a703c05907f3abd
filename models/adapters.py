"""LoRA adapters: reading their folders, and loading them into a running vLLM."""

import json
from pathlib import Path
from typing import NamedTuple

from ctxagent.common.errors import InputError, ModelError
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.errors import Rejected, Unreachable

STARTER = Path(__file__).with_name("starter")
"""The tiny trained policy that ships with ctxagent."""


class Adapter(NamedTuple):
    base: str
    rank: int


def read_adapter(name: str) -> Adapter | None:
    """Read the folder of a PEFT adapter. Returns None if `name` is anything else."""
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
    """Round a rank up to one that `--max-lora-rank` takes."""
    return next((size for size in (8, 16, 32, 64, 128, 256, 320, 512) if size >= rank), rank)


async def loaded_adapters(endpoint: Endpoint) -> dict[str, str]:
    """Return the folder of each adapter on the server, by its name."""
    listing = (await endpoint.request("models", retries=min(2, endpoint.config.retries))).get("data") or []
    return {str(m["id"]): str(m.get("root")) for m in listing if isinstance(m, dict) and m.get("parent")}


async def load_adapter(endpoint: Endpoint, name: str, folder: Path) -> None:
    """Load an adapter. `name` must be new for these weights, because vLLM's prefix cache is keyed by it."""
    try:
        body = {"lora_name": name, "lora_path": str(folder)}
        # vLLM answers 500 for an adapter that it cannot take, which no retry would change.
        await endpoint.request("load_lora_adapter", body, retries=min(2, endpoint.config.retries), plain=True)
    except Unreachable:
        raise
    except ModelError as error:
        if isinstance(error, Rejected) and "already been loaded" in error.said:
            return
        raise ModelError(
            f"{error} To load adapters, vLLM needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, --enable-lora and a "
            f"--max-lora-rank of at least the adapter's, and it must see {folder.parent} under that path."
        ) from None


async def unload_adapter(endpoint: Endpoint, name: str) -> None:
    await endpoint.request("unload_lora_adapter", {"lora_name": name}, retries=0, plain=True)
