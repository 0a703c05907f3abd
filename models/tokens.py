"""The token interface: ids go in, and ids with their log-probabilities come out.

Training needs it, because a loss must be computed on the very tokens that the model read and sampled.
The back ends are `vllm.py` and `local/model.py`.
"""

import abc
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol, Self

from ctxagent.common.events import Notify
from ctxagent.common.records import updated
from ctxagent.models.chat import ChatMessage, ChatTool, Content
from ctxagent.models.errors import WindowExceeded
from ctxagent.models.prompts import ImageIds, Prompt, PromptBuilder, Thinking, Tokenizer
from ctxagent.models.tool_calls import THINKING_END, THINKING_START
from ctxagent.models.tool_prompts import ANY_TOOL, ToolPrompts
from ctxagent.store.config import ModelConfig, Prices
from ctxagent.store.trajectory import Image, Usage

DEFAULT_REPLY_TOKENS = 8192
SHORTEST_REPLY_TOKENS = 256


class Sampling(NamedTuple):
    """How to sample. `pattern` is a regular expression that the whole answer must match.

    A `temperature` or `top_p` of None is left to the back end. The token `stop` ends the answer, and is part of it.
    """

    limit: int
    pattern: str | None = None
    temperature: float | None = 1
    top_p: float | None = 1
    seed: int | None = None
    stop: int | None = None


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
        self._tool_prompts: dict[str, ToolPrompts | None] = {}

    async def prompts(self) -> PromptBuilder:
        """Return the builder of this model's prompts. The first call reads the chat template."""
        if self._prompts is None:
            self._prompts = await PromptBuilder.create(self.tokenizer, self._image_ids)
        return self._prompts

    async def tool_prompts(self, tools: Sequence[ChatTool]) -> ToolPrompts | None:
        """Return the builder of prompts that offer these tools, if the chat template has a form for them."""
        if (key := repr(tools)) not in self._tool_prompts:
            self._tool_prompts[key] = await ToolPrompts.create(await self.prompts(), tools)
        return self._tool_prompts[key]

    async def has_tool_calls(self) -> bool:
        """Whether the chat template has tools, in a form that is known here."""
        return await self.tool_prompts([ANY_TOOL]) is not None

    async def takes_images(self) -> bool:
        """Find out whether `reply` can be given images."""
        return self._image_ids is not None

    async def reply(
        self, system: str, messages: Sequence[ChatMessage], sampling: Sampling, tools: Sequence[ChatTool] = ()
    ) -> TokenCompletion:
        """Answer a conversation. The answer gets what is left of the window, if that is less than its limit.

        `tools` need `tool_prompts`. The text holds the tag that opens the thinking, even if the prompt supplied it.
        """
        builder = await self.prompts()
        prompt = await ((await self.tool_prompts(tools) if tools else None) or builder).conversation(system, messages)
        room = sampling.limit if self.window is None else self.window - len(prompt.ids)
        if room < min(sampling.limit, SHORTEST_REPLY_TOKENS):
            raise WindowExceeded
        sampling, thinking = sampling._replace(limit=min(room, sampling.limit)), builder.thinking
        if thinking and sampling.pattern:
            completion = await self._think_freely(prompt, sampling, thinking)
        else:
            completion = await self.complete(prompt, sampling)
        return completion._replace(text=(THINKING_START if thinking and thinking.is_open else "") + completion.text)

    async def _think_freely(self, prompt: Prompt, sampling: Sampling, thinking: Thinking) -> TokenCompletion:
        """Hold only what follows the thinking to the pattern. Two requests do that alike on every engine."""
        thought = await self.complete(prompt, sampling._replace(pattern=None, stop=thinking.end))
        if thought.ids[-1:] != [thinking.end]:
            return thought
        text, left = thought.text.removesuffix(THINKING_END) + THINKING_END, sampling.limit - len(thought.ids)
        if not left:
            return thought._replace(text=text, cut_short=True)
        so_far = Prompt(prompt.ids + thought.ids, images=prompt.images)
        rest = await self.complete(so_far, sampling._replace(limit=left, pattern=rf"\n{{0,2}}({sampling.pattern})"))
        usage = thought.usage + updated(rest.usage, prompt_tokens=0, cached_tokens=0, cache_write_tokens=0)
        ids, logprobs = thought.ids + rest.ids, thought.logprobs + rest.logprobs
        return TokenCompletion(prompt, ids, logprobs, text + rest.text, rest.cut_short, usage)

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
