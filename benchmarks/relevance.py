"""Can a policy's selection skill tell a citation that supports the fix from one that does not?

python benchmarks/relevance.py TASKS BATCH MODEL...

Each line of code that the batch's runs cited stands against a near miss: the line of the same reply that is most like
the hunk. A model's score is its margin for the cited line, over both orders. It is compared with the grounding grade,
as the chance that a supporting citation scores above another (AUC), and beside the score of word overlap.
"""

import asyncio
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from ctxagent.agent.gate.quotes import read_output
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.evals.grounding.score import fix_of, score_against
from ctxagent.evals.probe.question import LETTERS, ask, letter_tokens
from ctxagent.evals.probe.readers import TokenLogitsReader
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.models.connect import load_local
from ctxagent.store import read_trajectory
from ctxagent.store.config import ModelConfig
from ctxagent.store.pair import Pair
from ctxagent.training.pairs.audit import DIFFICULTY
from ctxagent.training.pairs.fix import Fix

RESAMPLES = 1000
overlap = DIFFICULTY["word overlap"]


def citations(tasks: TaskSet, batch: BatchFolder) -> Iterator[tuple[Pair, bool]]:
    """Yield the question about each run's first cited line of code, and whether that line is graded as supporting."""
    known = {task.instance_id: task for task in tasks}
    for outcome in batch.outcomes():
        task, folder = known[outcome.instance_id], batch.attempt(outcome.instance_id, outcome.attempt)
        run, fix = read_trajectory(folder), Fix.of((folder / "patch.diff").read_text())
        views = {reply.id: reply.shown_output for step in run.steps for reply in step.replies if reply.tool == "view"}
        graded = score_against(run, fix_of(task), task.FAIL_TO_PASS).citations
        cited = next((each for each in graded if each.source in views and each.grade != "invalid"), None)
        if cited and fix.hunks:
            pair = Pair(query=run.start.issue, answer=[*fix.as_answers()][1], supporting=cited.lines[0], near_miss="")
            lines = {min(line.readings, key=len).strip() for line in read_output(views[cited.source]) if line.numbers}
            if not (others := sorted(lines - {*cited.lines})):
                continue
            near_miss = max(others, key=lambda line, pair=pair: overlap(pair, line))
            yield pair.model_copy(update={"near_miss": near_miss}), cited.grade == "supporting"


async def margins(name: str, pairs: list[Pair]) -> list[float]:
    model = load_local(name, ModelConfig(name=name), use_gpu=True)
    reader, found = TokenLogitsReader(model, await letter_tokens(model.tokenizer)), []
    for pair in pairs:
        as_a, as_b = [(await reader.answer(ask(pair, letter).message)).margin or 0 for letter in LETTERS]
        found.append(as_a - as_b)
    return found


def auc(scores: list[float], labels: list[bool], sample: list[int]) -> float:
    good, bad = ([scores[n] for n in sample if labels[n] == wanted] for wanted in (True, False))
    return fmean((a > b) + (a == b) / 2 for a in good for b in bad) if good and bad else 0.5


def with_interval(values: list[float]) -> str:
    """The first value is of the whole sample, and the others of resamples."""
    resampled = sorted(values[1:])
    return f"{values[0]:.2f} [{resampled[RESAMPLES // 40]:.2f}, {resampled[-RESAMPLES // 40]:.2f}]"


def main(tasks: str, batch: str, *models: str) -> None:
    pairs, labels = map(list, zip(*citations(TaskSet(tasks), BatchFolder(Path(batch))), strict=True))
    print(f"{len(pairs)} citations, of which {sum(labels)} are supporting.")
    everyone, chance = list(range(len(pairs))), random.Random(0)
    samples = [everyone, *(chance.choices(everyone, k=len(pairs)) for _ in range(RESAMPLES))]
    overlaps = [overlap(pair, pair.supporting) - overlap(pair, pair.near_miss) for pair in pairs]
    baseline = [auc(overlaps, labels, sample) for sample in samples]
    print(f"Word overlap: {with_interval(baseline)}")
    for model in models:
        scores = asyncio.run(margins(model, pairs))
        own = [auc(scores, labels, sample) for sample in samples]
        lead = [ours - theirs for ours, theirs in zip(own, baseline, strict=True)]
        print(f"{model}: {with_interval(own)}, and over word overlap {with_interval(lead)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
