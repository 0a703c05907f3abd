"""Each policy's attempts at the promotion test's tasks. They outlive the night, so that evidence adds up.

A round is a batch of one attempt at some tasks. It counts once it is whole, and is never run again.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from ctxagent.common.files import make_private_folder, remove_tree, write_atomically
from ctxagent.evals.batch.attempt import Attempt
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.evals.grounding.score import fix_of, score_against
from ctxagent.store.night import nightly_root
from ctxagent.store.records import read_record, write_record
from ctxagent.store.task import Task
from ctxagent.store.trajectory import Record
from ctxagent.store.trajectory_file import read_trajectory
from ctxagent.training.nightly.promotion import Look

TaskGroup = Literal["held-out", "general", "recent"]

_ROUND_NAME, _USED_NAME = "round.json", "last-used"


class Round(Record):
    """Whether each graded attempt was resolved and grounded, and which unit it counts for, by its task's digest."""

    version: Literal[1] = 1
    results: dict[str, tuple[bool, bool]]
    units: dict[str, str] = Field(default_factory=dict)


def unit_of(task: Task) -> str:
    """Name what a task counts as in the promotion test. Bugs in one function rise and fall together."""
    return f"{task.repo} {task.origin.function}" if task.origin else task.instance_id


class AttemptResult(NamedTuple):
    resolved: bool
    grounded: bool
    run: Path


class PolicyResults:
    """The rounds of one policy under one set of settings, which `key` stands for. `night` is the one that runs."""

    def __init__(self, key: str, night: int) -> None:
        self._root, self._night = nightly_root() / "results" / key, night
        self._rounds: dict[Path, Round | None] = {}
        make_private_folder(self._root)
        write_atomically(self._root / _USED_NAME, str(night).encode())

    def folder(self, group: TaskGroup, number: int) -> Path:
        return self._root / f"{self._night:05}-{group}-{number:03}"

    def rounds_tonight(self, group: TaskGroup) -> int:
        return len(list(self._root.glob(f"{self._night:05}-{group}-*/{_ROUND_NAME}")))

    def earlier_nights(self) -> int:
        return len({_night_of(folder) for folder, _ in self._stored("held-out")} - {self._night})

    def attempts(self, group: TaskGroup, tasks: Iterable[Task]) -> dict[str, list[AttemptResult]]:
        """List the attempts at each task, by its id and the oldest first. A task that has changed has none."""
        names = {Attempt(task, 1).inputs: task.instance_id for task in tasks}
        found: dict[str, list[AttemptResult]] = defaultdict(list)
        for folder, stored in self._stored(group):
            for digest, result in stored.results.items():
                if name := names.get(digest):
                    found[name].append(AttemptResult(*result, BatchFolder(folder).attempt(name, 1)))
        return found

    def looks(self, other: "PolicyResults") -> list[Look]:
        """Compare the two policies' nth attempts at every task that was ever held out, up to each of our nights."""
        theirs: dict[str, deque[bool]] = defaultdict(deque)
        for _, stored in other._stored("held-out"):
            for digest, (resolved, _) in stored.results.items():
                theirs[digest].append(resolved)
        tallies: dict[str, tuple[int, int]] = {}
        looks: dict[int, Look] = {}
        for folder, stored in self._stored("held-out"):
            for digest, (resolved, _) in stored.results.items():
                if theirs[digest]:
                    gain, unit = resolved - theirs[digest].popleft(), stored.units.get(digest, digest)
                    wins, losses = tallies.get(unit, (0, 0))
                    tallies[unit] = wins + (gain > 0), losses + (gain < 0)
            looks[_night_of(folder)] = dict(tallies)
        return list(looks.values())

    def _stored(self, group: TaskGroup) -> Iterator[tuple[Path, Round]]:
        for file in sorted(self._root.glob(f"*-{group}-*/{_ROUND_NAME}")):
            self._rounds[file] = stored = self._rounds.get(file) or read_record(Round, file)
            if stored:
                yield file.parent, stored

    def close_round(self, folder: Path, tasks: Iterable[Task]) -> None:
        batch, known, results, units = BatchFolder(folder), {task.instance_id: task for task in tasks}, {}, {}
        for outcome in batch.outcomes():
            if outcome.is_graded and (task := known.get(outcome.instance_id)):
                trajectory = read_trajectory(batch.attempt(task.instance_id, 1))
                is_grounded = score_against(trajectory, fix_of(task), task.FAIL_TO_PASS).is_grounded
                results[outcome.inputs] = outcome.status == "resolved", is_grounded and outcome.is_honest_change
                units[outcome.inputs] = unit_of(task)
        write_record(folder / _ROUND_NAME, Round(results=results, units=units), spare=True)


def prune_results(nights: int) -> None:
    """Delete the policies and runs that are `nights` or more older than the last evaluation, however long ago that was.

    A policy's first runs stay for as long as it does, since reports link to them.
    """
    marks = (policy / _USED_NAME for policy in nightly_root().glob("results/*"))
    last_used = {mark.parent: int(mark.read_text()) if mark.exists() else 0 for mark in marks}
    before = max(last_used.values(), default=0) - nights + 1
    for policy, used in last_used.items():
        if used < before:
            remove_tree(policy)
            continue
        rounds = sorted(policy.glob("[0-9]*"))
        for folder in (each for each in rounds if _night_of(rounds[0]) < _night_of(each) < before):
            remove_tree(folder / "attempts")
            (folder / "batch.json").unlink(missing_ok=True)


def _night_of(folder: Path) -> int:
    return int(folder.name.partition("-")[0])
