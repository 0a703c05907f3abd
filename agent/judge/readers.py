"""The three ways of putting a judge's question to a model: by chat, by token ids, and for a scalar."""

import math
from typing import Protocol

from ctxagent.agent.judge.question import MAX_TOKENS, JudgeQuestion, TooLong, checked
from ctxagent.agent.judge.verdicts import without_control_tokens
from ctxagent.agent.prompts import SMALL_WINDOW
from ctxagent.common.errors import ModelError
from ctxagent.models.chat import ChatModel, ChatOptions
from ctxagent.models.prompts import Prompt, PromptBuilder
from ctxagent.models.tokens import Sampling, ScalarModel, TokenModel
from ctxagent.store.config import JudgeConfig
from ctxagent.store.judgement import Reading
from ctxagent.store.trajectory import Usage

# It errs low, since a server refuses what is too long, and nothing restores what was cut for no reason.
_CHARACTERS_PER_TOKEN = 4


class JudgeReader(Protocol):
    """`room` is the most tokens that a prompt may have."""

    name: str
    room: int

    async def read(self, question: JudgeQuestion, texts: list[str], draw: int) -> Reading:
        """Ask a question about `texts`. `draw` tells its samples apart. Raises TooLong or ModelError."""


class ChatReader:
    def __init__(self, model: ChatModel, settings: JudgeConfig) -> None:
        self.name = model.name
        self.room = _prompt_room(settings, model.window, _reply_room(settings, model.window))
        self._model = model
        self._options = ChatOptions(settings.max_reply_tokens, settings.temperature or 0)

    async def read(self, question: JudgeQuestion, texts: list[str], draw: int) -> Reading:
        message = without_control_tokens(question.message(*texts))
        if len(message) > self.room * _CHARACTERS_PER_TOKEN:
            raise TooLong(self.room * _CHARACTERS_PER_TOKEN / len(message))
        completion = await self._model.ask(message, self._options)
        return Reading(text=completion.text, cut_short=completion.finish != "stop", usage=completion.usage)


class TokenReader:
    def __init__(self, model: TokenModel, prompts: PromptBuilder, settings: JudgeConfig) -> None:
        self.name = model.name
        self._reply_tokens = _reply_room(settings, model.window)
        self.room = _prompt_room(settings, model.window, self._reply_tokens)
        self._model = model
        self._prompts = prompts
        self._settings = settings

    async def read(self, question: JudgeQuestion, texts: list[str], draw: int) -> Reading:
        ids = checked(await self._prompts.single(question.message(*texts)), self.room)
        sampling = Sampling(
            limit=self._reply_tokens,
            pattern=question.pattern(self._reply_tokens) if self._settings.constrain else None,
            temperature=self._settings.temperature or 0,
            top_p=None,
            seed=(int(question.digest()[:7], 16) + draw) % 2**31,
        )
        completion = await self._model.complete(Prompt(ids), sampling)
        return Reading(text=completion.text, cut_short=completion.cut_short, usage=completion.usage)


class ScalarReader:
    def __init__(self, model: ScalarModel, prompts: PromptBuilder, settings: JudgeConfig) -> None:
        self.name = model.name
        self.room = _prompt_room(settings, model.window, reply_tokens=0)
        self._model = model
        self._prompts = prompts

    async def read(self, question: JudgeQuestion, texts: list[str], draw: int) -> Reading:
        ids = checked(await self._prompts.exchange(*texts), self.room)
        if not math.isfinite(value := await self._model.classify(ids)):
            raise ModelError(f"{self.name} gave the score {value}, so its weights are damaged. Use another judge.")
        return Reading(value=value, usage=Usage(prompt_tokens=len(ids)))


def _reply_room(settings: JudgeConfig, window: int | None) -> int:
    window = settings.window or window
    return settings.max_reply_tokens or (256 if window and window <= SMALL_WINDOW else 2048)


def _prompt_room(settings: JudgeConfig, window: int | None, reply_tokens: int) -> int:
    """Return the most tokens for a prompt. Only a window that the user set may take it past MAX_TOKENS."""
    if settings.window:
        return max(1, settings.window - reply_tokens)
    return max(1, min(window - reply_tokens, MAX_TOKENS)) if window else MAX_TOKENS
