"""Grounding over many runs, set against whether each was resolved."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from ctxagent.common.errors import InputError
from ctxagent.common.text import decode_saved_text, encodable
from ctxagent.evals.batch.folder import OUTCOME_NAME, BatchFolder
from ctxagent.evals.grounding.reference import FixPlace, places_of
from ctxagent.evals.grounding.score import Grounding, fix_of, score_against
from ctxagent.evals.statistics import wilson_interval
from ctxagent.evals.tasks.loading import Selection, TaskSet
from ctxagent.store.task import Task
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, Trajectory, read_trajectory

Json = dict[str, Any]


@dataclass(frozen=True)
class RunToScore:
    """A run's path. `task` and `resolved` are known if it is an attempt of a batch."""

    path: Path
    task: str | None = None
    resolved: bool | None = None


@dataclass(frozen=True)
class Reference:
    fix: Sequence[FixPlace]
    task: str | None = None
    failing_tests: Sequence[str] = ()

    @classmethod
    def of_task(cls, task: Task) -> Self:
        return cls(fix_of(task), task.instance_id, task.FAIL_TO_PASS)


class References:
    """One reference for every run, or tasks that a run is matched to by its id or else by its issue."""

    def __init__(self, *, patch: Path | None, tasks: str | None, instance: str | None) -> None:
        self._source = tasks
        self._only: Reference | None = None
        self._by_id: dict[str, Reference] = {}
        self._by_issue: dict[str, list[Reference]] = defaultdict(list)
        if (patch is None) == (tasks is None) or (instance and not tasks):
            raise InputError("Give the reference fix: --tasks FILE, with --instance ID if need be, or --patch FILE.")
        if patch:
            self._only = _read_patch(patch)
        for task in TaskSet(tasks, Selection([instance] if instance else ())) if tasks else ():
            self._by_id[task.instance_id] = reference = Reference.of_task(task)
            self._by_issue[_squashed(task.problem_statement)].append(reference)
        if tasks and not self._by_id:
            raise InputError(f"{tasks} has no usable task {instance or 'at all'}. Check --tasks and --instance.")
        self._only = self._by_id[instance] if instance else self._only

    def find(self, run: RunToScore, trajectory: Trajectory) -> Reference:
        if run.task and self._source:
            found = [self._by_id[run.task]] if run.task in self._by_id else []
        else:
            found = [self._only] if self._only else self._by_issue[_squashed(trajectory.start.issue)]
        if len(found) != 1:
            cure = "Give the tasks that the batch ran on" if run.task else "Name it with --instance"
            raise InputError(f"{self._source} has no one task that is this run's. {cure}.")
        if not found[0].fix:
            raise InputError(f"The task {found[0].task} has no reference fix. Give it a `patch`.")
        return found[0]


def find_runs(paths: Sequence[Path]) -> Iterator[RunToScore]:
    """Yield the runs at each path: a batch's folder, one attempt in it, a run's folder or a trajectory file."""
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no {path}. Give the --out folder of `solve` or of `eval swebench`.")
        if (path / "attempts").is_dir():
            folders = sorted(file.parent for file in path.glob(f"attempts/*/*/{TRAJECTORY_NAME}"))
            if not folders:
                raise InputError(f"{path} holds no ctxagent trajectory. Only runs of the ctxagent harness cite.")
            yield from map(_attempt, folders)
        else:
            yield _attempt(path) if (path / OUTCOME_NAME).is_file() else RunToScore(path)


def score(run: RunToScore, references: References) -> Json:
    """One row of the report. Raises InputError for a run that cannot be scored."""
    trajectory = read_trajectory(run.path)
    if trajectory.briefing and trajectory.briefing.evidence == "off":
        raise InputError("It ran with --evidence off, so it has no citations. Run it with `enforce` or `warn`.")
    reference = references.find(run, trajectory)
    grounding = score_against(trajectory, reference.fix, reference.failing_tests)
    return {"path": str(run.path), "task": reference.task, "resolved": run.resolved, **_fields(grounding)}


def summarise(rows: Sequence[Json], skipped: Sequence[Json]) -> Json:
    """Build the report. The task is the unit of the interval, since attempts at one task are not independent."""
    if not rows:
        raise InputError(f"No run could be scored. {skipped[0]['path']}: {skipped[0]['reason']}")
    by_task = defaultdict(list)
    for row in rows:
        by_task[row["task"] or row["path"]].append(row["grounded"])
    rate = fmean(map(fmean, by_task.values()))
    cells = Counter((row["grounded"], row["resolved"]) for row in rows)
    outcomes = {"resolved": True, "unresolved": False, "not_graded": None}
    return {
        "version": 1,
        "scored": len(rows),
        **{name: sum(row[name] for row in rows) for name in ("cited", "valid", "supporting", "related")},
        "mean_score": fmean(row["score"] for row in rows),
        "grounded_rate": rate,
        "interval": wilson_interval(rate, len(by_task)),
        "table": {
            name: {outcome: cells[grounded, resolved] for outcome, resolved in outcomes.items()}
            for name, grounded in (("grounded", True), ("ungrounded", False))
        },
        "runs": list(rows),
        "skipped": list(skipped),
    }


def _attempt(folder: Path) -> RunToScore:
    place = folder.resolve()
    if not place.name.isdecimal() or place.parents[1].name != "attempts":  # It was copied out of its batch.
        return RunToScore(folder)
    outcome = BatchFolder(place.parents[2]).outcome(place.parent.name, int(place.name))
    return RunToScore(
        folder, place.parent.name, outcome.status == "resolved" if outcome and outcome.is_graded else None
    )


def _fields(grounding: Grounding) -> Json:
    citations = [
        {"reply": each.reply, "source": each.source, "grade": each.grade, "text": "\n".join(each.lines)}
        for each in grounding.citations
    ]
    return {**vars(grounding), "grounded": grounding.is_grounded, "citations": citations}


def _read_patch(path: Path) -> Reference:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give the reference fix as a unified diff.")
    try:
        text = decode_saved_text(path.read_bytes(), str(path))
    except InputError:  # A patch has the encoding of the file that it changes.
        text = path.read_bytes().decode(errors="replace")
    if not (fix := places_of(text)):
        raise InputError(f"{path} holds no hunk. Give the reference fix as a unified diff, as `git diff` prints it.")
    return Reference(fix)


def _squashed(issue: str) -> str:
    return " ".join(encodable(issue).split())
