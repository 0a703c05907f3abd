"""Finding the runs, batches, pairs, training runs and nights under some paths. A damaged one hides no other."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from ctxagent.agent.delivery.sharing import find_run, local_runs
from ctxagent.common.errors import InputError
from ctxagent.common.home import home
from ctxagent.evals.batch.folder import MINI_TRAJECTORY_NAME, OUTCOME_NAME, BatchFolder
from ctxagent.evals.batch.summary import summarise
from ctxagent.evals.importing.record import Skipped
from ctxagent.evals.importing.sources import SUFFIXES
from ctxagent.store.best_of import BEST_OF_NAME
from ctxagent.store.evaluation import Outcome
from ctxagent.store.policy import Score
from ctxagent.store.training import INFO_NAME, METRICS_NAME
from ctxagent.store.trajectory_file import TRAJECTORY_NAME
from ctxagent.viewer.loading import pairs
from ctxagent.viewer.loading.rounds import copy_of_round, with_later_rounds
from ctxagent.viewer.loading.run_rows import is_own_file, outcome_beside, own_row
from ctxagent.viewer.loading.runs import baseline_run, imported_rows, imported_run, own_run, relative_files
from ctxagent.viewer.loading.scope import UNREADABLE, Scope, describe
from ctxagent.viewer.loading.training import read_nightly, read_training
from ctxagent.viewer.records import (
    BatchView,
    Link,
    NightlyView,
    PairsView,
    RunRow,
    RunView,
    Tab,
    TrainingView,
)

_NOT_ENTERED = {"node_modules", "site-packages", "__pycache__"}
_STATE_SUBFOLDERS = {"runs", "checks", "training", "nightly"}
# The other folders of a state folder are searched for pairs alone. These hold whole repositories, or no pairs.
_STATE_WITHOUT_PAIRS = {
    *("cache", "work", "applying", "sources", "policies", "feedback", "logs"),
    *("verdicts", "reviews", "embeddings", "edits", "images", "pulled-images", "own-settings"),
}
_PAIRS_OF_A_NIGHT = ("data/*pairs.jsonl", "work/*pairs.jsonl", "work/evaluation/probe/pairs.jsonl")


class FoundPath(NamedTuple):
    """Something that a scan found, and the training run or night that made it, if one did.

    The path of a `run` is its trajectory. A `file` may hold another agent's runs, or pairs, and `rows` may be pairs.
    """

    kind: Literal["run", "file", "rows", "batches", "pairs", "training", "nightly"]
    path: Path
    owner: Path | None = None


def _find(root: Path) -> Iterator[FoundPath]:
    """Walk `root`, knowing each kind of folder by the file that its command writes first. Links are not followed."""
    if root.is_file():
        yield FoundPath("run" if root.name == TRAJECTORY_NAME else "file", root)
    for parent, children, names in os.walk(root):
        folder, entered = Path(parent), list[str]()
        if "batch.json" in names:
            yield FoundPath("batches", folder)
        elif {TRAJECTORY_NAME, BEST_OF_NAME} & set(names):
            yield FoundPath("run", folder / TRAJECTORY_NAME)
        elif INFO_NAME in names:
            yield from _training(folder)
        elif folder.name == "nightly" and "ledger" in children:
            yield from _nightly(folder)
        elif _is_state_folder(folder):
            entered = [child for child in children if child in _STATE_SUBFOLDERS]
            yield from _rows_in_state(folder)
        else:
            entered = [child for child in children if not child.startswith(".") and child not in _NOT_ENTERED]
            yield from _loose_files(folder, names)
        children[:] = sorted(entered)


def _attempts_of(batch: Path) -> list[Path]:
    return sorted(folder / TRAJECTORY_NAME for folder in batch.glob("attempts/*/*/") if folder.name.isdecimal())


def _may_lack_a_trajectory(file: Path) -> bool:
    """Whether a run is there all the same: its attempts are under way, or its patch was only graded."""
    is_attempt = len(file.parts) > 4 and file.parts[-4] == "attempts" and file.parent.is_dir()
    return is_attempt or any(file.with_name(name).exists() for name in (OUTCOME_NAME, BEST_OF_NAME))


def _is_state_folder(folder: Path) -> bool:
    """Whether this is a state folder, whose caches hold whole repositories and must not be searched."""
    return any(os.path.isdir(folder / part) for part in ("cache/snapshots", "nightly/ledger", "runs/elsewhere"))


def _rows_in_state(state: Path) -> Iterator[FoundPath]:
    for parent, children, names in os.walk(state):
        closed = _STATE_SUBFOLDERS | _STATE_WITHOUT_PAIRS if parent == str(state) else {"work", *_NOT_ENTERED}
        children[:] = sorted(child for child in children if child not in closed and not child.startswith("."))
        yield from (FoundPath("rows", Path(parent, name)) for name in sorted(names) if name.endswith(".jsonl"))


def _loose_files(folder: Path, names: list[str]) -> Iterator[FoundPath]:
    files = [name for name in sorted(names) if name.endswith(SUFFIXES) and not name.endswith(".report.json")]
    if OUTCOME_NAME in names:  # One attempt of a batch, by the baseline or from a file of predictions.
        yield FoundPath("run", folder / TRAJECTORY_NAME)
    else:
        yield from (FoundPath("file", folder / name) for name in files)


def _training(folder: Path) -> Iterator[FoundPath]:
    yield FoundPath("training", folder)
    yield from (FoundPath("batches", path.parent, folder) for path in sorted(folder.glob("rollouts/*/attempts")))


def _nightly(folder: Path) -> Iterator[FoundPath]:
    yield FoundPath("nightly", folder)
    yield from (FoundPath("batches", path.parent, folder) for path in sorted(folder.glob("results/*/*/batch.json")))
    for night in sorted(folder.glob("nights/*"), reverse=True):
        batches = [*night.glob("data/*/batch.json"), *night.glob("work/evaluation/*/batch.json")]
        yield from (FoundPath("batches", path.parent, folder) for path in sorted(batches))
        yield from (FoundPath("rows", path) for pattern in _PAIRS_OF_A_NIGHT for path in sorted(night.glob(pattern)))
        for info in sorted(night.glob(f"work/*/{INFO_NAME}")):
            yield from _training(info.parent) if info.with_name(METRICS_NAME).exists() else ()


class UnknownKey(LookupError):
    """A request named something that no scan has found."""


class Removed(UnknownKey):
    """A request named something that was there at an earlier scan, and is gone."""


class Catalogue:
    """Everything under `paths`, or by default the state folder and this machine's runs, wherever they are."""

    def __init__(self, paths: Sequence[Path], secrets: Sequence[str] = ()) -> None:
        if missing := [path for path in paths if not os.path.exists(os.path.expanduser(path))]:
            raise InputError(f"There is no file or folder {missing[0]}. Give the --out of an earlier command.")
        self._paths = [path.expanduser().resolve() for path in paths]
        self._scope = Scope([place for path in self._paths or [home()] for place in _paths_belonging_to(path)], secrets)
        self._found: dict[str, FoundPath] = {}
        self._ever_found: set[str] = set()
        self._runs: dict[str, tuple[Path, int | None]] = {}
        self._unread: list[Skipped] = []

    def scan(self, progress: Callable[[int], None] = lambda _: None) -> None:
        """Look for what has been written since the last scan, telling `progress` how much is found."""
        found: dict[str, FoundPath] = {}
        self._unread = []
        for each in self._walk():
            if known := self._identified(each) if each.kind in ("file", "rows") else each:
                found[self._scope.item(known.path).key] = known
                progress(len(found))
        self._found = found
        self._ever_found.update(found)

    def items(self, kind: Tab) -> list[Link]:
        kinds = ("run", "file", "batches") if kind == "runs" else (kind,)
        return [self._scope.item(each.path) for each in self._found.values() if each.kind in kinds and not each.owner]

    def unread(self) -> list[Skipped]:
        """List the files that gave nothing, each with the reason."""
        return list(self._unread)

    def runs(self) -> list[RunRow]:
        """List the runs, newest first. Rollouts are left to the page of the training run or night that made them."""
        own = sorted(self._own_rows(), key=lambda row: row.round)
        last_rounds = {earlier: row.round for row in own for earlier in row.earlier_rounds}
        rows = [replace(row, revised_in=last_rounds.get(row.run_id)) for row in own]
        for each in self._found.values():
            if each.kind == "file":
                rows += self._imported(each.path)
            elif each.kind == "batches" and not each.owner:
                rows += self._attempts(each.path)
        return sorted(rows, key=lambda row: -row.started_at.timestamp() if row.started_at else 0)

    def run(self, key: str) -> RunView:
        if key not in self._runs:
            raise UnknownKey(key)
        file, number = self._runs[key]
        if not (self._scope.has_file(file) or (number is None and _may_lack_a_trajectory(file))):
            raise Removed(key)
        if number is not None:
            return imported_run(file, number, self._scope)
        if self._scope.has_file(file.with_name(MINI_TRAJECTORY_NAME)):
            return baseline_run(file, self._scope)
        for _, _, relative in relative_files(file.parent):
            self._runs[self._scope.item(relative).key] = relative, None
        run = own_run(file, self._scope)
        self._runs |= {each.key: (copy_of_round(file, each.number), None) for each in run.rounds if each.key}
        run.rounds = with_later_rounds(run.row, run.rounds, self._own_rows())
        return run

    def stands_alone(self, key: str) -> bool:
        """Whether a key is that of a run in a folder of its own, which is what a later round can revise."""
        return key in self._found and self._found[key].kind == "run"

    def batch(self, key: str) -> BatchView:
        folder, model, harness, problem = self._path(key, "batches"), "", "", ""
        try:
            if self._scope.has_file(folder / "batch.json"):
                info = BatchFolder(folder).info()
                model, harness = info.model, info.harness
        except InputError as error:
            problem = str(error)
        return BatchView(self._scope.item(folder), model, harness, self._attempts(folder), self._rate(folder), problem)

    def pairs(self, key: str, page: int, wanted: pairs.PairFilter) -> PairsView:
        if not self._scope.has_file(file := self._path(key, "pairs")):
            raise UnknownKey(key)
        return pairs.read_page(file, self._scope, page, wanted)

    def training(self, key: str) -> TrainingView:
        folder = self._path(key, "training")
        return read_training(folder, self._made_by(folder), self._scope)

    def nightly(self, key: str) -> NightlyView:
        folder = self._path(key, "nightly")
        return read_nightly(folder, self._made_by(folder), self._scope)

    def run_of_night(self, key: str, run: str) -> str | None:
        """Give the key of a run that a night's record names, unless it has been pruned."""
        file = self._path(key, "nightly") / run / TRAJECTORY_NAME
        return self._row(file).key if self._scope.has_file(file) else None

    def _walk(self) -> Iterator[FoundPath]:
        roots, loose = self._paths, iter(list[FoundPath]())
        if not roots:
            roots = [home() / name for name in sorted(_STATE_SUBFOLDERS)]
            roots += [folder for folder in local_runs() if folder.parent != (home() / "runs").resolve()]
            self._scope.add(roots)
            loose = _rows_in_state(home())
        return (each for each in itertools.chain(*map(_find, roots), loose) if self._scope.holds(each.path))

    def _identified(self, found: FoundPath) -> FoundPath | None:
        file = found.path
        if found.kind == "rows":
            return FoundPath("pairs", file) if file.is_file() and pairs.holds_pairs(file, self._scope) else None
        try:
            if not file.is_file():
                raise InputError("It is not a regular file.")
            if is_own_file(file):
                return FoundPath("run", file)
        except UNREADABLE as error:
            self._unread.append(Skipped(str(file), describe(error)))
            return None
        rows = imported_rows(file, self._scope).values()
        skipped = [row for row in rows if isinstance(row, Skipped)]
        if len(skipped) == len(rows) and pairs.holds_pairs(file, self._scope):
            return FoundPath("pairs", file)
        self._unread += skipped
        return found if len(skipped) < len(rows) else None

    def _path(self, key: str, kind: str) -> Path:
        found = self._found.get(key)
        if key in self._ever_found and not (found and found.path.exists()):
            raise Removed(key)
        if not found or found.kind != kind:
            raise UnknownKey(key)
        return found.path

    def _made_by(self, owner: Path) -> list[Link]:
        made = {key: each.path for key, each in self._found.items() if each.owner == owner}
        return [Link(key, str(path.relative_to(owner))) for key, path in made.items()]

    def _row(self, file: Path) -> RunRow:
        row = own_row(file, self._scope)
        self._runs[row.key] = file, None
        return row

    def _own_rows(self) -> list[RunRow]:
        return [self._row(each.path) for each in self._found.values() if each.kind == "run"]

    def _imported(self, file: Path) -> list[RunRow]:
        rows = {n: row for n, row in imported_rows(file, self._scope).items() if isinstance(row, RunRow)}
        self._runs |= {row.key: (file, number) for number, row in rows.items()}
        return list(rows.values())

    def _attempts(self, batch: Path) -> list[RunRow]:
        name = self._scope.item(batch).name
        return [replace(self._row(file), batch=name) for file in _attempts_of(batch)]

    def _rate(self, batch: Path) -> Score | None:
        """Work out the resolve rate as `eval swebench` reports it."""
        outcomes: list[Outcome] = []
        for file in _attempts_of(batch):
            with contextlib.suppress(*UNREADABLE):  # Its row says so.
                outcomes += filter(None, [outcome_beside(file, self._scope)])
        if not any(outcome.is_graded for outcome in outcomes):
            return None
        ids = {*BatchFolder(batch).unattempted()[0], *(outcome.instance_id for outcome in outcomes)}
        summary = summarise(sorted(ids), outcomes, [], attempts=1)
        return Score(value=summary["resolve_rate_of_all"], interval=summary["interval_of_all"], items=len(ids))


def _paths_belonging_to(path: Path) -> list[Path]:
    """List what giving `path` lets the viewer read: a trajectory's folder, or a pairs file's images."""
    if path.name == TRAJECTORY_NAME:
        return [path.parent]
    images = path.with_name(f"{path.stem}.images") if path.is_file() else None
    return [path, images] if images and images.is_dir() and not images.is_symlink() else [path]


def single_run(given: str, secrets: Sequence[str] = ()) -> RunView:
    """Load the one run that `report` shows, from its folder or file, its name in the state folder, or `last`."""
    path = Path(given).expanduser()
    catalogue = Catalogue([path if path.is_file() else find_run(given)], secrets)
    catalogue.scan()
    rows = catalogue.runs()
    if len(rows) > 1:
        raise InputError(f"{given} holds {len(rows):,} runs. Give one of them, or browse all: `ctxagent view {given}`.")
    if not rows:
        reasons = [f": {reason.rstrip('.')}" for _, reason in catalogue.unread() if path.is_file()]
        raise InputError(f"{given} holds no run{''.join(reasons[:1])}. Give the folder that `ctxagent solve` printed.")
    run = catalogue.run(rows[0].key)
    if run.row.status == "damaged":
        raise InputError(run.row.problem)
    return run
