"""A judge's prompts as token ids, in which nothing in the judged text is a control token."""

import re
from typing import Self

from ctxagent.agent.judge.question import TooLong
from ctxagent.agent.policies.token_prompt import ImageIds, PromptBuilder, Tokenizer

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
