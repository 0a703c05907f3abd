"""Prompts of token ids that give a model its tools as its own chat template does.

As in `prompts.py`, the template is rendered only around placeholders, to learn what stands between the texts.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any, Self

from ctxagent.models.chat import AssistantMessage, ChatMessage, ChatTool, UserMessage
from ctxagent.models.prompts import ANSWER, SYSTEM, USER, Prompt, PromptBuilder, extended, parts_of
from ctxagent.models.tool_calls import CALL_END, CALL_START, CallForm, call_body
from ctxagent.store.trajectory import Image

Piece = int | str | Image
"""A control token, or what must never become one."""

ANY_TOOL = ChatTool("run", "Run a command.", {"type": "object", "properties": {"name": {"type": "string"}}})
"""For finding out whether a template has tools."""

_RESULT = "CTXRESULTTEXT"


class ToolPrompts:
    """The prompts for one set of tools. `form` is how the model spells a call."""

    def __init__(self, builder: PromptBuilder, form: CallForm, frames: list[list[list[Piece]]]) -> None:
        self.form = form
        self._builder = builder
        self._opening, self._around_results, self._around_note, (self._call_start, self._call_end) = frames

    @classmethod
    async def create(cls, builder: PromptBuilder, tools: Sequence[ChatTool]) -> Self | None:
        """Return None if the template drops the tools, or spells calls in a form that `tool_calls.py` lacks."""
        system, user = {"role": "system", "content": SYSTEM}, {"role": "user", "content": USER}
        answer: dict[str, Any] = {"role": "assistant", "content": ANSWER}
        ids = ("call00001", "call00002")
        function = {"name": tools[0].name, "arguments": {"name": "value"}}
        calling = answer | {"tool_calls": [{"id": id, "type": "function", "function": function} for id in ids]}
        results = [{"role": "tool", "tool_call_id": id, "content": _RESULT} for id in ids]
        opening, called, noted = [
            await builder.tokenizer.render([system, user, *later], tools) or ""
            for later in ([], [calling, *results], [answer, user])
        ]
        form: CallForm | None = "xml" if "<function=" in called else "json" if '"arguments"' in called else None
        # SmolLM3's template leaves an assistant's calls out, since it expects them in the text.
        after_calls = called.partition(ANSWER)[2].rpartition(CALL_END)[2]
        frames = [
            re.split(f"{SYSTEM}|{USER}", opening),
            after_calls.split(_RESULT),
            noted.partition(ANSWER)[2].split(USER),
            [CALL_START, CALL_END],
        ]
        has_tools = all(tool.description[:20] in opening for tool in tools) and CALL_START in called
        if not form or not has_tools or list(map(len, frames)) != [3, 3, 2, 2]:
            return None
        return cls(builder, form, [[await builder.with_controls(text) for text in frame] for frame in frames])

    async def conversation(self, system: str, messages: Sequence[ChatMessage]) -> Prompt:
        """Build the prompt for messages that alternate, and that begin and end with the user's."""
        task, *heard = [message for message in messages if isinstance(message, UserMessage)]
        said = [message for message in messages if isinstance(message, AssistantMessage)]
        before, between, after = self._opening
        readings = [[*before, system, *between, *parts_of(task), *after], *map(self._heard, heard)]
        opening, *followings = [await self._encode(pieces) for pieces in readings]
        answers = [message.tokens.sampled if message.tokens else await self._said(message) for message in said]
        images = tuple(piece for pieces in readings for piece in pieces if isinstance(piece, Image))
        return extended(opening, said, answers, followings, images)

    async def answer(self, message: AssistantMessage) -> list[int]:
        """Return what a model that gave this answer would have sampled, with the token that ends its turn."""
        return await self._said(message) + (await self._encode(self._around_note[0]))[:1]

    def _heard(self, message: UserMessage) -> list[Piece]:
        if not message.results:
            return [*self._around_note[0], *parts_of(message), *self._around_note[1]]
        first, between, last = self._around_results
        pieces: list[Piece] = []
        for result in message.results:
            pieces += [*(between if pieces else first), result.text, *([result.image.image] if result.image else [])]
        notes = [f"\n\n{part}" if isinstance(part, str) else part for part in parts_of(message)]
        return [*pieces, *notes, *last]

    async def _said(self, message: AssistantMessage) -> list[int]:
        pieces: list[Piece] = [*self._builder.thought(message.thinking), message.text]
        for index, call in enumerate(message.calls or ()):
            gap = "\n" if index else "" if not message.text else "\n\n" if self.form == "xml" else "\n"
            pieces += [gap, *self._call_start, call_body(call, self.form), *self._call_end]
        return await self._encode(pieces)

    async def _encode(self, pieces: Sequence[Piece]) -> list[int]:
        """Texts that stand together are encoded together, as they would be in the template's own output."""
        ids: list[int] = []
        for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
            for piece in ["".join(map(str, run))] if is_text else run:
                ids += await self._builder.encode(piece)
        return ids
