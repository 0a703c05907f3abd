"""Asking a server what it serves."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.errors import Rejected, UnknownModel
from ctxagent.store.config import ModelConfig, Prices
from ctxagent.store.config_sources import with_trained_form
from ctxagent.store.policy import SERVED_NAME

_WINDOW_FIELDS = ("max_model_len", "context_length", "context_window", "max_input_tokens")


@dataclass(frozen=True)
class ServedModel:
    """The model to use. The user's settings win over what the server says of it."""

    name: str
    window: int | None = None
    prices: Prices | None = None
    is_vllm: bool = False
    listed: tuple[str, ...] = ()
    root: str = ""
    """Where vLLM loaded it from."""

    def with_its_form(self, config: ModelConfig) -> ModelConfig:
        """Take a trained policy's form of actions from its promoted name, or from its folder if that is here."""
        if config.actions == "auto" and (promoted := SERVED_NAME.fullmatch(self.name)):
            return updated(config, actions=promoted["actions"] or "text")
        with contextlib.suppress(InputError):  # The server may name any folder.
            return with_trained_form(config, Path(self.root)) if self.is_vllm and self.root else config
        return config

    def unknown_model(self, server: str, said: str = "") -> UnknownModel:
        cure = f"Name one with --model. It lists: {', '.join(self.listed[:12])}."
        cure = cure if self.listed else "It lists none, so check that --base-url is right, and then --model."
        words = f" It said: {said}" if said else ""
        return UnknownModel(f"The server at {server} has no model `{self.name}`. {cure}{words}")


async def find_model(endpoint: Endpoint, *, promoted: bool = False) -> ServedModel:
    """Find the configured model, or the only one. With `promoted`, the server's latest policy comes first."""
    config = endpoint.config
    try:
        listing = (await endpoint.request("models", retries=min(2, config.retries))).get("data")
    except Rejected as error:
        # A gateway may have no list, and a key may be restricted to completions.
        if not config.name or (error.status == 401 and "scope" not in error.said):
            raise
        listing = None
    models = {str(m["id"]): m for m in listing or [] if isinstance(m, dict) and "id" in m}
    bases = [name for name, model in models.items() if not model.get("parent")]
    policies = {found["time"]: name for name in models if (found := SERVED_NAME.fullmatch(name))}
    if promoted and policies:
        config = updated(config, name=policies[max(policies)])
    if not config.name and len(bases) != 1:
        raise InputError(f"Name a model with --model. The server lists: {', '.join(list(models)[:12]) or 'none'}.")
    name = config.name or bases[0]
    entry = models.get(name, {})
    described = {**models.get(entry.get("parent") or "", {}), **{key: value for key, value in entry.items() if value}}
    if isinstance(meta := described.get("meta"), dict):  # llama.cpp's. Its `n_ctx_train` is not what it serves.
        described.setdefault("context_length", meta.get("n_ctx"))
    window = next((described[key] for key in _WINDOW_FIELDS if isinstance(described.get(key), int)), None)
    is_vllm = any(model.get("owned_by") == "vllm" for model in models.values())
    prices, root = config.prices or _listed_prices(entry), str(entry.get("root") or name)
    served = ServedModel(name, config.window or window, prices, is_vllm, tuple(models), root)
    if is_vllm and name not in models:
        raise served.unknown_model(endpoint.name)
    return served


def _listed_prices(entry: dict[str, Any]) -> Prices | None:
    """Read the prices that OpenRouter lists, which are in dollars per token."""
    names = {"prompt": "input", "completion": "output"}
    names |= {"input_cache_read": "cached_input", "input_cache_write": "cache_write"}
    try:
        pricing = entry["pricing"]
        return Prices(**{ours: float(pricing[theirs]) * 1e6 for theirs, ours in names.items() if theirs in pricing})
    except (KeyError, TypeError, ValueError):
        return None
