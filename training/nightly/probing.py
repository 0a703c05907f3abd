"""The gate's selection probe, on pairs that no night trains on."""

import asyncio
from itertools import islice
from pathlib import Path

from ctxagent.agent.events import ignore
from ctxagent.evals.selection.answer_file import AnswerFile
from ctxagent.evals.selection.contenders import Contender
from ctxagent.evals.selection.items import read_items
from ctxagent.evals.selection.probe import Probe
from ctxagent.store.pair import Pair
from ctxagent.store.records import write_lines
from ctxagent.store.task import Task
from ctxagent.training.nightly.gate import Paired
from ctxagent.training.nightly.mining import new_miner
from ctxagent.training.nightly.task_pairs import task_pairs
from ctxagent.training.nightly.tonight import Tonight


async def probe_both(tonight: Tonight, models: dict[str, str], runs: Path, tasks: list[Task]) -> list[Paired]:
    """The pairs come from the held-out `runs`, and where those give too few, from `tasks`."""
    settings, out = tonight.settings, tonight.folder.evaluation / "probe"
    if not (file := out / "pairs.jsonl").exists():
        write_lines(file, await asyncio.to_thread(_pairs, tonight, runs, tasks))
    if not file.stat().st_size:
        return []
    items = read_items([str(file)], None, None)

    def show(side: str, done: int, total: int) -> None:
        tonight.status(f"The {side} on the probe: {done} of {total} questions")

    probe, results = Probe(items, out, settings.rollouts.workers, ignore, show), []
    kept = AnswerFile(out / "answers.jsonl")
    for side, model in models.items():
        async with tonight.host.sampling(model, settings.model) as config:
            results.append(await probe.results(Contender(side, config, "logits"), kept))
    # The two pairs of a couple mirror each other, so they count as one.
    return [
        Paired(first.item.id.rpartition("-")[0], first.accuracy, second.accuracy)
        for first, second in zip(*results, strict=True)
        if first.fits and second.fits
    ]


def _pairs(tonight: Tonight, runs: Path, tasks: list[Task]) -> list[Pair]:
    wanted = tonight.settings.gate.probe_pairs
    mined = [pair for couple in new_miner(tonight, [runs], wanted).couples() for pair in couple]
    return [*mined, *islice(task_pairs(tasks), wanted - len(mined))]
