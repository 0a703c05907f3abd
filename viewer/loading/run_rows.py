"""A run's line in a list, from its patch and the ends of its trajectory, so that long runs do not slow a list."""

import codecs
import contextlib
import json
import mmap
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ctxagent.agent.proof.statements import caveat
from ctxagent.agent.result import SUCCESSES
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.common.diffs import touched_paths
from ctxagent.common.digests import digest
from ctxagent.common.errors import InputError
from ctxagent.common.text import shortened
from ctxagent.evals.batch.folder import OUTCOME_NAME, read_outcome
from ctxagent.store.best_of import BEST_OF_NAME, attempt_folder, read_best_of
from ctxagent.store.evaluation import Outcome
from ctxagent.store.shared import run_id
from ctxagent.store.trajectory import FORMAT_VERSION, Briefing, End, Start
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, Trajectory, read_trajectory
from ctxagent.viewer.loading.scope import UNREADABLE, Scope, describe
from ctxagent.viewer.records import RunRow

_LONGEST_TITLE = 200


def own_row(file: Path, scope: Scope) -> RunRow:
    """Describe a run by its trajectory `file`, which a batch's attempt or a best-of-N run may lack."""
    files = [file, *map(file.with_name, (OUTCOME_NAME, BEST_OF_NAME, PATCH_NAME))]
    return scope.cached("row", files, lambda: _own_row(file, scope))


def outcome_beside(file: Path, scope: Scope) -> Outcome | None:
    path = file.with_name(OUTCOME_NAME)
    return scope.cached("outcome", [path], lambda: read_outcome(path) if scope.has_file(path) else None)


def patch_beside(file: Path, scope: Scope, name: str = PATCH_NAME) -> bytes:
    path = file.with_name(name)
    return path.read_bytes() if scope.has_file(path) else b""


def is_altered(end: End, patch: bytes) -> bool:
    """Whether `patch` is not the one that the run ended with. A run that failed may never have written its own."""
    if end.status == "error" and not patch:
        return False
    return digest(patch) != end.patch_sha256 if end.patch_sha256 else bool(patch) == (end.status == "no_patch")


def keywords_of(texts: Sequence[str], patch: str | bytes, scope: Scope) -> str:
    """Give each word once, since a search asks only whether a word is there. The `texts` are redacted already."""
    paths = map(scope.clean, touched_paths(patch))
    return " ".join(dict.fromkeys(" ".join([*texts, *paths]).split()))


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
        if not row.status:  # No attempt has won yet, and each has the issue.
            first = own_row(attempt_folder(file.parent, 1) / TRAJECTORY_NAME, scope)
            row = replace(row, **{name: getattr(first, name) for name in ("title", "keywords", "repo", "started_at")})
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
    issue, patch = scope.clean(start.issue), patch_beside(file, scope)
    fields: dict[str, Any] = {"title": title_of(issue), "repo": repo, "steps": steps, "status": "unfinished"}
    texts = [issue, scope.clean(end.summary or "") if end else ""]
    if revision := start.revision:
        texts.append(request := scope.clean(revision.request))
        earlier = tuple(each.run for each in revision.earlier)
        fields |= {"round": revision.number, "request": title_of(request).removesuffix(":"), "earlier_rounds": earlier}
    fields |= {"keywords": keywords_of(texts, patch, scope), "run_id": run_id(Trajectory(start, [], end), patch)}
    if briefing:
        fields |= {"model": briefing.model, "evidence_mode": briefing.evidence}
    with contextlib.suppress(ValueError, OverflowError):
        fields["started_at"] = datetime.fromisoformat(start.started_at).astimezone(UTC)
    if end:
        fields |= {name: getattr(end, name) for name in ("stop_reason", "usage", "seconds")}
        fields |= {"refusals": tuple(end.refusals), "status": "altered" if is_altered(end, patch) else end.status}
        fields["caveat"] = caveat(end).strip(" ()") if fields["status"] in SUCCESSES else ""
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
