"""Values kept on disk, so that memory stays flat."""

import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

from ctxagent.common.errors import InputError
from ctxagent.common.home import state_dir
from ctxagent.evals.importing.record import LoggedRun, Skipped
from ctxagent.evals.importing.sources import find_sources, read_source
from ctxagent.store.pair import Pair
from ctxagent.training.pairs.funnel import Filter, Funnel
from ctxagent.training.pairs.runs.building import RunContext, build_pairs
from ctxagent.training.pairs.runs.matching import (
    IndexedRun,
    MiningSettings,
    RunMatch,
    TaskFacts,
    assign_splits,
    entry_of,
    match_runs,
    read_task_facts,
)
from ctxagent.training.pairs.tokens import token_counter

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class DiskDict(Generic[K, V]):
    """Its file has no name, so nothing is left however the process ends. It is not in /tmp, which may be memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(dir=state_dir())  # noqa: SIM115
        self._offsets: dict[K, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, key: K) -> bool:
        return key in self._offsets

    def __setitem__(self, key: K, value: V) -> None:
        self._offsets[key] = self._file.seek(0, os.SEEK_END)
        pickle.dump(value, self._file)

    def __getitem__(self, key: K) -> V:
        self._file.seek(self._offsets[key])
        value: V = pickle.load(self._file)
        return value


READ = Filter("read", "runs", "None of the files holds a run that can be read.")
WITHIN_COUNT = Filter("within --count", "couples", "Raise --count.")

Progress = Callable[[str, int, int | None], None]
"""Called with the stage, how much of it is done, and its size if that is known."""


@dataclass
class Miner:
    """`funnel`, `skipped` and `warnings` fill as `couples` or `pairs` is read."""

    paths: Sequence[str]
    settings: MiningSettings = field(default_factory=MiningSettings)
    progress: Progress = lambda stage, done, total: None
    funnel: Funnel = field(default_factory=Funnel)
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[Skipped] = field(default_factory=list)

    def couples(self) -> Iterator[list[Pair]]:
        """Two mirrored pairs at a time, the best first."""
        token_counter(self.settings.tokenizer)  # A wrong name is refused before the long read.
        yield from self.couples_of(list(self.index()))

    def couples_of(self, entries: list[IndexedRun], new: Container[IndexedRun] | None = None) -> Iterator[list[Pair]]:
        """With `new`, only couples that hold one of those."""
        count = token_counter(self.settings.tokenizer)
        couples = match_runs(entries, self.settings, self.funnel, new)
        splits = assign_splits(couples)
        wanted, made = min(self.settings.count // 2, len(couples)), 0
        self.funnel.add(WITHIN_COUNT, dropped=len(couples))
        with DiskDict[IndexedRun, RunContext]() as sides:
            for index, (first, second, _) in enumerate(couples):
                if made == wanted:
                    break
                if first not in sides or second not in sides:
                    # With some to spare, as each further pass reads a large file from its start.
                    self._load(couples[index : index + int(1.1 * (wanted - made)) + 100], sides)
                self.funnel.add(WITHIN_COUNT, kept=1, dropped=-1)
                both = sides[first], sides[second]
                if pairs := build_pairs(both, splits[index], self.settings, count, self.funnel):
                    made += 1
                    self.progress("Masking and shortening", made, wanted)
                    yield pairs

    def index(self) -> Iterator[IndexedRun]:
        facts = read_task_facts(self.settings.tasks) if self.settings.tasks else {}
        sources = find_sources(self.paths)
        self.funnel.add(READ)
        for done, source in enumerate(sources):
            for number, run in [(0, source)] if isinstance(source, Skipped) else read_source(source):
                self.funnel.passes(READ, isinstance(run, LoggedRun))
                if isinstance(run, Skipped):
                    self.skipped.append(run)
                    continue
                self.warnings += [Skipped(run.place, run.warning)] if run.warning else []
                self.progress("Reading", *((done, len(sources)) if len(sources) > 1 else (number, None)))
                yield entry_of(run, str(source), number, facts.get(run.task, TaskFacts()))

    def _load(self, couples: Sequence[RunMatch], sides: DiskDict[IndexedRun, RunContext]) -> None:
        wanted: dict[str, dict[int, IndexedRun]] = defaultdict(dict)
        for entry in (entry for couple in couples for entry in (couple.first, couple.second) if entry not in sides):
            wanted[entry.source][entry.number] = entry
        for done, (source, entries) in enumerate(wanted.items()):
            self.progress("Reading the chosen runs", done, len(wanted))
            for number, run in read_source(source, entries):
                if isinstance(run, LoggedRun) and number in entries:
                    entry = entries.pop(number)
                    run.repo = entry.repo
                    sides[entry] = RunContext.of(run, prose=self.settings.prose)
                if not entries:
                    break
            if entries:
                raise InputError(f"{source} changed while it was being mined. Mine it again once it is at rest.")
