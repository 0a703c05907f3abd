"""Building a prompt from token ids, so that each one extends the last and no sampled text is tokenised again.

A chat template may rewrite earlier turns, so it is rendered once, around placeholders, only to learn its delimiters.
"""

import contextlib
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import jinja2

from ctxagent.common.errors import ModelError
from ctxagent.models.chat import AssistantMessage, ChatMessage, ChatTool, Content, ToolImage, UserMessage
from ctxagent.models.tool_calls import THINKING_END, THINKING_START
from ctxagent.store.trajectory import Image, Tokens

TemplateMessages = list[dict[str, Any]]
ImageIds = Callable[[Image], list[int]]

USER, SYSTEM, ANSWER = "CTXUSERTEXT", "CTXSYSTEMTEXT", "CTXANSWERTEXT"
_CONTROL_TOKEN = re.compile(r"<.*\w.*>|\[/?[A-Za-z_]+\]")
_TEXTS_CACHED = 4096
_ZERO_WIDTH_SPACE = "\u200b"


class Tokenizer(Protocol):
    async def encode(self, text: str) -> list[tuple[int, str]]:
        """Return each token's id and spelling. Control tokens in `text` are recognised, and none is added."""

    async def render(self, messages: TemplateMessages, tools: Sequence[ChatTool] = (), **options: Any) -> str | None:
        """Apply the chat template, up to where the model answers. None if the template refuses the messages."""


class LocalTokenizer:
    """A Hugging Face tokenizer in this process."""

    def __init__(self, tokenizer: Any, template_options: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = template_options

    async def encode(self, text: str) -> list[tuple[int, str]]:
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return list(zip(ids, self._tokenizer.convert_ids_to_tokens(ids), strict=True))

    async def render(self, messages: TemplateMessages, tools: Sequence[ChatTool] = (), **options: Any) -> str | None:
        options = self._options | options | {"tools": [tool.as_function for tool in tools] or None}
        # Some vision models' templates write nothing for a message unless it is a list of parts.
        in_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        template = self._tokenizer.apply_chat_template
        for form in (messages, in_parts):
            with contextlib.suppress(ValueError, TypeError, jinja2.TemplateError):
                text = str(template(form, tokenize=False, add_generation_prompt=True, **options))
                if messages[-1]["content"] in text:
                    return text
        return None


@dataclass(frozen=True)
class Prompt:
    """The first `offset` ids are the last turn's prompt and sample. The tokens of `images` are among the ids."""

    ids: list[int]
    offset: int = 0
    images: tuple[Image, ...] = ()

    def with_sample(self, sampled: list[int], logprobs: list[float]) -> Tokens:
        """Make the record of a turn, which leaves out what earlier turns have recorded."""
        return Tokens(offset=self.offset, context=self.ids[self.offset :], sampled=sampled, logprobs=logprobs)


class _Delimiter(NamedTuple):
    """A `space` at its end goes with the text that follows, because a word's token begins with one."""

    ids: list[int]
    space: str


class Thinking(NamedTuple):
    """The tokens around a model's thinking. If the prompt `is_open`, it ends with the first of them."""

    start: int
    end: int
    is_open: bool


class PromptBuilder:
    """Turns messages into ids, in which only the template's own delimiters are control tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        delimiters: list[list[_Delimiter]],
        thinking: Thinking | None,
        image_ids: ImageIds | None,
    ) -> None:
        self.tokenizer = tokenizer
        self.thinking = thinking
        self._opening, (self._after_answer, self._before_answer), self._lone = delimiters
        self._image_ids = image_ids
        self._cache: OrderedDict[str, list[int]] = OrderedDict()
        self._controls: dict[int, str] = {}
        self._closing: list[int] | None = None

    @classmethod
    async def create(cls, tokenizer: Tokenizer, image_ids: ImageIds | None = None) -> Self:
        """Learn the delimiters of the tokenizer's chat template. Without `image_ids`, prompts hold text alone."""
        user, answer = {"role": "user", "content": USER}, {"role": "assistant", "content": ANSWER}
        lone = await tokenizer.render([user])
        first = await tokenizer.render([{"role": "system", "content": SYSTEM}, user])
        if not first or not re.search(f"{SYSTEM}.*{USER}", first, re.DOTALL):
            first = lone
        later = await tokenizer.render([user, answer, user])
        if not lone or not first or not later or USER not in later.partition(ANSWER)[2]:
            raise ModelError("The model has no usable chat template. Choose an instruction-tuned model.")

        async def delimiter(text: str, space: str) -> _Delimiter:
            text = text.removesuffix(space)
            return _Delimiter([token for token, _ in await tokenizer.encode(text)] if text else [], space)

        async def delimiters(text: str) -> list[_Delimiter]:
            *pieces, last = re.split(f"{SYSTEM}|{USER}", text)
            before_texts = [await delimiter(piece, " " if piece.endswith(" ") else "") for piece in pieces]
            return [*before_texts, await delimiter(last, "")]

        learnt = [await delimiters(text) for text in (first, later.partition(ANSWER)[2], lone)]
        return cls(tokenizer, learnt, await _thinking(tokenizer, lone), image_ids)

    async def conversation(self, system: str, messages: Sequence[ChatMessage]) -> Prompt:
        """Build the prompt for messages that alternate, and that begin and end with the user's."""
        heard = [parts_of(message) for message in messages if isinstance(message, UserMessage)]
        said = [message for message in messages if not isinstance(message, UserMessage)]
        task, has_system_role = heard[0], len(self._opening) == 3
        opening: list[list[str | Image]]
        opening = [[system], task] if has_system_role else [[f"{system}\n\n{task[0]}", *task[1:]]]
        ids: list[int] = []
        for delimiter, parts in zip(self._opening, [*opening, []], strict=True):
            ids += await self._after(delimiter, parts)
        answers = [message.tokens.sampled if message.tokens else await self._said(message) for message in said]
        followings = [await self._after(self._after_answer, parts) + self._before_answer.ids for parts in heard[1:]]
        images = tuple(part for parts in heard for part in parts if isinstance(part, Image))
        return extended(ids, said, answers, followings, images)

    async def single(self, content: Content) -> list[int]:
        """Build the prompt for one user message, under the template's own system prompt if it has one."""
        before, after = self._lone
        ids = await self._after(before, [content] if isinstance(content, str) else content)
        if isinstance(content, str):
            self._cache.pop(before.space + content, None)  # It may be very long, and will not come again.
        return ids + after.ids

    async def answer(self, message: AssistantMessage) -> list[int]:
        """Return what a model that gave this answer would have sampled, with the token that ends its turn."""
        return await self._said(message) + self._after_answer.ids[:1]

    def thought(self, text: str) -> list[int | str]:
        """Spell an answer's thinking, which is always closed. A model that does not think gets none."""
        if not self.thinking:
            return []
        start, end, is_open = self.thinking
        return [f"{text}\n", end, "\n\n"] if is_open else [start, f"\n{text}\n", end, "\n\n"]

    async def exchange(self, task: str, answer: str) -> list[int]:
        """Build what a scalar model reads: the task as the user's turn, and the answer as the assistant's."""
        if self._closing is None:
            user = {"role": "user", "content": "?"}
            rendered = await self.tokenizer.render([user, {"role": "assistant", "content": ANSWER}, user]) or ""
            closing = re.match(r"\s*<[^>]*>\s*", rendered.partition(ANSWER)[2])
            self._closing = [token for token, _ in await self.tokenizer.encode(closing[0])] if closing else []
        ids = await self.single(task) + await self.plain(answer) + self._closing
        self._cache.pop(answer, None)
        return ids

    async def plain(self, text: str) -> list[int]:
        """Encode text so that anything in it that spells a control token stays ordinary text."""
        if text in self._cache:
            self._cache.move_to_end(text)
            return self._cache[text]
        ids: list[int] = []
        for token, spelling in await self.tokenizer.encode(text) if text else []:
            if _CONTROL_TOKEN.fullmatch(spelling) and spelling in text:
                self._controls[token] = spelling
                ids += await self.plain(spelling[0]) + await self.plain(spelling[1:])
            else:
                ids.append(token)
        self._cache[text] = ids
        if len(self._cache) > _TEXTS_CACHED:
            self._cache.popitem(last=False)
        return ids

    async def defused(self, text: str) -> str:
        """Break up each control token with a space of no width, for a server that tokenises `text` itself."""
        await self.plain(text)
        for spelling in self._controls.values():
            text = text.replace(spelling, spelling[0] + _ZERO_WIDTH_SPACE + spelling[1:])
        return text

    async def with_controls(self, text: str) -> list[int | str | Image]:
        """Split a template's own text into its control tokens and the texts between them."""
        tokens = await self.tokenizer.encode(text) if text else []
        controls = {spelling: token for token, spelling in tokens if _CONTROL_TOKEN.fullmatch(spelling)}
        pieces = re.split(f"({'|'.join(map(re.escape, controls))})", text) if controls else [text]
        return [controls.get(piece, piece) for piece in pieces if piece]

    async def encode(self, piece: int | str | Image) -> list[int]:
        """Encode a control token, a text or an image."""
        if isinstance(piece, Image):
            if not self._image_ids:
                raise ModelError("This model cannot be shown images. Choose a vision-language model.")
            return self._image_ids(piece)
        return [piece] if isinstance(piece, int) else await self.plain(piece)

    async def _said(self, message: AssistantMessage) -> list[int]:
        *thought, gap = self.thought(message.thinking) or [""]
        return [token for piece in (*thought, f"{gap}{message.text}") for token in await self.encode(piece)]

    async def _after(self, delimiter: _Delimiter, parts: Sequence[str | Image]) -> list[int]:
        ids, space = list(delimiter.ids), delimiter.space
        for part in parts:
            ids += await self.encode(space + part if isinstance(part, str) else part)
            space = ""
        return ids


async def _thinking(tokenizer: Tokenizer, prompt: str) -> Thinking | None:
    """A model thinks if its prompt opens the thinking, or leaves that to the model and has a switch to prevent it."""
    ending = prompt.rpartition(USER)[2]
    if not (is_open := ending.rstrip().endswith(THINKING_START)):
        without = await tokenizer.render([{"role": "user", "content": USER}], enable_thinking=False) or ""
        if THINKING_END in ending or THINKING_END not in without.rpartition(USER)[2]:
            return None
    tokens = await tokenizer.encode(THINKING_START + THINKING_END)
    return Thinking(tokens[0][0], tokens[1][0], is_open) if len(tokens) == 2 else None


def extended(
    opening: list[int],
    said: Sequence[AssistantMessage],
    answers: Sequence[list[int]],
    followings: Sequence[list[int]],
    images: tuple[Image, ...],
) -> Prompt:
    """Add each answer to the opening, and after it what follows, which begins with the token that ends a turn."""
    ids, offset = list(opening), 0
    for message, answer, following in zip(said, answers, followings, strict=True):
        # After a fold the turn no longer stands where it was sampled, and a new segment starts.
        in_place = message.tokens is not None and message.tokens.offset + len(message.tokens.context) == len(ids)
        ids += answer
        offset = len(ids) if in_place else 0
        ids += following[1:] if answer[-1:] == following[:1] else following
    return Prompt(ids, offset, images)


def parts_of(message: UserMessage) -> list[str | Image]:
    """List a message's text and images."""
    if isinstance(message.content, str):
        return [message.content]
    return [part.image if isinstance(part, ToolImage) else part for part in message.content]


def shared_length(first: list[int], second: list[int]) -> int:
    """Count the ids with which both lists begin."""
    differing = (index for index, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differing, min(len(first), len(second)))
