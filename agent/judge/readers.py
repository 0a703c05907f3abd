"""The ways of asking a model one question: by chat, by token ids, and for a scalar."""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from ctxagent.agent.judge.question import MAX_TOKENS, JudgeQuestion, TooLong
from ctxagent.agent.judge.verdicts import without_control_tokens
from ctxagent.agent.policies.base import WindowExceeded, priced
from ctxagent.agent.prompts import SMALL_WINDOW
from ctxagent.common.errors import ModelError
from ctxagent.common.text import encodable, redact
from ctxagent.models.anthropic import DEFAULT_REPLY_TOKENS
from ctxagent.models.endpoint import Endpoint, Rejected
from ctxagent.models.prompts import ImageIds, PromptBuilder, Tokenizer
from ctxagent.models.tokens import Engine, Sampling
from ctxagent.models.usage import anthropic_usage, chat_usage
from ctxagent.models.vllm import complete
from ctxagent.store.config import JudgeConfig, Prices
from ctxagent.store.judgement import Reading
from ctxagent.store.trajectory import Usage

# As in the paper. A trained judge must meet the template that it was trained on.
NO_THINKING = {"enable_thinking": False}

_ANSWER = "CTXJUDGEDTEXT"


class Encoder(PromptBuilder):
    _closing: list[int]

    @classmethod
    async def create(cls, tokenizer: Tokenizer, image_ids: ImageIds | None = None) -> Self:
        encoder = await super().create(tokenizer, image_ids)
        user = {"role": "user", "content": "?"}
        rendered = await tokenizer.render([user, {"role": "assistant", "content": _ANSWER}, user]) or ""
        closing = re.match(r"\s*<[^>]*>\s*", rendered.partition(_ANSWER)[2])
        encoder._closing = [token for token, _ in await tokenizer.encode(closing[0])] if closing else []
        return encoder

    async def exchange(self, task: str, answer: str) -> list[int]:
        """What a scalar model reads: the task as the user's turn, and the answer as a whole turn of the assistant."""
        ids = await self.single(task) + await self.plain(answer) + self._closing
        self._cache.pop(answer, None)
        return ids


def checked(ids: list[int], room: int) -> list[int]:
    if len(ids) > room:
        raise TooLong(room / len(ids))
    return ids


Json = dict[str, Any]
Sample = Callable[[list[int], Sampling], Awaitable[Reading]]
Score = Callable[[list[int]], Awaitable[float]]

# It errs low, since a server refuses what is too long, and nothing restores what was cut for no reason.
_CHARACTERS_PER_TOKEN = 4


class Reader(Protocol):
    """`room` is the most tokens that a prompt may have."""

    model: str
    room: int

    async def read(self, question: JudgeQuestion, texts: list[str], draw: int) -> Reading:
        """`draw` tells apart samples of one question. Raises TooLong, WindowExceeded or ModelError."""


def limits(settings: JudgeConfig, window: int | None, *, replies: bool = True) -> tuple[int, int]:
    """The tokens for the prompt, and for the reply."""
    window = settings.window or window
    reply = (settings.max_reply_tokens or (256 if window and window <= SMALL_WINDOW else 2048)) * replies
    room = (window or MAX_TOKENS + reply) - reply
    return max(1, room if settings.window else min(room, MAX_TOKENS)), reply


@dataclass
class ChatReader:
    model: str
    room: int
    endpoint: Endpoint
    settings: JudgeConfig
    prices: Prices | None
    is_anthropic: bool
    _takes_temperature: bool = True

    async def read(self, question: JudgeQuestion, texts: list[str], draw: int) -> Reading:
        message = without_control_tokens(question.message(*texts))
        if len(message) > self.room * _CHARACTERS_PER_TOKEN:
            raise TooLong(self.room * _CHARACTERS_PER_TOKEN / len(message))
        answer, request = await self._send(message), {"messages": message}
        try:
            content, cut_short, usage = (_from_anthropic if self.is_anthropic else _from_chat)(answer, request)
            parts = [content] if isinstance(content, str) else [p["text"] for p in content if p["type"] == "text"]
        except (LookupError, TypeError, AttributeError, ValueError):
            raise ModelError(f"{self.endpoint.name} did not answer with a completion. Check --base-url.") from None
        text = redact(encodable("".join(parts)), self.endpoint.config.secrets)
        return Reading(text=text, cut_short=cut_short, usage=priced(usage, self.prices))

    async def _send(self, message: str) -> Json:
        body: Json = {"model": self.model, "messages": [{"role": "user", "content": message}]}
        if limit := self.settings.max_reply_tokens or DEFAULT_REPLY_TOKENS * self.is_anthropic:
            is_openai = self.endpoint.url.host.endswith(("api.openai.com", ".openai.azure.com"))
            body["max_completion_tokens" if is_openai else "max_tokens"] = limit
        if self._takes_temperature:
            body["temperature"] = self.settings.temperature or 0
        try:
            route = "messages" if self.is_anthropic else "chat/completions"
            return await self.endpoint.request(route, body | self.endpoint.config.extra)
        except Rejected as error:
            if "temperature" not in body or "temperature" not in error.said.lower():
                raise
        self._takes_temperature = False  # Reasoning models refuse any but their own.
        return await self._send(message)


def _from_chat(answer: Json, request: Json) -> tuple[Any, bool, Usage]:
    choice = answer["choices"][0]
    cut_short = choice.get("finish_reason") in ("length", "content_filter")
    return choice["message"].get("content") or "", cut_short, chat_usage(answer, request)


def _from_anthropic(answer: Json, request: Json) -> tuple[Any, bool, Usage]:
    if answer.get("stop_reason") == "model_context_window_exceeded":
        raise WindowExceeded
    usage = anthropic_usage(answer, request)
    return answer["content"], answer.get("stop_reason") in ("max_tokens", "refusal"), usage


@dataclass
class TokenReader:
    model: str
    room: int
    reply_tokens: int
    encoder: Encoder
    settings: JudgeConfig
    sample: Sample

    async def read(self, question: JudgeQuestion, texts: list[str], draw: int) -> Reading:
        ids = checked(await self.encoder.single(question.message(*texts)), self.room)
        pattern = question.pattern(self.reply_tokens) if self.settings.constrain else None
        seed = (int(question.digest()[:7], 16) + draw) % 2**31
        return await self.sample(ids, Sampling(self.reply_tokens, pattern, self.settings.temperature or 0, seed=seed))


def sample_in_process(engine: Engine, tokenizer: Any) -> Sample:
    async def sample(ids: list[int], sampling: Sampling) -> Reading:
        sampled, _, reused = await engine.sample(ids, sampling)
        usage = Usage(prompt_tokens=len(ids), cached_tokens=reused, completion_tokens=len(sampled))
        text = str(tokenizer.decode(sampled, skip_special_tokens=True))
        return Reading(text=text, cut_short=len(sampled) >= sampling.limit, usage=usage)

    return sample


def sample_on_vllm(endpoint: Endpoint, model: str, prices: Prices | None) -> Sample:
    async def sample(ids: list[int], sampling: Sampling) -> Reading:
        options = {"temperature": sampling.temperature, "seed": sampling.seed}
        done = await complete(endpoint, model, ids, sampling.limit, sampling.pattern, options)
        return Reading(text=done.text, cut_short=done.finish_reason == "length", usage=priced(done.usage, prices))

    return sample


@dataclass
class ScalarReader:
    model: str
    room: int
    encoder: Encoder
    score: Score

    async def read(self, question: JudgeQuestion, texts: list[str], draw: int) -> Reading:
        ids = checked(await self.encoder.exchange(*texts), self.room)
        if not math.isfinite(value := await self.score(ids)):
            raise ModelError(f"{self.model} gave the score {value}, so its weights are damaged. Use another judge.")
        return Reading(value=value, usage=Usage(prompt_tokens=len(ids)))


def score_on_vllm(endpoint: Endpoint, model: str) -> Score:
    async def score(ids: list[int]) -> float:
        # With the activation, the sigmoid would round large scores to a tie.
        body = {"model": model, "input": ids, "use_activation": False}
        try:
            (value,) = (await endpoint.request("../classify", body))["data"][0]["probs"]
            return float(value)
        except Rejected as error:
            if error.status not in (404, 501):
                raise
        except (LookupError, TypeError, ValueError):
            pass
        raise ModelError(
            f"{endpoint.name} does not serve {model} as a scalar model with one output. "
            "Start it with `vllm serve MODEL --runner pooling`, or choose another `judge.mode`."
        )

    return score


def one_at_a_time(score: Callable[[list[int]], float]) -> Score:
    lock = asyncio.Lock()

    async def in_turn(ids: list[int]) -> float:
        async with lock:
            return await asyncio.to_thread(score, ids)

    return in_turn
