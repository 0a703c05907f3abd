"""Making and saving near neighbours. The kinds take turns, and draw on the sources in an order fixed by the seed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path
from random import Random
from typing import Literal, TypeVar, get_args

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError
from ctxagent.common.files import replacing
from ctxagent.common.records import updated
from ctxagent.common.text import encodable
from ctxagent.evals.importing.record import LoggedRun, Skipped
from ctxagent.evals.importing.sources import read_runs
from ctxagent.evals.probe.pair_file import read_pairs
from ctxagent.evals.tasks.splits import split_of
from ctxagent.store.pair import Pair, Provenance, Split
from ctxagent.training.pairs import review
from ctxagent.training.pairs.fix import Fix
from ctxagent.training.pairs.funnel import Progress
from ctxagent.training.pairs.mirroring import MirroredPair
from ctxagent.training.pairs.neighbours import branches, citations, configs, refactors, tracebacks
from ctxagent.training.pairs.neighbours.repository import ConfigFile, Excerpt, read_repository
from ctxagent.training.pairs.neighbours.twin import Twin, TwinOrigin, fit_twin
from ctxagent.training.pairs.runs.matching import MiningSettings, read_task_facts
from ctxagent.training.pairs.runs.mine import Miner
from ctxagent.training.pairs.saving import check_out
from ctxagent.training.pairs.tokens import token_counter

T = TypeVar("T")
Kind = Literal["traceback", "branch", "config", "refactor", "citation"]
KINDS: tuple[Kind, ...] = get_args(Kind)

SHORTEST_PADDED = 1000

_FROM_FUNCTION = {
    "traceback": tracebacks.from_function,
    "branch": branches.from_function,
    "refactor": refactors.from_function,
    "citation": citations.from_function,
}
_FROM_RUN = {"traceback": tracebacks.from_run, "citation": citations.from_run}
_TRIES_A_SOURCE = 4
_SETTINGS_A_FILE = 8


@dataclass(frozen=True)
class NeighbourSettings:
    """What to make near neighbours from, and how many.

    With `pad`, lengths are spread evenly over `max_tokens` and its halves. `splits` are those that tasks have.
    """

    repos: Sequence[str] = ()
    runs: Sequence[str] = ()
    kinds: Sequence[Kind] = KINDS
    count: int = 1000
    max_tokens: int = 2000
    pad: bool = False
    tokenizer: str | None = None
    seed: int = 0
    split: Split | None = None
    splits: Mapping[str, Split] = field(default_factory=dict)


class NeighbourMaker:
    """Makes near neighbours of every kind. `skipped` and `too_long` fill as `mirrored_pairs` is read."""

    def __init__(self, settings: NeighbourSettings, out: Path, progress: Progress) -> None:
        self.skipped: list[Skipped] = []
        self.too_long = 0
        self._settings = settings
        self._out = out
        self._progress = progress
        self._count = token_counter(settings.tokenizer)
        self._functions: list[Excerpt] = []
        self._configs: list[ConfigFile] = []
        self._from_runs: dict[str, list[list[Twin]]] = defaultdict(list)
        self._padding: dict[Split, list[Excerpt]] = defaultdict(list)
        self._made: set[frozenset[str]] = set()

    def mirrored_pairs(self) -> Iterator[MirroredPair]:
        """Yield one of each kind in turn. A kind that runs out leaves its turns to the others."""
        self._read_repositories()
        self._read_runs()
        wanted = self._settings.count // 2
        in_turn = _in_turn(map(self._of_kind, dict.fromkeys(self._settings.kinds)))
        for made, mirrored in enumerate(islice(in_turn, wanted), 1):
            self._progress("Making near neighbours", made, wanted)
            yield mirrored

    def shortfall(self, made: int) -> str:
        """Why there are fewer pairs than were asked for, if there are."""
        if made >= self._settings.count - 1:
            return ""
        sources = f"{len(self._functions):,} Python functions and {len(self._configs):,} configuration files"
        cures = ["Give more repositories or runs"]
        if self.too_long:
            cures.append(f"raise --max-tokens, which {self.too_long:,} candidates did not fit")
        if self._settings.split:
            cures.append("leave --split out")
        return f"The runs, {sources} give {made:,} of {self._settings.count:,} near neighbours. {', or '.join(cures)}."

    def _read_repositories(self) -> None:
        for done, repo in enumerate(self._settings.repos):
            for each in read_repository(repo, self._out):
                self._progress("Reading repositories", done, len(self._settings.repos))
                if self._settings.split not in (None, each.origin.split):
                    continue
                if isinstance(each, Excerpt):
                    self._functions.append(each)
                else:
                    self._configs.append(each)
        self._functions.sort(key=lambda each: self._draw(each.origin))
        self._configs.sort(key=lambda each: self._draw(each.origin))
        for function in self._functions:
            self._padding[function.origin.split].append(function)
        if self._settings.pad and not self._functions:
            raise InputError("Near neighbours are padded with Python functions, and none was found. Give a repository.")

    def _read_runs(self) -> None:
        splits = dict(self._settings.splits)
        for done, run in enumerate(read_runs(self._settings.runs)):
            self._progress("Reading runs", done, None)
            if isinstance(run, Skipped):
                self.skipped.append(run)
                continue
            origin = _origin_of(run, splits)
            for kind, make in _FROM_RUN.items() if self._settings.split in (None, origin.split) else ():
                if twins := list(islice(make(run, origin, Random(self._draw(origin))), _TRIES_A_SOURCE)):
                    self._from_runs[kind].append(twins)
            for found in self._from_runs.values():  # Memory stays flat, however many runs there are.
                if len(found) > 4 * self._settings.count:
                    found[:] = sorted(found, key=lambda twins: self._draw(twins[0].origin))[: 2 * self._settings.count]

    def _of_kind(self, kind: Kind) -> Iterator[MirroredPair]:
        """Yield at most one mirrored pair for each function or run."""
        lengths = cycle(self._lengths())
        tokens = next(lengths)
        for tries in self._candidates(kind):
            for twin in islice(tries, _TRIES_A_SOURCE):
                # Copied code, in whichever split, gives one mirrored pair.
                key = frozenset(line.strip() for line in (*twin.versions, *(twin.lines[n] for n in twin.needed)))
                if key in self._made:
                    break
                random = Random(self._draw(twin.origin))
                pairs = fit_twin(kind, twin, tokens, self._count, self._pads(twin, random), random.random())
                self.too_long += not pairs
                if pairs:
                    self._made.add(key)
                    tokens = next(lengths)
                    yield pairs
                    break

    def _candidates(self, kind: Kind) -> Iterator[Iterable[Twin]]:
        if kind == "config":
            files = (configs.from_file(file, Random(self._draw(file.origin))) for file in self._configs)
            return ([twin] for twin in _in_turn(islice(twins, _SETTINGS_A_FILE) for twins in files))
        from_functions = (
            _FROM_FUNCTION[kind](excerpt, function, Random(self._draw(excerpt.origin)))
            for excerpt in self._functions
            if (function := excerpt.parsed())
        )
        from_runs = sorted(self._from_runs[kind], key=lambda twins: self._draw(twins[0].origin))
        found = (twins for each in from_functions if (twins := list(islice(each, _TRIES_A_SOURCE))))
        return _in_turn([iter(from_runs), found])

    def _lengths(self) -> list[int]:
        most = self._settings.max_tokens
        halves = (most >> shift for shift in range(1, most.bit_length() if self._settings.pad else 0))
        return [most, *(tokens for tokens in halves if tokens >= SHORTEST_PADDED)][::-1]

    def _pads(self, twin: Twin, random: Random) -> Iterator[str]:
        """Functions of the same split, and none that the question could be taken to be about."""
        pool = self._padding[twin.origin.split] if self._settings.pad else []
        start = random.randrange(len(pool) or 1)
        about = "\n".join([twin.query, *twin.lines[:1], *(twin.lines[number] for number in twin.needed)])
        decisive = [version.removeprefix("Cited:").strip() for version in twin.versions]
        for each in chain(pool[start:], pool[:start]):
            if each.short_name not in about and not any(line in each.text for line in decisive):
                yield each.text

    def _draw(self, origin: TwinOrigin) -> bytes:
        """Draw a source's random bytes, which depend neither on where it is kept nor on the order of the sources."""
        return bytes.fromhex(digest_of_value((self._settings.seed, origin.provenance.task, origin.provenance.run)))


def _origin_of(run: LoggedRun, splits: dict[str, Split]) -> TwinOrigin:
    """Place a run in the split that its task already has, or else in that of a function which it changes."""
    task = encodable(run.task) or digest_of_value(run.issue.split(), 16)
    split = splits.setdefault(task, splits.get(run.digest) or split_of(min(Fix.of_run(run).functions, default=task)))
    provenance = Provenance(place=encodable(run.place), repo=encodable(run.repo), task=task, run=run.digest)
    return TwinOrigin(provenance, split, run.evaluation)


def _in_turn(sources: Iterable[Iterator[T]]) -> Iterator[T]:
    remaining = list(sources)
    while remaining:
        for source in list(remaining):
            try:
                yield next(source)
            except StopIteration:
                remaining.remove(source)


@dataclass
class SavedNeighbours:
    """How many pairs were saved. `explanation` says why there are fewer than were asked for."""

    pairs: int = 0
    evaluation: int = 0
    kinds: Counter[str] = field(default_factory=Counter)
    splits: Counter[str] = field(default_factory=Counter)
    explanation: str = ""
    skipped: list[Skipped] = field(default_factory=list)


def save_neighbours(settings: NeighbourSettings, out: Path, progress: Progress) -> SavedNeighbours:
    _check(settings, out)
    maker = NeighbourMaker(settings, out, progress)
    made = _save(maker.mirrored_pairs(), out)
    return replace(made, explanation=maker.shortfall(made.pairs), skipped=maker.skipped)


def save_probe_set(settings: NeighbourSettings, tasks: str | None, out: Path, progress: Progress) -> SavedNeighbours:
    """Save `settings.count` mined pairs and as many near neighbours, all marked for evaluation.

    Any first part of the file is a fair sample.
    """
    _check(settings, out)
    # With a split, there is no telling how many must be mined to find enough in it.
    most = 10**9 if settings.split else settings.count
    mining = MiningSettings(count=most, max_tokens=settings.max_tokens, tokenizer=settings.tokenizer, tasks=tasks)
    miner = Miner(settings.runs, mining, progress)
    in_split = (each for each in miner.mirrored_pairs() if settings.split in (None, each[0].split))
    mined = list(islice(in_split, settings.count // 2))
    maker = NeighbourMaker(replace(settings, splits={**settings.splits, **_splits_of(chain(*mined))}), out, progress)
    neighbours = list(maker.mirrored_pairs())
    for mirrored_pairs in (mined, neighbours):
        Random(settings.seed).shuffle(mirrored_pairs)
    mixed = filter(None, chain(*zip_longest(mined, neighbours)))
    made = _save(([updated(pair, evaluation=True) for pair in mirrored] for mirrored in mixed), out)
    reasons = [maker.shortfall(2 * len(neighbours))]
    if len(mined) < settings.count // 2:
        cure = miner.funnel.why_empty() or "Give more runs."
        reasons.insert(0, f"The runs give {2 * len(mined):,} of {settings.count:,} trajectory pairs. {cure}")
    return replace(made, explanation=" ".join(reasons).strip(), skipped=miner.skipped)


def known_splits(tasks: str | None, pair_files: Sequence[str]) -> dict[str, Split]:
    """The split of each task that a task file or earlier pairs have placed."""
    facts = read_task_facts(tasks) if tasks else {}
    pairs = (row for file in pair_files for row in read_pairs(file) if isinstance(row, Pair))
    return _splits_of(pairs) | {name: each.split for name, each in facts.items() if each.split}


def _splits_of(pairs: Iterable[Pair]) -> dict[str, Split]:
    sides = ((side, pair.split) for pair in pairs for side in (pair.supporting_from, pair.near_miss_from))
    return {name: split for side, split in sides for name in (side.task, side.run) if name}


def _check(settings: NeighbourSettings, out: Path) -> None:
    if not settings.repos and not settings.runs:
        raise InputError("Give a repository, or trajectories with --runs.")
    check_out(out)


def _save(mirrored_pairs: Iterator[MirroredPair], out: Path) -> SavedNeighbours:
    """Write the pairs. If there are none at all, an earlier file is left as it is."""
    made = SavedNeighbours()
    if first := next(mirrored_pairs, None):
        with replacing(out) as file:
            for mirrored in chain([first], mirrored_pairs):
                file.writelines(review.lines(mirrored))
                made.pairs += len(mirrored)
                made.evaluation += sum(pair.evaluation for pair in mirrored)
                made.kinds.update(pair.kind for pair in mirrored)
                made.splits.update(pair.split for pair in mirrored)
    return made
