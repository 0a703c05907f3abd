"""A judge's training examples as token ids, in the very prompts that it is later asked with."""

import asyncio
import hashlib
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ctxagent.agent.judge.passages import Text, from_spans
from ctxagent.agent.judge.question import JudgeQuestion, checked
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.records import updated
from ctxagent.evals.rewardbench.lengths import SHORT
from ctxagent.evals.rewardbench.rows import checked as checked_row
from ctxagent.evals.rewardbench.rows import find_files, read_items, texts_of
from ctxagent.evals.rows import read_rows
from ctxagent.models.chat import AssistantMessage
from ctxagent.models.connect import NO_THINKING
from ctxagent.models.prompts import LocalTokenizer, PromptBuilder
from ctxagent.store.judge_data import JudgeExample, Row
from ctxagent.training.data.questions import compact
from ctxagent.training.judge.recipe import JudgeRecipe
from ctxagent.training.judge.synthesis import EXAMPLES_NAME, refuse_evaluation, trainable

_SOURCE_OF = {"sft": "teach", "logo": "vote", "scalar": "build"}


class TokenSequence(NamedTuple):
    """One sequence. For a scalar model, `target` is empty."""

    prompt: Sequence[int]
    target: Sequence[int] = ()


EncodedExample = list[TokenSequence]
"""An example's sequences, the better first."""


@dataclass
class JudgeDataset:
    """The encoded examples. `labels` counts where they came from, and `cut` those that were shortened to fit."""

    examples: list[EncodedExample] = field(default_factory=list)
    labels: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    short: int = 0
    cut: int = 0

    @property
    def counts(self) -> dict[str, int]:
        return {"examples": len(self.examples), "short": self.short, "cut": self.cut}

    def digest(self) -> str:
        digest = hashlib.sha256()
        for line in itertools.chain(*self.examples):
            digest.update(bytes(line.prompt) + ascii(line.target).encode())
        return digest.hexdigest()[:16]


async def load_examples(recipe: JudgeRecipe, tokenizer: Any) -> JudgeDataset:
    method, data, found = recipe.train.method, recipe.data, JudgeDataset()
    encoder = _ExampleEncoder(await PromptBuilder.create(LocalTokenizer(tokenizer, NO_THINKING)), recipe, found)
    for source in _rows(data.sources, recipe, found) if method == "scalar" else _read_examples(recipe):
        await encoder.add(source)
    if not found.examples:
        reasons = "".join(f" Left out: {count} {reason}." for reason, count in found.left_out.items())
        cure = f"Give the --out folder of `ctxagent judge {_SOURCE_OF[method]}`."
        raise InputError(f"There is nothing to train on with `{method}`.{reasons} {cure}")
    if data.short and method == "logo":
        raise InputError("--short is for `sft` and `scalar`: LOGO learns from votes alone. Leave it out.")
    wanted = round((len(found.examples) - found.short) * data.short_share / (1 - data.short_share))
    for row in itertools.islice(_rows(data.short, recipe, found), wanted):
        await encoder.add(updated(row, ctx_length_for_length=SHORT))
    return found


def _rows(sources: list[str], recipe: JudgeRecipe, found: JudgeDataset) -> Iterator[Row]:
    files = find_files(sources)
    if examples := next((file for file in files if Path(file).name == EXAMPLES_NAME), None):
        raise InputError(f"{examples} holds lessons, not items. Give the --out of `ctxagent judge build`.")
    rows = read_items(files)
    return trainable(rows, found.left_out, allow_evaluation=recipe.data.allow_evaluation)


def _read_examples(recipe: JudgeRecipe) -> Iterator[JudgeExample]:
    for file in find_files(recipe.data.sources):
        for place, fields, problem in read_rows(file):
            if "prompt_template" in fields:
                raise InputError(
                    f"{file} holds items. Run `ctxagent judge {_SOURCE_OF[recipe.train.method]}` on it first."
                )
            example = checked_row(JudgeExample, fields, place, problem)
            if example.evaluation and not recipe.data.allow_evaluation:
                raise refuse_evaluation(example.id)
            yield example


class _ExampleEncoder:
    """Encodes examples one at a time, and adds them to `found`."""

    def __init__(self, encoder: PromptBuilder, recipe: JudgeRecipe, found: JudgeDataset) -> None:
        self._encoder, self._train, self._found = encoder, recipe.train, found
        self._was_cut = False

    async def add(self, source: JudgeExample | Row) -> None:
        await asyncio.sleep(0)  # For Ctrl-C.
        found, self._was_cut = self._found, False
        if isinstance(source, JudgeExample) and self._train.method == "logo" and not source.losers:
            found.left_out["lessons that were not voted on"] += 1
            return
        try:
            found.examples.append(
                await (self._judged(source) if isinstance(source, JudgeExample) else self._row(source))
            )
        except ModelError:
            found.left_out["lessons whose judgement alone fills `train.max_tokens`"] += 1
            return
        found.cut += self._was_cut
        found.short += (source.length if isinstance(source, JudgeExample) else source.ctx_length_for_length) == SHORT
        found.labels[f"{source.labels} ({source.by[0]})" if isinstance(source, JudgeExample) else "given order"] += 1

    async def _judged(self, example: JudgeExample) -> EncodedExample:
        task, answer = map(from_spans, (example.task, example.answer), example.critical)
        losers = example.losers if self._train.method == "logo" else []
        return await self._written(JudgeQuestion("pointwise", task, [answer]), [example.judgement, *losers])

    async def _row(self, row: Row) -> EncodedExample:
        """Encode the best answer against the worst. A generative judge learns the bare verdict, in a random order."""
        task, (best, *_, worst) = texts_of(row)
        if self._train.method == "scalar":
            return [await self._scored(task, best), await self._scored(task, worst)]
        is_first = random.Random(ascii((self._train.seed, row.answers))).random() < 0.5
        question = JudgeQuestion("pairwise", task, [best, worst] if is_first else [worst, best])
        return await self._written(question, ["[[A]]" if is_first else "[[B]]"])

    async def _written(self, question: JudgeQuestion, judgements: list[str]) -> EncodedExample:
        targets = [compact(await self._encoder.answer(AssistantMessage(text))) for text in judgements]
        room = max(1, self._train.max_tokens - max(map(len, targets)))

        async def encoded(texts: list[str]) -> list[int]:
            return checked(await self._encoder.single(question.message(*texts)), room)

        ids, left_out = await question.within(room, encoded)
        self._was_cut |= left_out > 0
        prompt = compact(ids)
        return [TokenSequence(prompt, target) for target in targets]

    async def _scored(self, task: Text, answer: Text) -> TokenSequence:
        async def encoded(texts: list[str]) -> list[int]:
            return checked(await self._encoder.exchange(*texts), self._train.max_tokens)

        ids, left_out = await JudgeQuestion("scalar", task, [answer]).within(self._train.max_tokens, encoded)
        self._was_cut |= left_out > 0
        return TokenSequence(compact(ids))
