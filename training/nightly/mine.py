"""The `mine` stage: making contrastive pairs from tonight's runs and rollouts, and from the repositories' code.

Earlier runs are known by their index, and are read again only to partner a new one.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.common.redaction.redactor import redact_secrets
from ctxagent.common.text import encodable, shortened
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.store.night import FunnelRow, nightly_root
from ctxagent.store.pair import Pair, Provenance
from ctxagent.store.records import read_record, write_lines, write_record
from ctxagent.store.task import Task
from ctxagent.store.trajectory import Record
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, read_trajectory
from ctxagent.training.nightly.collect import rejected_runs
from ctxagent.training.nightly.context import NightContext, StageResult
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.rollouts import outcomes_in
from ctxagent.training.nightly.tasks import training_tasks
from ctxagent.training.pairs.audit import audit_pairs
from ctxagent.training.pairs.evidence import Observation, evidence_pairs, failure_seen
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.neighbours.make import NeighbourMaker, NeighbourSettings
from ctxagent.training.pairs.runs.matching import IndexedRun, MiningSettings
from ctxagent.training.pairs.runs.mine import Miner

_TASK_PAIR_CHARACTERS = 600


class MineResult(StageResult):
    """`funnel` says how many runs and pairs each filter of the miner dropped."""

    mined_pairs: int
    evidence_pairs: int = 0
    near_neighbours: int = 0
    rejected_runs: int
    funnel: list[FunnelRow]
    audits: dict[str, dict[str, float]]


class RunIndex(Record):
    """A night's `index.json`. Sources are relative to the nightly folder, so that the state folder can be moved."""

    version: Literal[1] = 1
    entries: list[dict[str, Any]]


def mine_pairs(context: NightContext) -> MineResult:
    """Index the new runs, and write the pairs that hold at least one of them."""
    folder = context.folder
    old = [entry for night in folder.earlier() for entry in _read_index(night)]
    # A night that ended before this stage left its real runs unread.
    last_mined = max((night.number for night in folder.earlier() if night.index.exists()), default=0)
    unread = [night.runs for night in folder.so_far() if night.number > last_mined]
    miner = Miner(
        [str(source) for source in [*unread, folder.rollouts] if source.exists()],
        MiningSettings(max_tokens=context.settings.pair_tokens),
        lambda stage, done, total: context.status(f"Mining. {stage}: {done}"),
    )
    new = [_labelled(entry, folder) for entry in miner.index()]
    stored = [asdict(replace(entry, source=str(Path(entry.source).relative_to(nightly_root())))) for entry in new]
    write_record(folder.index, RunIndex(entries=stored))
    rejected = rejected_runs(folder)
    usable = [entry for entry in [*old, *new] if _run_name(entry.source) not in rejected]
    pairs = [pair for mirrored in miner.mirrored_pairs_of(usable, set(new)) for pair in mirrored]
    write_lines(folder.pairs, pairs)
    rows = [FunnelRow.model_validate(row) for row in miner.funnel.rows()]
    # The miner names its limits after the options of `pairs mine`, which a night does not have.
    funnel = [updated(row, filter=re.sub("--(.*)", r"the \1 limit", row.filter)) for row in rows]
    from_evidence, neighbours = _evidence_pairs(context), _near_neighbours(context)
    write_lines(folder.evidence_pairs, [*from_evidence, *neighbours])
    return MineResult(
        mined_pairs=len(pairs),
        evidence_pairs=len(from_evidence),
        near_neighbours=len(neighbours),
        rejected_runs=len(rejected),
        funnel=funnel,
        audits={"mined": accuracies(pairs)} if pairs else {},
    )


def accuracies(pairs: Iterable[Pair]) -> dict[str, float]:
    return {predictor.name: predictor.accuracy for predictor in audit_pairs(pairs).predictors}


def _evidence_pairs(context: NightContext) -> list[Pair]:
    """Pair the bugs that were tried tonight, by the failures that the policy's and the teacher's runs saw."""
    folder, seen = context.folder, dict[str, Observation]()
    tried = folder.memo().solved
    tasks = {task.instance_id: task for task in training_tasks(context.settings) if task.instance_id in tried}
    for batch in map(BatchFolder, (folder.rollouts, folder.teacher)):
        for outcome in outcomes_in(batch.root):
            if outcome.is_graded and outcome.instance_id not in seen and (task := tasks.get(outcome.instance_id)):
                run = batch.attempt(task.instance_id, outcome.attempt)
                if failure := failure_seen(task, read_trajectory(run)):
                    seen[task.instance_id] = Observation(failure, str(run / TRAJECTORY_NAME))
    return list(chain.from_iterable(evidence_pairs(tasks.values(), seen, context.settings.pair_tokens)))


def _near_neighbours(context: NightContext) -> list[Pair]:
    settings = context.settings
    wanted = NeighbourSettings(
        repos=settings.nightly.repos,
        count=2 * settings.train.steps * settings.selection.pairs,
        max_tokens=min(settings.pair_tokens, NeighbourSettings.max_tokens),
        seed=context.seed,
        split="train",
    )
    maker = NeighbourMaker(wanted, nightly_root(), lambda stage, done, total: context.status(f"{stage}: {done}"))
    try:
        return list(chain.from_iterable(maker.mirrored_pairs()))
    except InputError as error:  # One repository is out of reach.
        context.note(f"No near neighbours were made. {error}")
        return []


def read_mined_pairs(nights: list[NightFolder], rejected: Collection[str]) -> Iterator[Pair]:
    """Read these nights' pairs, without those of a run that has been rejected since."""
    for file in (file for night in nights for file in (night.evidence_pairs, night.pairs)):
        if not (file.exists() and file.stat().st_size):
            continue
        for pair in read_pairs(str(file)):
            assert isinstance(pair, Pair)
            if not any(_run_name(side.place) in rejected for side in (pair.supporting_from, pair.near_miss_from)):
                yield pair


def _labelled(entry: IndexedRun, folder: NightFolder) -> IndexedRun:
    """Mark a run as training data, and name a real run's repository as tasks do, so that it can meet rollouts."""
    source = Path(entry.source)
    repo = entry.repo if source.is_relative_to(folder.rollouts) else source.parent.parent.name
    return replace(entry, repo=repo, split="train")


def _read_index(night: NightFolder) -> Iterator[IndexedRun]:
    for fields in index.entries if (index := read_record(RunIndex, night.index)) else ():
        if (source := nightly_root() / fields["source"]).exists():
            lists = {name: tuple(fields[name]) for name in ("paths", "functions")}
            yield IndexedRun(**{**fields, **lists, "source": str(source)})


def _run_name(trajectory: str) -> str:
    return Path(trajectory).parent.name


def task_pairs(tasks: Iterable[Task]) -> Iterator[Pair]:
    """Make mirrored pairs from tasks alone: one function's broken code against that of the next function.

    Matching names solves them, so nothing trains on them. In the probe they show a collapse.
    """
    one_each = {(task.repo, task.origin.function): task for task in tasks if task.origin and Fix.of(task.patch).hunks}
    ordered = [one_each[key] for key in sorted(one_each)]
    for first, second in zip(ordered[::2], ordered[1::2], strict=False):
        name = digest_of_value((first.instance_id, second.instance_id), 16)
        if _broken_code(first) != _broken_code(second):
            yield _task_pair(f"{name}-1", first, second)
            yield _task_pair(f"{name}-2", second, first)


def _task_pair(name: str, task: Task, other: Task) -> Pair:
    assert task.origin
    fix = Fix.of(task.patch)
    return Pair(
        id=name,
        kind="task",
        query=_excerpt(task.problem_statement),
        answer=_excerpt("\n".join(fix.lines("+")) or "Remove: " + "\n".join(fix.lines("-"))),
        supporting=_broken_code(task),
        near_miss=_broken_code(other),
        supporting_from=Provenance(repo=task.repo, task=task.instance_id),
        near_miss_from=Provenance(repo=other.repo, task=other.instance_id),
        split=task.origin.split,
    )


def _broken_code(task: Task) -> str:
    lines = [line[1:] for hunk in Fix.of(task.patch).hunks for line in hunk.trimmed(3) if line[0] != "+"]
    return _excerpt("\n".join(lines))


def _excerpt(text: str) -> str:
    return shortened(redact_secrets(encodable(text)), _TASK_PAIR_CHARACTERS)
