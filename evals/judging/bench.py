"""What `ctxagent eval judge` does. `docs/judge.md` describes it."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.judge.balance import rotations
from ctxagent.agent.judge.judge import Judge, open_judge
from ctxagent.agent.judge.question import Question
from ctxagent.agent.run_folder import claimed
from ctxagent.evals.judging.lengths import bucket_of, in_order
from ctxagent.evals.judging.progress import Progress, run_counted
from ctxagent.evals.judging.rows import check_out, find_files, read_items, texts_of
from ctxagent.evals.judging.scores import Result, cell, cells
from ctxagent.store.config import Config
from ctxagent.store.errors import InputError, ModelError
from ctxagent.store.home import replacing, write_atomically
from ctxagent.store.judge_cache import CACHE_NAME, ReadingCache
from ctxagent.store.judge_data import JudgeReport, Row
from ctxagent.store.judgement import Form
from ctxagent.store.pair import Split
from ctxagent.store.text import estimate_tokens
from ctxagent.store.trajectory import Usage


@dataclass
class Bench:
    """`limit` is for each task, length and form."""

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
        numbered: dict[int, Result] = {}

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

    async def _ask(self, judge: Judge, row: Row) -> Result:
        (task, answers), is_pair = texts_of(row), row.tasktype == "PairWise"
        form: Form = "pairwise" if is_pair and judge.form != "ranking" else "ranking"
        if judge.form == "scalar" or judge.settings.mode == "pointwise":
            form, orders = judge.form, [[index] for index in range(len(answers))]
        else:
            shuffled = random.Random(ascii(row.answers)).sample(range(len(answers)), len(answers))
            orders = rotations(shuffled)[: 1 if self.one_order else None]
        asked = (judge.opinion(Question(form, task, [answers[index] for index in shown]), shown) for shown in orders)
        models = "" if not row.subtype else "one model" if row.subtype == "same" else "two models"
        return Result(row.id, row.subset, _length(row), models, is_pair, len(answers), await asyncio.gather(*asked))

    def _report(self, asked: list[Result], judge: Judge) -> JudgeReport:
        """An item on which the judge failed is left out, and asked again by the next run."""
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
