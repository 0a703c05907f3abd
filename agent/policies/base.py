"""The interface of a policy, which turns a history into the next turn."""

from typing import Protocol

from ctxagent.agent.history import History
from ctxagent.models.chat import ChatOptions
from ctxagent.models.connect import Model
from ctxagent.store.config import ModelConfig, Prices
from ctxagent.store.trajectory import Turn


class PolicyQuit(Exception):
    """The person who was typing the actions has left."""


class Policy(Protocol):
    """A policy keeps nothing of an episode but caches, so many episodes can share one."""

    kind: str
    model: str
    window: int | None
    prices: Prices | None
    sees_images: bool

    @property
    def backend(self) -> Model | None:
        """The model that it asks, which the judge may share. None if a person types the actions."""

    async def act(self, history: History) -> Turn:
        """Choose the next turn. Raises WindowExceeded, or another ModelError once retries are spent."""


def sampling_options(config: ModelConfig, history: History) -> ChatOptions:
    """Combine the user's sampling settings with the episode's own temperature and draw."""
    return ChatOptions(
        max_tokens=config.max_reply_tokens,
        temperature=config.temperature if history.temperature is None else history.temperature,
        top_p=config.top_p,
        seed=None if config.seed is None else config.seed + history.draw,
    )
