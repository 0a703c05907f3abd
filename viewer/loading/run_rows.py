"""A run's line in a list, from the ends of its trajectory alone, so that a list does not slow as its runs grow."""

import codecs
import contextlib
import json
import mmap
import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ctxagent.common.errors import InputError
from ctxagent.common.text import shortened
from ctxagent.evals.batch.folder import OUTCOME_NAME, read_outcome
from ctxagent.store.best_of import BEST_OF_NAME, read_best_of
from ctxagent.store.evaluation import Outcome
from ctxagent.store.trajectory import FORMAT_VERSION, Briefing, End, Start
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, read_trajectory
from ctxagent.viewer.loading.scope import UNREADABLE, Scope, describe
from ctxagent.viewer.records import RunRow

_LONGEST_TITLE = 200


def own_row(file: Path, scope: Scope) -> RunRow:
    """Describe a run by its trajectory `file`, which a batch's attempt or a best-of-N run may lack."""
    files = [file, file.with_name(OUTCOME_NAME), file.with_name(BEST_OF_NAME)]
    return scope.cached("row", files, lambda: _own_row(file, scope))


def outcome_beside(file: Path, scope: Scope) -> Outcome | None:
    path = file.with_name(OUTCOME_NAME)
    return scope.cached("outcome", [path], lambda: read_outcome(path) if scope.has_file(path) else None)


def title_of(issue: str) -> str:
    """Take an issue's first line, or first sentence if that is long. A short heading gets the next line too."""
    lines = list(filter(None, (line.strip(" \r\t#\ufeff") for line in issue[:4000].split("\n"))))
    is_heading = issue.lstrip().startswith("#") and lines and len(lines[0].split()) <= 3
    line = ": ".join(lines[: 2 if is_heading else 1])
    return line if len(line) <= _LONGEST_TITLE else shortened(re.split(r"(?<=[.?!]) ", line)[0], _LONGEST_TITLE)


def is_own_file(file: Path) -> bool:
    with file.open("rb") as opened:
        return re.match(rb'\s*\{\s*"type":\s*"start"', opened.read(200).removeprefix(codecs.BOM_UTF8)) is not None


def _own_row(file: Path, scope: Scope) -> RunRow:
    in_folder = file.name == TRAJECTORY_NAME
    row = RunRow(scope.item(file).key, scope.item(file.parent if in_folder else file).name)
    try:
        if scope.has_file(file):
            row = replace(row, **_from_trajectory(file, scope))
    except UNREADABLE as error:
        row = replace(row, status="damaged", problem=describe(error))
    try:
        return _with_neighbours(row, file, scope) if in_folder else row
    except UNREADABLE as error:
        return replace(row, status=row.status or "damaged", problem=describe(error))


def _with_neighbours(row: RunRow, file: Path, scope: Scope) -> RunRow:
    if scope.has_file(file.with_name(BEST_OF_NAME)) and (best_of := read_best_of(file.parent)):
        row = replace(row, status=row.status or "unfinished", usage=best_of.usage, seconds=best_of.seconds)
    if len(file.parts) > 4 and file.parts[-4] == "attempts":
        task, number = file.parts[-3:-1]
        row = replace(row, name=task if number == "1" else f"{task} #{number}")
    if outcome := outcome_beside(file, scope):
        row = replace(row, grade=outcome.status, repo=outcome.repo or row.repo)
        if (effort := outcome.effort) and row.steps is None:
            row = replace(row, steps=effort.steps, usage=effort.usage, seconds=effort.seconds)
    return row if row.status or row.grade else replace(row, status="unfinished")


def _from_trajectory(file: Path, scope: Scope) -> dict[str, Any]:
    start, briefing, end, steps = _ends(file) or _whole(file)
    repo = re.split("[/:]", start.repo.rstrip("/"))[-1].removesuffix(".git")
    fields: dict[str, Any] = {"title": title_of(scope.clean(start.issue)), "repo": repo, "steps": steps}
    fields |= {"model": briefing.model if briefing else "", "status": end.status if end else "unfinished"}
    with contextlib.suppress(ValueError, OverflowError):
        fields["started_at"] = datetime.fromisoformat(start.started_at).astimezone(UTC)
    if end:
        fields |= {name: getattr(end, name) for name in ("stop_reason", "usage", "seconds")}
        fields["refusals"] = tuple(end.refusals)
    return fields


def _ends(file: Path) -> tuple[Start, Briefing | None, End, int] | None:
    """Read the first two lines and the last. None unless they are those of a finished run."""
    try:
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data:
            start, briefing = Start(**json.loads(data.readline())), Briefing(**json.loads(data.readline()))
            end = End(**json.loads(data[data.rfind(b"\n", 0, len(data) - 1) + 1 :]))
    except (ValueError, TypeError):
        return None
    return (start, briefing, end, end.steps) if start.version <= FORMAT_VERSION else None


def _whole(file: Path) -> tuple[Start, Briefing | None, End | None, int]:
    if not file.stat().st_size:
        raise InputError(f"{file} is empty. The run was stopped before it began.")
    trajectory = read_trajectory(file)
    return trajectory.start, trajectory.briefing, trajectory.end, len(trajectory.steps)
