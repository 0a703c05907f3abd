"""Building a prompt from token ids, so that each one extends the last and no sampled text is tokenised again.

A chat template may rewrite earlier turns, so it is rendered once, around placeholders, only to learn its delimiters.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form
from ctxagent.agent.policies.base import WindowExceeded
from ctxagent.common.errors import ModelError
from ctxagent.store.trajectory import Image, Tokens

DEFAULT_REPLY_TOKENS = 8192
SHORTEST_REPLY_TOKENS = 256

Messages = list[dict[str, str]]
ImageIds = Callable[[Image], list[int]]

_USER, _SYSTEM, _ANSWER = "CTXUSERTEXT", "CTXSYSTEMTEXT", "CTXANSWERTEXT"
_CONTROL_TOKEN = re.compile(r"<.*\w.*>|\[/?[A-Za-z_]+\]")
_TEXTS_CACHED = 4096
_ZERO_WIDTH_SPACE = "\u200b"


class Tokenizer(Protocol):
    async def encode(self, text: str) -> list[tuple[int, str]]:
        """Each token's id and spelling. Control tokens in `text` are recognised, and none is added."""

    async def render(self, messages: Messages) -> str | None:
        """The chat template's text, up to where the model answers. None if the template refuses the messages."""


@dataclass(frozen=True)
class Prompt:
    """The first `offset` ids are the last turn's prompt and sample. The tokens of `images` are among the ids."""

    ids: list[int]
    offset: int
    images: tuple[Image, ...] = ()

    def with_sample(self, sampled: list[int], logprobs: list[float]) -> Tokens:
        return Tokens(offset=self.offset, context=self.ids[self.offset :], sampled=sampled, logprobs=logprobs)


class _Delimiter(NamedTuple):
    """A `space` at its end goes with the text that follows, because a word's token begins with one."""

    ids: list[int]
    space: str


def shared_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differing, min(len(first), len(second)))


def reply_room(prompt: Prompt, window: int | None, wanted: int | None) -> int:
    """How many tokens the answer may take."""
    wanted = wanted or DEFAULT_REPLY_TOKENS
    room = wanted if window is None else window - len(prompt.ids)
    if room < min(wanted, SHORTEST_REPLY_TOKENS):
        raise WindowExceeded
    return min(room, wanted)


class PromptBuilder:
    """Without `image_ids`, the model is told that each image was left out."""

    def __init__(self, tokenizer: Tokenizer, delimiters: list[list[_Delimiter]], image_ids: ImageIds | None) -> None:
        self._tokenizer = tokenizer
        self._opening, (self._after_answer, self._before_answer), self._lone = delimiters
        self._image_ids = image_ids
        self._cache: OrderedDict[str, list[int]] = OrderedDict()
        self._controls: dict[int, str] = {}
        self.sees_images = image_ids is not None

    @classmethod
    async def create(cls, tokenizer: Tokenizer, image_ids: ImageIds | None = None) -> Self:
        user, answer = {"role": "user", "content": _USER}, {"role": "assistant", "content": _ANSWER}
        lone = await tokenizer.render([user])
        first = await tokenizer.render([{"role": "system", "content": _SYSTEM}, user])
        if not first or not re.search(f"{_SYSTEM}.*{_USER}", first, re.DOTALL):
            first = lone
        later = await tokenizer.render([user, answer, user])
        if not lone or not first or not later or _USER not in later.partition(_ANSWER)[2]:
            raise ModelError("The model has no usable chat template. Choose an instruction-tuned model.")

        async def delimiter(text: str, space: str) -> _Delimiter:
            text = text.removesuffix(space)
            return _Delimiter([token for token, _ in await tokenizer.encode(text)] if text else [], space)

        async def delimiters(text: str) -> list[_Delimiter]:
            *pieces, last = re.split(f"{_SYSTEM}|{_USER}", text)
            return [await delimiter(piece, " " * piece.endswith(" ")) for piece in pieces] + [await delimiter(last, "")]

        return cls(
            tokenizer, [await delimiters(text) for text in (first, later.partition(_ANSWER)[2], lone)], image_ids
        )

    async def build(self, history: History) -> Prompt:
        system, task = text_form.system_prompt(history), history.task_parts(self.sees_images)
        messages: list[list[str | Image]]
        messages = [[system], task] if len(self._opening) == 3 else [[f"{system}\n\n{task[0]}", *task[1:]]]
        ids: list[int] = []
        for delimiter, message in zip(self._opening, [*messages, []], strict=True):
            ids += await self._after(delimiter, message)
        offset = 0
        for step in history.steps:
            tokens = step.turn.tokens
            answer = tokens.sampled if tokens else await self.plain(text_form.turn_text(step.turn))
            # After a fold the turn no longer stands where it was sampled, and a new segment starts.
            in_place = tokens is not None and tokens.offset + len(tokens.context) == len(ids)
            ids += answer
            offset = len(ids) if in_place else 0
            ended_itself = answer[-1:] == self._after_answer.ids[:1]
            messages.append(text_form.replies_parts(step, self.sees_images))
            ids += (await self._after(self._after_answer, messages[-1]))[ended_itself:] + self._before_answer.ids
        return Prompt(ids, offset, tuple(part for message in messages for part in message if isinstance(part, Image)))

    async def answer(self, text: str) -> list[int]:
        """What a model that said `text` would have sampled, with the token that ends its turn."""
        return await self.plain(text) + self._after_answer.ids[:1]

    async def single(self, message: str | Sequence[str | Image]) -> list[int]:
        """The prompt for one user message, under the template's own system prompt if it has one."""
        before, after = self._lone
        parts = [message] if isinstance(message, str) else message
        ids = await self._after(before, parts)
        if isinstance(message, str):
            self._cache.pop(before.space + message, None)  # It may be very long, and will not come again.
        return ids + after.ids

    async def defused(self, text: str, kept: Sequence[str] = ()) -> str:
        """For a server that tokenises `text` itself: a space of no width parts all that spells a control token."""
        await self.plain(text)
        for spelling in self._controls.values():
            if spelling not in kept:
                text = text.replace(spelling, spelling[0] + _ZERO_WIDTH_SPACE + spelling[1:])
        return text

    async def _after(self, delimiter: _Delimiter, parts: Sequence[str | Image]) -> list[int]:
        ids, space = list(delimiter.ids), delimiter.space
        for part in parts:
            if isinstance(part, str):
                ids += await self.plain(space + part)
            elif self._image_ids:
                ids += self._image_ids(part)
            else:
                raise ModelError("This model cannot be shown images. Choose a vision-language model.")
            space = ""
        return ids

    async def plain(self, text: str) -> list[int]:
        """Ids in which anything that spells a control token is ordinary text."""
        if text in self._cache:
            self._cache.move_to_end(text)
            return self._cache[text]
        ids: list[int] = []
        for token, spelling in await self._tokenizer.encode(text) if text else []:
            if _CONTROL_TOKEN.fullmatch(spelling) and spelling in text:
                self._controls[token] = spelling
                ids += await self.plain(spelling[0]) + await self.plain(spelling[1:])
            else:
                ids.append(token)
        self._cache[text] = ids
        if len(self._cache) > _TEXTS_CACHED:
            self._cache.popitem(last=False)
        return ids
