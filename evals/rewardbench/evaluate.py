"""`ctxagent eval judge`: ask a judge about each item, and report its accuracy. The item is each interval's unit."""

import asyncio
import json
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ctxagent.agent.events import Listener
from ctxagent.agent.judge.balance import rotations
from ctxagent.agent.judge.judge import Judge, open_judge
from ctxagent.agent.judge.question import JudgeQuestion
from ctxagent.agent.run_folder import claimed
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import Notice
from ctxagent.common.files import replacing, write_atomically
from ctxagent.common.tokens import estimate_tokens
from ctxagent.evals.rewardbench.lengths import bucket_of, in_order
from ctxagent.evals.rewardbench.progress import Progress, run_counted
from ctxagent.evals.rewardbench.rows import check_out, find_files, read_items, texts_of
from ctxagent.evals.statistics import wilson_interval
from ctxagent.store.config import Config
from ctxagent.store.judge_data import Cell, JudgeReport, Row
from ctxagent.store.judgement import CACHE_NAME, Form, Opinion, ReadingCache
from ctxagent.store.pair import Split
from ctxagent.store.trajectory import Usage


@dataclass(frozen=True)
class JudgedItem:
    """A judge's `opinions` on an item, one for each order shown or each answer. The gold order is 0, 1, 2, ..."""

    id: str
    task: str
    length: str
    models: str
    is_pair: bool
    answers: int
    opinions: list[Opinion]

    @property
    def scores(self) -> list[float]:
        return [opinion.score for opinion in self.opinions if opinion.score is not None]

    @property
    def marks(self) -> tuple[float, float]:
        """Position match and exact match. What was not parsed scores 0."""
        if len(self.scores) == self.answers:
            return marks_of_scores(self.scores)
        right = [sum(place == answer for place, answer in enumerate(each.order or [])) for each in self.opinions]
        return fmean(right) / self.answers, fmean(count == self.answers for count in right)


def marks_of_scores(scores: Sequence[float]) -> tuple[float, float]:
    """Give position match and exact match. Ties earn what breaking them at random would, on average."""
    equal = Counter(scores)
    above = [sum(other > score for other in scores) for score in scores]
    can_be_right = [above[place] <= place < above[place] + equal[score] for place, score in enumerate(scores)]
    positions = fmean(can / equal[score] for can, score in zip(can_be_right, scores, strict=True))
    return positions, all(can_be_right) / math.prod(map(math.factorial, equal.values()))


def cell(results: Sequence[JudgedItem]) -> Cell:
    accuracy, exact = map(fmean, zip(*(result.marks for result in results), strict=True))
    return Cell(
        items=len(results),
        accuracy=accuracy,
        interval=wilson_interval(accuracy, len(results)),
        chance=fmean(1 / result.answers for result in results),
        exact=exact,
        exact_interval=wilson_interval(exact, len(results)),
        exact_chance=fmean(1 / math.factorial(result.answers) for result in results),
        unparsed=fmean(opinion.outcome == "unparsed" for result in results for opinion in result.opinions),
        tied=sum(len(set(result.scores)) < len(result.scores) for result in results),
        cut=sum(any(opinion.left_out for opinion in result.opinions) for result in results),
    )


def cells(
    results: Sequence[JudgedItem], name: Callable[[JudgedItem], str], order: Callable[[list[str]], list[str]] = sorted
) -> dict[str, Cell]:
    names = order(list(set(filter(None, map(name, results)))))
    return {each: cell([result for result in results if name(result) == each]) for each in names}


@dataclass
class JudgeEvaluation:
    """A run of `eval judge`. `limit` is for each task, length and form."""

    sources: Sequence[str]
    tasks: Sequence[str]
    lengths: Sequence[str]
    split: Split | None
    limit: int | None
    one_order: bool
    out: Path
    config: Config
    listener: Listener
    progress: Progress

    async def run(self) -> JudgeReport:
        self.listener(Notice("Reading the items", transient=True))
        files = find_files(self.sources)
        if not (total := sum(1 for _ in self._items(files))):  # So a bad row shows before anything is paid for.
            raise InputError(f"No item of {', '.join(self.sources)} is left. Check --task, --lengths and --split.")
        check_out(self.out, "items.jsonl", files)
        numbered: dict[int, JudgedItem] = {}

        async def settle(item: tuple[int, Row]) -> None:
            numbered[item[0]] = await self._ask(judge, item[1])

        with claimed(self.out):
            async with open_judge(self.config, self.listener, None, ReadingCache(self.out / CACHE_NAME)) as judge:
                await judge.ready()
                await run_counted(enumerate(self._items(files)), settle, judge, self.progress, total)
            return self._report([numbered[number] for number in range(total)], judge)

    def _items(self, files: list[str]) -> Iterator[Row]:
        taken: Counter[tuple[object, ...]] = Counter()
        for row in read_items(files):
            length = _length(row)
            is_wanted = row.subset in (self.tasks or [row.subset]) and length in (self.lengths or [length])
            if is_wanted and self.split in (None, row.split):
                taken[group := (row.subset, length, row.tasktype, len(row.answers))] += 1
                if taken[group] <= (self.limit or taken[group]):
                    yield row

    async def _ask(self, judge: Judge, row: Row) -> JudgedItem:
        (task, answers), is_pair = texts_of(row), row.tasktype == "PairWise"
        form: Form = "pairwise" if is_pair and judge.form != "ranking" else "ranking"
        if judge.form == "scalar" or judge.settings.mode == "pointwise":
            form, orders = judge.form, [[index] for index in range(len(answers))]
        else:
            shuffled = random.Random(ascii(row.answers)).sample(range(len(answers)), len(answers))
            orders = rotations(shuffled)[: 1 if self.one_order else None]
        asked = (
            judge.opinion(JudgeQuestion(form, task, [answers[index] for index in shown]), shown) for shown in orders
        )
        models = "" if not row.subtype else "one model" if row.subtype == "same" else "two models"
        return JudgedItem(row.id, row.subset, _length(row), models, is_pair, len(answers), await asyncio.gather(*asked))

    def _report(self, asked: list[JudgedItem], judge: Judge) -> JudgeReport:
        """Write the report. An item on which the judge failed is left out, and asked again by the next run."""
        failures = [opinion.text for result in asked for opinion in result.opinions if opinion.outcome == "failed"]
        results = [result for result in asked if all(opinion.outcome != "failed" for opinion in result.opinions)]
        if not results:
            raise ModelError(failures[0])
        if failures:
            self.listener(Notice(f"The judge failed on {len(asked) - len(results)} items. The first: {failures[0]}"))
        pairs = [result for result in results if result.is_pair]
        settings = judge.settings.model_dump(include={"window", "max_reply_tokens", "temperature", "constrain", "mode"})
        report = JudgeReport(
            model=judge.model,
            settings=settings | {"one_order": self.one_order} | ({"mode": "scalar"} if judge.form == "scalar" else {}),
            failed=len(asked) - len(results),
            overall=cell(results),
            by_form=cells(results, lambda result: "pairwise" if result.is_pair else f"rank {result.answers}"),
            by_task=cells(pairs, lambda result: result.task),
            by_length=cells(pairs, lambda result: result.length, in_order),
            by_models=cells(pairs, lambda result: result.models),
            usage=sum((opinion.usage for result in asked for opinion in result.opinions), Usage()),
        )
        with replacing(self.out / "items.jsonl") as file:
            for result in results:
                fields = {"version": 1, "id": result.id, "task": result.task, "length": result.length}
                opinions = [opinion.model_dump() for opinion in result.opinions]
                file.write(json.dumps(fields | {"accuracy": result.marks[0], "opinions": opinions}) + "\n")
        write_atomically(self.out / "report.json", json.dumps(report.model_dump(), indent=2).encode())
        return report


def _length(row: Row) -> str:
    return row.ctx_length_for_length or bucket_of(estimate_tokens(row.prompt) + max(map(estimate_tokens, row.answers)))
