"""`ctxagent judge build`: make Long-RewardBench items from graded runs and from long documents."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from ctxagent.agent.events import Listener
from ctxagent.agent.judge.connect import is_scalar, with_judge
from ctxagent.agent.judge.judge import Judge, open_judge
from ctxagent.agent.run_folder import claimed
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.files import replacing
from ctxagent.evals.rewardbench.documents import Problem, ask_about, problems_of_runs, read_documents
from ctxagent.evals.rewardbench.from_documents import WEAKER, SizedProblem, sized_problems
from ctxagent.evals.rewardbench.from_runs import RunPairs
from ctxagent.evals.rewardbench.lengths import LengthFitter
from ctxagent.evals.rewardbench.progress import Progress, run_counted
from ctxagent.evals.rewardbench.runs import TranscribedRun, read_transcribed_runs
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.evals.tasks.splits import split_of
from ctxagent.store.config import Config
from ctxagent.store.judge_data import Row
from ctxagent.store.judgement import CACHE_NAME, ReadingCache
from ctxagent.store.pair import Split


@dataclass
class RewardBenchBuilder:
    """A run of `judge build`.

    `limit` is for each length, of pairs of runs and of documents. With `rewrite`, runs are documents too.
    """

    runs: Sequence[str]
    documents: Sequence[str]
    tasks: Sequence[str]
    weaker: Sequence[str]
    rewrite: bool
    lengths: Sequence[str]
    split: Split | None
    limit: int
    seed: int
    count_tokens: Callable[[str], int]
    out: Path
    config: Config
    listener: Listener
    progress: Progress
    left_out: Counter[str] = field(default_factory=Counter)

    async def run(self) -> dict[str, dict[str, int]]:
        """Write the items, and return how many there are of each kind."""
        if not self.runs and not self.documents:
            raise InputError("Give --runs the folder of a graded batch, or --documents a file of long documents.")
        fitter, weaker = LengthFitter(self.count_tokens), [with_judge(self.config, spec) for spec in self.weaker]
        problems, texts = read_documents(self.documents, self.left_out)
        runs, split_of_run = self._read_runs()
        problems += problems_of_runs(runs, [*map(split_of_run, runs)]) if self.rewrite else []
        pairs = RunPairs(runs, split_of_run, self.seed)
        self.left_out["runs without a graded run of their task to pair with"] += len(runs) - 2 * len(pairs.pairs)
        with claimed(self.out):
            self._check_files_are_ours()
            cache, sized = ReadingCache(self.out / CACHE_NAME), []
            if problems or texts:
                async with open_judge(self.config, self.listener, None, cache) as model:
                    await self._ready(model, self.config)
                    problems += await ask_about(texts, model, self.seed, self.left_out)
                    sized = self._sized_problems(problems, fitter)
                    await run_counted(
                        sized, lambda problem: self._answer_all_ways(problem, model), model, self.progress
                    )
                    model.raise_if_silent()
            for config in weaker if sized else []:
                await self._answer_weakly(sized, config, cache)
            of_runs = (itertools.islice(pairs.rows(name, fitter, self.left_out), self.limit) for name in self.lengths)
            return await self._write(itertools.chain(*of_runs, self._rows(sized, fitter)))

    def _read_runs(self) -> tuple[list[TranscribedRun], Callable[[TranscribedRun], Split]]:
        """Read the runs and their splits. A task from `tasks make` keeps its own; others get one by name."""
        known = {task.instance_id: task.origin.split for file in self.tasks for task in TaskSet(file) if task.origin}

        def split_of_run(run: TranscribedRun) -> Split:
            return known.get(run.log.task) or split_of(run.log.task or run.log.issue)

        self.listener(Notice("Reading the runs", transient=True))
        runs = read_transcribed_runs(self.runs, self.listener) if self.runs else []
        return [run for run in runs if self.split in (None, split_of_run(run))], split_of_run

    def _check_files_are_ours(self) -> None:
        """Refuse an --out with other JSONL files than an earlier build's, since they would be replaced."""
        for path in self._files():
            with path.open("rb") as file:
                if b'"ways":' not in file.readline():
                    raise InputError(f"{path} was not written by `ctxagent judge build`. Choose another --out.")

    def _files(self) -> list[Path]:
        return [path for path in self.out.glob("*.jsonl") if path.name != CACHE_NAME]

    def _sized_problems(self, problems: list[Problem], fitter: LengthFitter) -> list[SizedProblem]:
        wanted = [problem for problem in problems if self.split in (None, problem.split)]
        each = (sized_problems(wanted, length, fitter, self.seed, self.left_out) for length in self.lengths)
        return [problem for sized in each for problem in itertools.islice(sized, self.limit)]

    async def _ready(self, model: Judge, config: Config) -> None:
        if is_scalar(config):
            raise InputError(f"{model.model} is a scalar model, and cannot write answers. Pass another --model.")
        await model.ready()

    async def _answer_all_ways(self, problem: SizedProblem, model: Judge) -> None:
        for way, task in {"whole context": problem.task, **problem.spoiled_tasks()}.items():
            await problem.answer(model, way, task, self.left_out)

    async def _answer_weakly(self, sized: list[SizedProblem], config: Config, cache: ReadingCache) -> None:
        async with open_judge(config, self.listener, None, cache) as model:
            await self._ready(model, config)
            way = f"{WEAKER} {model.model}"
            await run_counted(
                sized, lambda problem: problem.answer(model, way, problem.task, self.left_out), model, self.progress
            )
            model.raise_if_silent()

    def _rows(self, sized: list[SizedProblem], fitter: LengthFitter) -> Iterator[Row]:
        for problem in sized:
            yield from (rows := list(problem.rows(fitter)))
            if not rows:
                self.left_out["documents whose answers were all about as good"] += 1

    async def _write(self, rows: Iterable[Row]) -> dict[str, dict[str, int]]:
        counts: dict[str, Counter[str]] = {name: Counter() for name in ("task", "length", "form", "split", "way")}
        with contextlib.ExitStack() as stack:
            files: dict[str, TextIO] = {}
            for row in rows:
                if row.subset not in files:
                    files[row.subset] = stack.enter_context(replacing(self.out / f"{row.subset}.jsonl"))
                files[row.subset].write(json.dumps(row.model_dump(exclude_none=True)) + "\n")
                names = (row.subset, row.ctx_length_for_length, row.tasktype, str(row.split), row.ways[-1])
                for counter, name in zip(counts.values(), names, strict=True):
                    counter[name] += 1
                self.listener(Notice(f"Written: {counts['task'].total()} items", transient=True))
                await asyncio.sleep(0)  # For Ctrl-C.
        if not files:
            reasons = "; ".join(f"{count} {reason}" for reason, count in (+self.left_out).items()) or "nothing"
            message = f"No item could be made. Left out: {reasons}."
            if self.runs:
                message += " A task needs a resolved and an unresolved run, as `eval swebench --attempts N` gives."
            raise InputError(f"{message} Check --split and --lengths.")
        for stale in (path for path in self._files() if path.stem not in files):
            stale.unlink()
        return {f"by_{name}": dict(counter) for name, counter in counts.items()}
