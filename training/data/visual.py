"""Visual questions as training tasks. Images stay on disk until they are used, so large sets take little memory."""

import asyncio
import os
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ctxagent.agent.events import Listener
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.pool import run_pool
from ctxagent.evals.probe.question import Message, parts_of
from ctxagent.evals.probe.visual_questions import read_visual_questions
from ctxagent.models.prompts import LocalTokenizer, Prompt, PromptBuilder
from ctxagent.models.tokens import DEFAULT_REPLY_TOKENS
from ctxagent.store.images import LONGEST_SIDE_SHOWN, MOST_PIXELS_SHOWN, load_image, read_image_bytes, read_picture
from ctxagent.store.pair import VisualQuestion
from ctxagent.store.trajectory import Image
from ctxagent.training.data.questions import compact
from ctxagent.training.recipe import Recipe, ReplyForm

if TYPE_CHECKING:
    from ctxagent.models.local.image_tokens import ImageTokens

INSTRUCTIONS: dict[ReplyForm, str] = {
    "reasoned": "Think step by step between <think> and </think>. Then give the final answer in \\boxed{}.",
    "short": "Give a very brief answer.",
}

_PLACE = -1
_UNREAD = Image(media_type="", base64="", width=0, height=0)
_IMAGES_CACHED = 256
_UNUSUAL_SHAPE = 20  # Some processors refuse a very narrow image.
_IMAGES_BETWEEN_NOTICES = 100


class Outlines:
    """Builds outlines. An outline is a prompt's ids, with one negative id in the place of each image."""

    def __init__(self, prompts: PromptBuilder, tokens: "ImageTokens | None") -> None:
        self._prompts = prompts
        self._tokens = tokens

    @classmethod
    async def create(cls, tokenizer: Any, template_options: dict[str, Any], tokens: "ImageTokens | None") -> Self:
        return cls(await PromptBuilder.create(LocalTokenizer(tokenizer, template_options), lambda _: [_PLACE]), tokens)

    async def of(self, message: Message) -> list[int]:
        if isinstance(message, str):
            return await self._prompts.single(message)
        if not self._tokens:
            raise InputError(
                "These pairs hold images, and this recipe trains on text. Use --preset cpu-vl, qwen2.5-vl or qwen3-vl."
            )
        return await self._prompts.single([part if isinstance(part, str) else _UNREAD for part in parts_of(message)])

    def fits(self, outline: Sequence[int], files: Sequence[Path], limit: int) -> bool:
        """Whether the prompt fits `limit`. Its images are read only if the largest possible ones would not fit."""
        if files and self._tokens and len(outline) + len(files) * _most_tokens(self._tokens) > limit:
            outline = with_images(outline, files, self._tokens).ids
        return len(outline) <= limit


def with_images(outline: Sequence[int], files: Sequence[Path], tokens: "ImageTokens | None") -> Prompt:
    """Read an outline's images, and put their tokens in their places."""
    if not tokens or not files:
        return Prompt(list(outline), 0)
    images = tuple(map(_read, files))
    own = map(tokens.ids, images)
    return Prompt([each for token in outline for each in (next(own) if token == _PLACE else [token])], 0, images)


@lru_cache(_IMAGES_CACHED)
def _read(path: Path) -> Image:
    return load_image(read_image_bytes(path), str(path))


def _most_tokens(tokens: "ImageTokens") -> int:
    side, short = int(MOST_PIXELS_SHOWN**0.5), MOST_PIXELS_SHOWN // LONGEST_SIDE_SHOWN
    return int(1.1 * max(len(tokens.layout(*size).ids) for size in ((side, side), (LONGEST_SIDE_SHOWN, short))))


class VisualTask(NamedTuple):
    """A visual question. `ids` are its outline. The first of `answers` is the reference, and all are right."""

    name: str
    ids: Sequence[int]
    files: tuple[Path, ...]
    answers: tuple[str, ...]
    evaluation: bool


def reply_tokens(recipe: Recipe) -> int:
    return recipe.model.max_reply_tokens or min(DEFAULT_REPLY_TOKENS, recipe.train.max_tokens // 2)


async def as_tasks(
    questions: Sequence[VisualQuestion], recipe: Recipe, tokenizer: Any, tokens: "ImageTokens | None"
) -> list[VisualTask]:
    """Encode the questions that leave room for the reply."""
    outlines = await Outlines.create(tokenizer, recipe.model.extra.get("chat_template_kwargs", {}), tokens)
    prefill, tasks = tokenizer.encode(recipe.visual.prefill, add_special_tokens=False), []
    for question in questions:
        file, answers = Path(question.image), (question.answer, *question.also)
        ids = await outlines.of((file, f"{question.question}\n{INSTRUCTIONS[recipe.visual.reply]}")) + prefill
        if outlines.fits(ids, [file], recipe.train.max_tokens - reply_tokens(recipe)):
            tasks.append(VisualTask(question.id, compact(ids), (file,), answers, question.evaluation))
    return tasks


async def read_visual_tasks(
    recipe: Recipe, tokenizer: Any, tokens: "ImageTokens | None", left_out: Counter[str]
) -> list[VisualTask]:
    read = [question for source in recipe.data.tasks for question in read_visual_questions(source, left_out)]
    questions = [question for question in read if not question.is_held_out]
    tasks = await as_tasks(questions, recipe, tokenizer, tokens)
    left_out["questions of a held-out split"] += len(read) - len(questions)
    left_out["questions that leave no room for the reply in `train.max_tokens`"] += len(questions) - len(tasks)
    return tasks


async def check_images(files: Sequence[Path], tokens: "ImageTokens", listener: Listener) -> str:
    """Decode every image. A damaged one would otherwise stop the run hours in, and again on each resume."""

    async def check(number: int) -> None:
        width, height = await asyncio.to_thread(lambda: read_picture(files[number]).size)
        if max(width, height) > _UNUSUAL_SHAPE * min(width, height):
            try:
                tokens.ids(load_image(read_image_bytes(files[number]), ""))
            except InputError as error:
                raise InputError(f"{files[number]}: {error}") from None
        if number % _IMAGES_BETWEEN_NOTICES == 0:
            listener(Notice(f"Trying the images: {number} of {len(files)}", transient=True))

    await run_pool(range(len(files)), check, min(8, os.cpu_count() or 1))
    return f"all {len(files)} can be read"
