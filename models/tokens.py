"""A policy on any engine in this process that turns token ids into token ids."""

import contextlib
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import jinja2

from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form
from ctxagent.agent.policies.base import sampling_fields
from ctxagent.models.prompts import ImageIds, Messages, PromptBuilder, reply_room
from ctxagent.store.config import ModelConfig, Prices
from ctxagent.store.trajectory import Image, Turn, Usage

DEFAULT_TEMPERATURE = 0.3


class Sampling(NamedTuple):
    """`pattern` is a regular expression that the whole answer must match."""

    limit: int
    pattern: str | None = None
    temperature: float = 1
    top_p: float = 1
    seed: int | None = None


class Sample(NamedTuple):
    """`logprobs` are before temperature; vLLM's are after the grammar. `reused` prompt tokens came from a cache."""

    ids: list[int]
    logprobs: list[float]
    reused: int = 0


class Engine(Protocol):
    async def sample(self, prompt: list[int], sampling: Sampling, images: Sequence[Image] = ()) -> Sample:
        """`prompt` holds the tokens of `images`, in their order."""


class LocalTokenizer:
    def __init__(self, tokenizer: Any, template_options: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = template_options

    async def encode(self, text: str) -> list[tuple[int, str]]:
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return list(zip(ids, self._tokenizer.convert_ids_to_tokens(ids), strict=True))

    async def render(self, messages: Messages) -> str | None:
        """Some vision models' templates write nothing for a message unless it is a list of parts."""
        in_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        template = self._tokenizer.apply_chat_template
        for form in (messages, in_parts):
            with contextlib.suppress(ValueError, TypeError, jinja2.TemplateError):
                text = str(template(form, tokenize=False, add_generation_prompt=True, **self._options))
                if messages[-1]["content"] in text:
                    return text
        return None


class TokenPolicy:
    kind = "local"

    def __init__(self, config: ModelConfig, engine: Engine, tokenizer: Any, prompts: PromptBuilder) -> None:
        self._config = config
        self.engine = engine
        self.tokenizer = tokenizer
        self._prompts = prompts
        self.model = config.name or ""
        self.window = config.window
        self.sees_images = prompts.sees_images
        self.prices: Prices | None = None

    @classmethod
    async def create(
        cls, config: ModelConfig, engine: Engine, tokenizer: Any, image_ids: ImageIds | None = None
    ) -> Self:
        plain = LocalTokenizer(tokenizer, config.extra.get("chat_template_kwargs", {}))
        return cls(config, engine, tokenizer, await PromptBuilder.create(plain, image_ids))

    async def act(self, history: History) -> Turn:
        config = self._config
        prompt = await self._prompts.build(history)
        sampling = Sampling(
            limit=reply_room(prompt, self.window, config.max_reply_tokens),
            pattern=text_form.turn_grammar(history, self.sees_images),
            temperature=sampling_fields(config, history).get("temperature", DEFAULT_TEMPERATURE),
            top_p=config.top_p or 1,
            seed=None if config.seed is None else _turn_seed(config.seed, history),
        )
        sampled, logprobs, reused = await self.engine.sample(prompt.ids, sampling, prompt.images)
        text = str(self.tokenizer.decode(sampled, skip_special_tokens=True))
        return Turn(
            text=text,
            calls=text_form.parse_calls(text),
            form="text",
            tokens=prompt.with_sample(sampled, logprobs),
            cut_short=len(sampled) == sampling.limit,
            usage=Usage(prompt_tokens=len(prompt.ids), cached_tokens=reused, completion_tokens=len(sampled)),
        )


def _turn_seed(seed: int, history: History) -> int:
    """Each turn has its own stream, so a seeded episode does not depend on what runs beside it."""
    return zlib.crc32(ascii((seed, history.draw, len(history.steps), history.task)).encode())
