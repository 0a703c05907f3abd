"""What a judge is asked, in judging and in training alike."""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ctxagent.agent import prompts
from ctxagent.agent.judge.passages import Text, fitted, size
from ctxagent.agent.judge.verdicts import LETTERS, defused
from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import ModelError
from ctxagent.common.text import encodable
from ctxagent.store.judgement import Form

T = TypeVar("T")

MAX_TOKENS = 131_072

_MOST_CHARACTERS_PER_TOKEN = 12
_FEWEST_CHARACTERS = 200
_MARGIN = 0.98


class TooLong(Exception):
    """Only about `share` of the prompt fits."""

    def __init__(self, share: float = 0.75) -> None:
        self.share = share


def checked(ids: list[int], room: int) -> list[int]:
    """Return `ids` if there are at most `room`, and raise TooLong if not."""
    if len(ids) > room:
        raise TooLong(room / len(ids))
    return ids


@dataclass(frozen=True)
class JudgeQuestion:
    """A `reference`, even an empty one, brings the teacher's rubric. Without a `form`, the task itself is asked."""

    form: Form | None
    task: Text
    answers: Sequence[Text] = ()
    reference: str | None = None

    def message(self, task: str, *answers: str) -> str:
        if self.form is None:
            return task
        shown = [defused(text.rstrip()) for text in (task, *answers)]
        reference = self.reference and defused(encodable(self.reference))
        values = {"form": self.form, "letters": LETTERS, "reference": reference}
        return prompts.render("judge", task=shown[0], answers=shown[1:], **values)

    def pattern(self, tokens: int) -> str | None:
        """Build a regular expression that makes a small model keep to the form, and end within about `tokens`."""
        analysis = rf"\[Analysis\]\n[^\[]{{1,{min(2 * (tokens - 20), 2000)}}}\n"
        if self.form == "pointwise":
            return rf"{analysis}\[Score: (10|[0-9])\]"
        if self.form == "ranking":
            orders = "|".join(map(">".join, itertools.permutations(LETTERS[: len(self.answers)])))
            return rf"{analysis}\[Ranking\]\n\[\[({orders})\]\]"
        return rf"{analysis}\[\[[AB]\]\]" if self.form == "pairwise" else None

    def digest(self) -> str:
        texts = [[tuple(passage) for passage in text] for text in (self.task, *self.answers)]
        frame = self.message("", *[""] * len(self.answers))
        return digest_of_value((self.form, frame, texts), 32)

    async def within(self, tokens: int, use: Callable[[list[str]], Awaitable[T]]) -> tuple[T, int]:
        """Call `use` on the task and answers, shorter each time it raises TooLong. Also return the characters cut."""
        texts = [self.task, *self.answers]
        total = sum(map(size, texts))
        budget = min(total, tokens * _MOST_CHARACTERS_PER_TOKEN)
        while True:
            try:
                return await use([encodable(text) for text in fitted(texts, budget)]), total - budget
            except TooLong as excess:
                budget = int(budget * excess.share * _MARGIN)
            if budget < _FEWEST_CHARACTERS:
                raise ModelError("The judge's window leaves no room for the text. Lower `judge.max_reply_tokens`.")
