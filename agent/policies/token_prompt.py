"""Building a prompt from token ids, so that each one extends the last and no sampled text is tokenised again.

A chat template may rewrite earlier turns, so it is rendered once, around placeholders, only to learn its delimiters.
"""

import re
from collections import OrderedDict
from dataclasses import dataclass
from typing import Protocol, Self

from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form
from ctxagent.agent.policies.base import WindowExceeded
from ctxagent.store.errors import ModelError
from ctxagent.store.trajectory import Tokens

DEFAULT_REPLY_TOKENS = 8192
SHORTEST_REPLY_TOKENS = 256

Messages = list[dict[str, str]]

_USER, _SYSTEM, _ANSWER = "CTXUSERTEXT", "CTXSYSTEMTEXT", "CTXANSWERTEXT"
_CONTROL_TOKEN = re.compile(r"<.*\w.*>|\[/?[A-Za-z_]+\]")
_TEXTS_CACHED = 4096


class Tokenizer(Protocol):
    async def encode(self, text: str) -> list[tuple[int, str]]:
        """Each token's id and spelling. Control tokens in `text` are recognised, and none is added."""

    async def render(self, messages: Messages) -> str | None:
        """The chat template's text, up to where the model answers. None if the template refuses the messages."""


@dataclass(frozen=True)
class Prompt:
    """The first `offset` ids are the last turn's prompt and sample."""

    ids: list[int]
    offset: int

    def with_sample(self, sampled: list[int], logprobs: list[float]) -> Tokens:
        return Tokens(offset=self.offset, context=self.ids[self.offset :], sampled=sampled, logprobs=logprobs)


def reply_room(prompt: Prompt, window: int | None, wanted: int | None) -> int:
    """How many tokens the answer may take."""
    wanted = wanted or DEFAULT_REPLY_TOKENS
    room = wanted if window is None else window - len(prompt.ids)
    if room < min(wanted, SHORTEST_REPLY_TOKENS):
        raise WindowExceeded
    return min(room, wanted)


class PromptBuilder:
    def __init__(
        self, tokenizer: Tokenizer, opening: list[list[int]], between: list[list[int]], lone: list[list[int]]
    ) -> None:
        self._tokenizer = tokenizer
        self._lone = lone
        self._opening = opening
        self._after_answer, self._before_answer = between
        self._cache: OrderedDict[str, list[int]] = OrderedDict()

    @classmethod
    async def create(cls, tokenizer: Tokenizer) -> Self:
        user, answer = {"role": "user", "content": _USER}, {"role": "assistant", "content": _ANSWER}
        lone = await tokenizer.render([user])
        first = await tokenizer.render([{"role": "system", "content": _SYSTEM}, user])
        if not first or not re.search(f"{_SYSTEM}.*{_USER}", first, re.DOTALL):
            first = lone
        later = await tokenizer.render([user, answer, user])
        if not lone or not first or not later or _USER not in later.partition(_ANSWER)[2]:
            raise ModelError("The model has no usable chat template. Choose an instruction-tuned model.")

        async def delimiters(text: str) -> list[list[int]]:
            pieces = re.split(f"{_SYSTEM}|{_USER}", text)
            return [[token for token, _ in await tokenizer.encode(piece)] if piece else [] for piece in pieces]

        return cls(tokenizer, *[await delimiters(text) for text in (first, later.partition(_ANSWER)[2], lone)])

    async def build(self, history: History) -> Prompt:
        system = text_form.system_prompt(history)
        texts = [system, history.task] if len(self._opening) == 3 else [f"{system}\n\n{history.task}"]
        ids = list(self._opening[0])
        for text, delimiter in zip(texts, self._opening[1:], strict=True):
            ids += await self.plain(text) + delimiter
        offset = 0
        for step in history.steps:
            tokens = step.turn.tokens
            answer = tokens.sampled if tokens else await self.plain(text_form.turn_text(step.turn))
            # After a fold the turn no longer stands where it was sampled, and a new segment starts.
            in_place = tokens is not None and tokens.offset + len(tokens.context) == len(ids)
            ids += answer
            offset = len(ids) if in_place else 0
            ended_itself = answer[-1:] == self._after_answer[:1]
            ids += self._after_answer[ended_itself:]
            ids += await self.plain(text_form.replies_text(step)) + self._before_answer
        return Prompt(ids, offset)

    async def answer(self, text: str) -> list[int]:
        """What a model that said `text` would have sampled, with the token that ends its turn."""
        return await self.plain(text) + self._after_answer[:1]

    async def single(self, message: str) -> list[int]:
        """The prompt for one user message, under the template's own system prompt if it has one."""
        before, after = self._lone
        ids = await self.plain(message)
        self._cache.pop(message, None)  # It may be very long, and will not come again.
        return before + ids + after

    async def plain(self, text: str) -> list[int]:
        """Ids in which anything that spells a control token is ordinary text."""
        if text in self._cache:
            self._cache.move_to_end(text)
            return self._cache[text]
        ids: list[int] = []
        for token, spelling in await self._tokenizer.encode(text) if text else []:
            if _CONTROL_TOKEN.fullmatch(spelling) and spelling in text:
                ids += await self.plain(spelling[0]) + await self.plain(spelling[1:])
            else:
                ids.append(token)
        self._cache[text] = ids
        if len(self._cache) > _TEXTS_CACHED:
            self._cache.popitem(last=False)
        return ids
