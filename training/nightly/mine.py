"""Mining tonight's runs. Earlier ones are known by their index, and read again only to partner a new one."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

from ctxagent.common.records import updated
from ctxagent.common.redaction.redactor import redact_secrets
from ctxagent.common.text import encodable, shortened
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.store.night import FunnelRow, nightly_root
from ctxagent.store.pair import Pair, Provenance
from ctxagent.store.records import read_record, write_lines, write_record
from ctxagent.store.task import Task
from ctxagent.store.trajectory import Record
from ctxagent.training.nightly.collect import verdicts
from ctxagent.training.nightly.context import Tonight
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.runs.matching import IndexedRun, MiningSettings
from ctxagent.training.pairs.runs.mine import Miner


class RunIndex(Record):
    """Sources are relative to the nightly folder, so that the state folder can be moved."""

    version: Literal[1] = 1
    entries: list[dict[str, Any]]


def mine_new_runs(tonight: Tonight) -> None:
    folder = tonight.folder
    old = [entry for night in folder.earlier() for entry in _read_index(night)]
    # A night that ended before this stage left its real runs unread.
    last_mined = max((night.number for night in folder.earlier() if night.index.exists()), default=0)
    unread = [night.runs for night in [*folder.earlier(), folder] if night.number > last_mined]
    miner = new_miner(tonight, [*unread, folder.rollouts], MiningSettings.count)
    new = [_placed(entry, folder) for entry in miner.index()]
    stored = [asdict(replace(entry, source=str(Path(entry.source).relative_to(nightly_root())))) for entry in new]
    write_record(folder.index, RunIndex(entries=stored))
    rejected = rejected_runs(tonight)
    usable = [entry for entry in [*old, *new] if _run_at(entry.source) not in rejected]
    pairs = [pair for couple in miner.mirrored_pairs_of(usable, set(new)) for pair in couple]
    write_lines(folder.pairs, pairs)
    rows = [FunnelRow.model_validate(row) for row in miner.funnel.rows()]
    tonight.update(funnel=[updated(row, filter=re.sub("--(.*)", r"the \1 limit", row.filter)) for row in rows])
    tonight.count(mined_pairs=len(pairs), rejected_runs=len(rejected))


def new_miner(tonight: Tonight, folders: list[Path], count: int) -> Miner:
    tokens = min(tonight.settings.nightly.pair_tokens, tonight.settings.train.max_tokens)
    return Miner(
        [str(folder) for folder in folders if folder.exists()],
        MiningSettings(count=count, max_tokens=tokens),
        lambda stage, done, total: tonight.status(f"Mining. {stage}: {done}"),
    )


def rejected_runs(tonight: Tonight) -> set[str]:
    return {name for name, verdict in verdicts(tonight).items() if verdict == "reject"}


def mined_pairs(nights: list[NightFolder], rejected: Collection[str]) -> Iterator[Pair]:
    """Without those of a run that has been rejected since."""
    for night in nights:
        for pair in read_pairs(str(night.pairs)) if night.pairs.exists() and night.pairs.stat().st_size else ():
            assert isinstance(pair, Pair)
            if not any(_run_at(side.place) in rejected for side in (pair.supporting_from, pair.near_miss_from)):
                yield pair


def _placed(entry: IndexedRun, folder: NightFolder) -> IndexedRun:
    """All are of the training split by now. A real run takes its repository's name, so that it can meet rollouts."""
    source = Path(entry.source)
    repo = entry.repo if source.is_relative_to(folder.rollouts) else source.parent.parent.name
    return replace(entry, repo=repo, split="train")


def _read_index(night: NightFolder) -> Iterator[IndexedRun]:
    for fields in index.entries if (index := read_record(RunIndex, night.index)) else ():
        if (source := nightly_root() / fields["source"]).exists():
            lists = {name: tuple(fields[name]) for name in ("paths", "functions")}
            yield IndexedRun(**{**fields, **lists, "source": str(source)})


def _run_at(place: str) -> str:
    return Path(place).parent.name


# Pairs from tasks alone, for nights whose runs give too few: the broken code, against that of a neighbouring task.
#
# Matching names solves them, so they only ever make up the number.


_CHARACTERS_PER_PART = 600


def task_pairs(tasks: Iterable[Task]) -> Iterator[Pair]:
    """Two mirrored pairs at a time, and each function once."""
    one_each = {(task.repo, task.origin.function): task for task in tasks if task.origin and Fix.of(task.patch).hunks}
    ordered = [one_each[key] for key in sorted(one_each)]
    for first, second in zip(ordered[::2], ordered[1::2], strict=False):
        couple = hashlib.sha256(ascii((first.instance_id, second.instance_id)).encode()).hexdigest()[:16]
        if _broken_code(first) != _broken_code(second):
            yield _pair(f"{couple}-1", first, second)
            yield _pair(f"{couple}-2", second, first)


def _pair(name: str, task: Task, other: Task) -> Pair:
    assert task.origin
    fix = Fix.of(task.patch)
    return Pair(
        id=name,
        kind="task",
        query=_part(task.problem_statement),
        answer=_part("\n".join(fix.lines("+")) or "Remove: " + "\n".join(fix.lines("-"))),
        supporting=_broken_code(task),
        near_miss=_broken_code(other),
        supporting_from=Provenance(repo=task.repo, task=task.instance_id),
        near_miss_from=Provenance(repo=other.repo, task=other.instance_id),
        split=task.origin.split,
    )


def _broken_code(task: Task) -> str:
    return _part("\n".join(line[1:] for hunk in Fix.of(task.patch).hunks for line in hunk.trimmed(3) if line[0] != "+"))


def _part(text: str) -> str:
    return shortened(redact_secrets(encodable(text)), _CHARACTERS_PER_PART)
