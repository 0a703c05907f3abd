"""Rollouts of one turn: the reply to a visual question, and for `da-rl` the letter of a selection question."""

from typing import Any, Literal

from ctxagent.agent.policies.image_tokens import ImageTokens
from ctxagent.agent.policies.token_policy import Engine, Sampling
from ctxagent.store.trajectory import Record
from ctxagent.training.questions import Questions
from ctxagent.training.recipe import Recipe
from ctxagent.training.rollout import Rollout, joined
from ctxagent.training.visual.prompts import opened
from ctxagent.training.visual.reward import marked
from ctxagent.training.visual.tasks import VisualTask

_LETTER = " ?[AB]"
_LETTER_TOKENS = 2


class Answered(Record):
    """A line of a batch's `replies-N.jsonl`, which is there for people to read."""

    version: Literal[1] = 1
    question: str
    image: str
    answer: str
    reply: str
    reward: float


async def answer_question(
    task: VisualTask, sampling: Sampling, engine: Engine, recipe: Recipe, tokenizer: Any, tokens: ImageTokens | None
) -> tuple[Rollout, Answered]:
    """A reply that reaches its limit is marked as it stands."""
    prompt = opened(task.ids, task.files, tokens)
    ids, logprobs, _ = await engine.sample(prompt.ids, sampling, prompt.images)
    reply = str(tokenizer.decode(ids, skip_special_tokens=True))
    cut_short = len(ids) >= sampling.limit and ids[-1] != tokenizer.eos_token_id
    marks = marked(reply, task.answers, recipe.visual.reply, cut_short=cut_short)
    rollout = joined([prompt.with_sample(ids, logprobs)], marks.reward, marks._asdict(), prompt.images)
    image, answer = str(task.files[0]), task.answers[0]
    return rollout, Answered(question=task.name, image=image, answer=answer, reply=reply, reward=marks.reward)


async def answer_letter(
    questions: Questions, position: int, seed: int, engine: Engine, recipe: Recipe, tokens: ImageTokens | None
) -> Rollout:
    """The answer is held to a letter, as an agent's turn is held to an action."""
    asked = questions.at(position, recipe.train.seed, both_orders=recipe.selection.both_orders)
    prompt = opened(asked.ids, asked.files, tokens)
    ids, logprobs, _ = await engine.sample(prompt.ids, Sampling(_LETTER_TOKENS, _LETTER, seed=seed), prompt.images)
    reward = float(any(token in questions.letters[asked.correct] for token in ids))
    return joined([prompt.with_sample(ids, logprobs)], reward, {"right_letter": reward}, prompt.images)
