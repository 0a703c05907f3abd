"""The interface of a policy."""

from typing import Any, Protocol

from ctxagent.agent.history import History
from ctxagent.common.records import updated
from ctxagent.store.config import ModelConfig, Prices
from ctxagent.store.trajectory import Turn, Usage


class WindowExceeded(Exception):
    """The history does not fit the model's window."""


class PolicyQuit(Exception):
    """The person who was typing the actions has left."""


class Policy(Protocol):
    """A policy keeps nothing of an episode but caches, so many episodes can share one."""

    kind: str
    model: str
    window: int | None
    prices: Prices | None
    sees_images: bool

    async def act(self, history: History) -> Turn:
        """Raises WindowExceeded, or ModelError once retries are spent."""


def sampling_fields(config: ModelConfig, history: History) -> dict[str, Any]:
    """For a request to a server."""
    fields = config.model_dump(include={"temperature", "top_p"}, exclude_none=True)
    if history.temperature is not None:
        fields["temperature"] = history.temperature
    return fields if config.seed is None else fields | {"seed": config.seed + history.draw}


def priced(usage: Usage, prices: Prices | None) -> Usage:
    """Add the cost, unless the server stated one. A stated cost of 0 stands only if the prices agree."""
    if prices is None or usage.cost:
        return usage
    fresh = usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens
    cost = (
        fresh * prices.input
        + usage.cached_tokens * (prices.input if prices.cached_input is None else prices.cached_input)
        + usage.cache_write_tokens * (prices.input if prices.cache_write is None else prices.cache_write)
        + usage.completion_tokens * prices.output
    )
    return updated(usage, cost=cost / 1e6)
