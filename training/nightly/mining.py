"""Mining tonight's runs. Earlier ones are known by their index, and read again only to partner a new one."""

import re
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

from ctxagent.evals.selection.pair_file import read_pairs
from ctxagent.store.night import FunnelRow, nightly_root
from ctxagent.store.pair import Pair
from ctxagent.store.records import read_record, write_lines, write_record
from ctxagent.store.trajectory import Record
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.real_runs import verdicts
from ctxagent.training.nightly.tonight import Tonight
from ctxagent.training.pairs.index import Entry
from ctxagent.training.pairs.mine import Miner
from ctxagent.training.pairs.settings import Settings


class Index(Record):
    """Sources are relative to the nightly folder, so that the state folder can be moved."""

    version: Literal[1] = 1
    entries: list[dict[str, Any]]


def mine_new_runs(tonight: Tonight) -> None:
    folder = tonight.folder
    old = [entry for night in folder.earlier() for entry in _read_index(night)]
    # A night that ended before this stage left its real runs unread.
    last_mined = max((night.number for night in folder.earlier() if night.index.exists()), default=0)
    unread = [night.runs for night in [*folder.earlier(), folder] if night.number > last_mined]
    miner = new_miner(tonight, [*unread, folder.rollouts], Settings.count)
    new = [_placed(entry, folder) for entry in miner.index()]
    stored = [asdict(replace(entry, source=str(Path(entry.source).relative_to(nightly_root())))) for entry in new]
    write_record(folder.index, Index(entries=stored))
    rejected = rejected_runs(tonight)
    usable = [entry for entry in [*old, *new] if _run_at(entry.source) not in rejected]
    pairs = [pair for couple in miner.couples_of(usable, set(new)) for pair in couple]
    write_lines(folder.pairs, pairs)
    rows = [FunnelRow.model_validate(row) for row in miner.funnel.rows()]
    tonight.update(
        funnel=[row.model_copy(update={"filter": re.sub("--(.*)", r"the \1 limit", row.filter)}) for row in rows]
    )
    tonight.count(mined_pairs=len(pairs), rejected_runs=len(rejected))


def new_miner(tonight: Tonight, folders: list[Path], count: int) -> Miner:
    tokens = min(tonight.settings.nightly.pair_tokens, tonight.settings.train.max_tokens)
    return Miner(
        [str(folder) for folder in folders if folder.exists()],
        Settings(count=count, max_tokens=tokens),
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


def _placed(entry: Entry, folder: NightFolder) -> Entry:
    """All are of the training split by now. A real run takes its repository's name, so that it can meet rollouts."""
    source = Path(entry.source)
    repo = entry.repo if source.is_relative_to(folder.rollouts) else source.parent.parent.name
    return replace(entry, repo=repo, split="train")


def _read_index(night: NightFolder) -> Iterator[Entry]:
    for fields in index.entries if (index := read_record(Index, night.index)) else ():
        if (source := nightly_root() / fields["source"]).exists():
            lists = {name: tuple(fields[name]) for name in ("paths", "functions")}
            yield Entry(**{**fields, **lists, "source": str(source)})


def _run_at(place: str) -> str:
    return Path(place).parent.name
