"""`ctxagent pairs mine`: index every run, match runs by the index, and read again only those that matched."""

import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

from ctxagent.common.errors import InputError
from ctxagent.common.home import state_dir
from ctxagent.evals.importing.record import LoggedRun, Skipped
from ctxagent.evals.importing.sources import find_sources, read_source
from ctxagent.training.pairs.funnel import WITHIN_COUNT, Filter, Funnel, Progress
from ctxagent.training.pairs.mirroring import MirroredPair
from ctxagent.training.pairs.runs.building import RunContext, build_pairs
from ctxagent.training.pairs.runs.matching import (
    IndexedRun,
    MiningSettings,
    RunMatch,
    TaskFacts,
    assign_splits,
    index_run,
    match_runs,
    read_task_facts,
)
from ctxagent.training.pairs.tokens import token_counter

READ = Filter("read", "runs", "None of the files holds a run that can be read.")

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class DiskDict(Generic[K, V]):
    """Values kept on disk, so that memory stays flat.

    Its file has no name, so nothing is left however the process ends. It is not in /tmp, which may be memory.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(dir=state_dir())  # noqa: SIM115
        self._offsets: dict[K, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __contains__(self, key: K) -> bool:
        return key in self._offsets

    def __setitem__(self, key: K, value: V) -> None:
        self._offsets[key] = self._file.seek(0, os.SEEK_END)
        pickle.dump(value, self._file)

    def __getitem__(self, key: K) -> V:
        self._file.seek(self._offsets[key])
        value: V = pickle.load(self._file)
        return value


@dataclass
class Miner:
    """Mines the runs under `paths`. `funnel`, `skipped` and `warnings` fill as `mirrored_pairs` is read."""

    paths: Sequence[str]
    settings: MiningSettings = field(default_factory=MiningSettings)
    progress: Progress = lambda stage, done, total: None
    funnel: Funnel = field(default_factory=Funnel)
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[Skipped] = field(default_factory=list)

    def mirrored_pairs(self) -> Iterator[MirroredPair]:
        """Index all the runs, and yield their mirrored pairs, the best first."""
        token_counter(self.settings.tokenizer)  # A wrong name is refused before the long read.
        yield from self.mirrored_pairs_of(list(self.index()))

    def mirrored_pairs_of(
        self, entries: list[IndexedRun], new: Container[IndexedRun] | None = None
    ) -> Iterator[MirroredPair]:
        """Yield the mirrored pairs of runs that are indexed. With `new`, each holds one of those runs."""
        count = token_counter(self.settings.tokenizer)
        matches = match_runs(entries, self.settings, self.funnel, new)
        splits = assign_splits(matches)
        wanted, made = min(self.settings.count // 2, len(matches)), 0
        self.funnel.add(WITHIN_COUNT, dropped=len(matches))
        with DiskDict[IndexedRun, RunContext]() as sides:
            for index, (first, second, _) in enumerate(matches):
                if made == wanted:
                    break
                if first not in sides or second not in sides:
                    # With some to spare, as each further pass reads a large file from its start.
                    self._load(matches[index : index + int(1.1 * (wanted - made)) + 100], sides)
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
                if isinstance(run, LoggedRun) and run.is_later_round:
                    run = Skipped(run.place, "it is a later round, whose steps lead to only a part of its patch")
                self.funnel.passes(READ, isinstance(run, LoggedRun))
                if isinstance(run, Skipped):
                    self.skipped.append(run)
                    continue
                if run.warning:
                    self.warnings.append(Skipped(run.place, run.warning))
                self.progress("Reading", *((done, len(sources)) if len(sources) > 1 else (number, None)))
                yield index_run(run, str(source), number, facts.get(run.task, TaskFacts()))

    def _load(self, matches: Sequence[RunMatch], sides: DiskDict[IndexedRun, RunContext]) -> None:
        wanted: dict[str, dict[int, IndexedRun]] = defaultdict(dict)
        for entry in (entry for match in matches for entry in (match.first, match.second) if entry not in sides):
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
