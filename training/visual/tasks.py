"""Reading visual questions for training, and trying every image before any long work."""

import asyncio
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.policies.token_prompt import DEFAULT_REPLY_TOKENS
from ctxagent.evals.pool import run_pool
from ctxagent.evals.selection.visual_questions import read_visual_questions
from ctxagent.store.errors import InputError
from ctxagent.store.images import load_image, read_image_bytes, read_picture
from ctxagent.store.visual_question import VisualQuestion
from ctxagent.training.questions import compact
from ctxagent.training.recipe import Recipe
from ctxagent.training.visual.prompts import Outlines
from ctxagent.training.visual.reward import INSTRUCTIONS

if TYPE_CHECKING:
    from ctxagent.agent.policies.image_tokens import ImageTokens

_UNUSUAL_SHAPE = 20  # Some processors refuse a very narrow image.
_IMAGES_BETWEEN_NOTICES = 100


class VisualTask(NamedTuple):
    """`ids` are its prompt's outline. The first of `answers` is the reference, and all are right."""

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
    """Those that leave room for the reply."""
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
    """A damaged one would otherwise stop the run hours in, and again each time that it resumed."""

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
