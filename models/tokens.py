"""The token interface: ids go in, and ids with their log-probabilities come out.

Training needs it, because a loss must be computed on the very tokens that the model read and sampled.
The back ends are `vllm.py` and `local/model.py`.
"""

import abc
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol, Self

from ctxagent.common.events import Notify
from ctxagent.models.chat import ChatMessage, Content
from ctxagent.models.errors import WindowExceeded
from ctxagent.models.prompts import ImageIds, Prompt, PromptBuilder, Tokenizer
from ctxagent.store.config import ModelConfig, Prices
from ctxagent.store.trajectory import Image, Usage

DEFAULT_REPLY_TOKENS = 8192
SHORTEST_REPLY_TOKENS = 256


class Sampling(NamedTuple):
    """How to sample. `pattern` is a regular expression that the whole answer must match.

    A `temperature` or `top_p` of None is left to the back end.
    """

    limit: int
    pattern: str | None = None
    temperature: float | None = 1
    top_p: float | None = 1
    seed: int | None = None


class TokenCompletion(NamedTuple):
    """The `prompt` that the model read, and what it sampled.

    `logprobs` are before temperature. vLLM's are after the grammar.
    """

    prompt: Prompt
    ids: list[int]
    logprobs: list[float]
    text: str
    cut_short: bool
    usage: Usage


class NextToken(NamedTuple):
    """Log-probabilities by token id. All may be shifted by one constant, so only their differences count."""

    scores: dict[int, float]
    prompt_tokens: int


class TokenModel(abc.ABC):
    """A model that is asked in token ids. Its methods raise the errors in `errors.py`, or ModelError."""

    kind: ClassVar[str]
    """Trajectories record it."""

    def __init__(
        self,
        config: ModelConfig,
        name: str,
        window: int | None,
        tokenizer: Tokenizer,
        prices: Prices | None = None,
        image_ids: ImageIds | None = None,
    ) -> None:
        self.config = config
        self.name = name
        self.window = window
        self.tokenizer = tokenizer
        self.prices = prices
        self._image_ids = image_ids
        self._prompts: PromptBuilder | None = None

    async def prompts(self) -> PromptBuilder:
        """Return the builder of this model's prompts. The first call reads the chat template."""
        if self._prompts is None:
            self._prompts = await PromptBuilder.create(self.tokenizer, self._image_ids)
        return self._prompts

    async def takes_images(self) -> bool:
        """Find out whether `reply` can be given images."""
        return self._image_ids is not None

    async def reply(self, system: str, messages: Sequence[ChatMessage], sampling: Sampling) -> TokenCompletion:
        """Answer a conversation. The answer gets what is left of the window, if that is less than its limit."""
        prompt = await (await self.prompts()).conversation(system, messages)
        room = sampling.limit if self.window is None else self.window - len(prompt.ids)
        if room < min(sampling.limit, SHORTEST_REPLY_TOKENS):
            raise WindowExceeded
        return await self.complete(prompt, sampling._replace(limit=min(room, sampling.limit)))

    @abc.abstractmethod
    async def complete(self, prompt: Prompt, sampling: Sampling) -> TokenCompletion:
        """Continue a prompt."""

    @abc.abstractmethod
    async def next_token(self, content: Content, candidates: list[int]) -> NextToken:
        """Score each candidate as the first token of the answer to one message."""

    @abc.abstractmethod
    def with_settings(self, config: ModelConfig, listener: Notify) -> Self:
        """Return the same model on the same weights or connections, with other settings."""

    async def _single(self, content: Content) -> list[int]:
        """Build the prompt for one message, which must leave room for a token."""
        ids = await (await self.prompts()).single(content)
        if self.window and len(ids) >= self.window:
            raise WindowExceeded
        return ids


class ScalarModel(Protocol):
    """A sequence classifier with one output, such as a reward model."""

    name: str
    window: int | None

    async def prompts(self) -> PromptBuilder: ...

    async def classify(self, ids: list[int]) -> float:
        """Return the output before any activation."""


class Sample(NamedTuple):
    """What an engine sampled. `reused` prompt tokens came from a cache."""

    ids: list[int]
    logprobs: list[float]
    reused: int = 0


class Engine(Protocol):
    """What samples for a `LocalModel`: our own `Sampler`, or the vLLM inside a training process."""

    async def sample(self, prompt: list[int], sampling: Sampling, images: Sequence[Image] = ()) -> Sample:
        """Continue `prompt`, which holds the tokens of `images` in their order."""
