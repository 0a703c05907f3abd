"""Reading a run for its page: one of ctxagent's own, with its other attempts and earlier tries, or another agent's."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ctxagent.common.diffs import patch_bytes
from ctxagent.common.digests import digest
from ctxagent.common.records import updated
from ctxagent.evals.batch.folder import MINI_TRAJECTORY_NAME
from ctxagent.evals.importing.record import LoggedRun, Skipped
from ctxagent.evals.importing.sources import read_source
from ctxagent.sandbox.line_diff import encoding_of
from ctxagent.store.best_of import BEST_OF_NAME, read_best_of
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, Trajectory, read_trajectory
from ctxagent.viewer.loading.citations import CitationLocator
from ctxagent.viewer.loading.edits import edits_so_far
from ctxagent.viewer.loading.rounds import Rounds
from ctxagent.viewer.loading.run_rows import is_altered, keywords_of, outcome_beside, own_row, patch_beside, title_of
from ctxagent.viewer.loading.scope import UNREADABLE, Scope, describe
from ctxagent.viewer.loading.settings import run_settings
from ctxagent.viewer.loading.timeline import issue_of, shown_arguments, steps_of, text_source
from ctxagent.viewer.records import CallView, PatchView, Relative, RunRow, RunView, StepView

_TEST_OUTPUT_NAME = "test_output.txt"
_TEST_OUTPUT_BYTES = 20_000
_LARGEST_PATCH = 8 << 20


def own_run(file: Path, scope: Scope) -> RunView:
    """Read a ctxagent run. If its trajectory is damaged, the row says so and the patch and grade still show."""
    run = RunView(own_row(file, scope), str(file.parent if file.name == TRAJECTORY_NAME else file))
    try:
        trajectory = read_trajectory(file) if scope.has_file(file) else None
    except UNREADABLE as error:
        trajectory, run.row = None, replace(run.row, status="damaged", problem=describe(error))
    patch, run.is_in_folder = patch_beside(file, scope), file.name == TRAJECTORY_NAME
    if trajectory:
        _add_trajectory(run, file, trajectory, patch, scope)
    else:
        run.hunks, run.patch = CitationLocator([], scope).hunks(patch), _patch_to_take(patch, scope)
    _add_grading(run, file, scope)
    if run.is_in_folder:
        run.relatives = list(_relatives(file.parent, scope))
        with contextlib.suppress(*UNREADABLE):
            if scope.has_file(file.with_name(BEST_OF_NAME)) and (best_of := read_best_of(file.parent)):
                run.best_of = scope.clean_record(best_of)
    return run


def relative_files(folder: Path) -> Iterator[tuple[Literal["attempt", "earlier"], int, Path]]:
    """Yield the trajectories of a run's best-of-N attempts and of its earlier tries."""
    for kind in ("attempt", "earlier"):
        numbers = (path.name.removeprefix(f"{kind}-") for path in folder.glob(f"{kind}-[0-9]*"))
        for number in sorted(int(number) for number in numbers if number.isdecimal()):
            yield kind, number, folder / f"{kind}-{number}" / TRAJECTORY_NAME


def _add_grading(run: RunView, file: Path, scope: Scope) -> None:
    """Add the grader's remark and the end of the test output. The run's row reports an outcome that is damaged."""
    with contextlib.suppress(*UNREADABLE):
        if not (outcome := outcome_beside(file, scope)):
            return
        if outcome.detail:
            run.notes.append(scope.clean(outcome.detail))
        if scope.has_file(log := file.with_name(_TEST_OUTPUT_NAME)):
            with log.open("rb") as opened:
                cut = opened.seek(max(0, log.stat().st_size - _TEST_OUTPUT_BYTES))
                text = opened.read().decode(errors="replace")
            run.test_output = scope.clean("…\n" + text.partition("\n")[2] if cut else text)


def _add_trajectory(run: RunView, file: Path, trajectory: Trajectory, patch: bytes, scope: Scope) -> None:
    start, end = trajectory.start, trajectory.end
    run.issue, run.steps, run.commit = issue_of(start, scope), steps_of(trajectory, scope), start.commit or ""
    run.settings, run.is_check = run_settings(trajectory, scope), bool(end and not trajectory.events and not end.error)
    if briefing := trajectory.briefing:
        run.evidence_mode, run.row = briefing.evidence, replace(run.row, model=briefing.model)
        run.prompts = {"system": scope.clean(briefing.system_prompt), "task": scope.clean(briefing.task_prompt)}
    replies = [reply for step in trajectory.steps for reply in step.replies]
    edits = [] if end else list(edits_so_far(replies))
    if not end:  # Any patch that lies there is from before the run was resumed.
        patch = patch_bytes("".join(edit.as_patch for edit in edits))
    rounds = Rounds(file, trajectory, scope)
    locator, run.rounds = CitationLocator([*run.issue, *rounds.sources, *run.calls], scope, patch), rounds.views
    if not end:
        citations = {reply.id: reply.citations for reply in replies}
        run.hunks = [locator.edit(edit, citations) for edit in edits]
    elif is_altered(end, patch):
        run.hunks, run.patch = locator.hunks(patch), _patch_to_take(patch, scope)
    else:
        run.hunks, run.patch = locator.hunks(patch, end.evidence, end), _patch_to_take(patch, scope)
        run.end = scope.clean_record(updated(end, evidence=[], interdiff=None))
        run.proof = run.end.proof
    for call, reply in zip(run.calls, replies, strict=True):
        locator.cite(call, reply.citations)
    rounds.locate(locator)
    if end:
        run.summary = scope.clean(end.summary or "")
        run.notes += [scope.clean(end.error)] if end.error else []
        if end.images_left_out:
            run.notes.append(f"The model was not shown these images: {scope.clean(', '.join(end.images_left_out))}")


def _patch_to_take(patch: bytes, scope: Scope) -> PatchView | None:
    """Its name holds its digest, so that `git apply NAME` cannot take an earlier download."""
    if not patch:
        return None
    is_text = b"\0" not in patch and encoding_of(patch) == "utf-8"
    too_large = f"The patch is over {_LARGEST_PATCH >> 20} MB, which is too large for a page."
    withheld = too_large if len(patch) > _LARGEST_PATCH else scope.why_withheld(patch)
    return PatchView(patch, f"patch-{digest(patch, 8)}.diff", is_text, withheld or "")


def _relatives(folder: Path, scope: Scope) -> Iterator[Relative]:
    for kind, number, file in relative_files(folder):
        if scope.holds(file):
            hunks = CitationLocator([], scope).hunks(patch_beside(file, scope))
            yield Relative(kind, number, own_row(file, scope), hunks)


_GRADES = {True: "resolved", False: "unresolved", None: ""}


def imported_rows(file: Path, scope: Scope) -> dict[int, RunRow | Skipped]:
    """List another agent's runs by their numbers in `file`."""

    def read() -> dict[int, RunRow | Skipped]:
        runs = read_source(str(file))
        return {
            number: run if isinstance(run, Skipped) else _imported_row(run, file, number, scope) for number, run in runs
        }

    return scope.cached("imported", [file], read)


def imported_run(file: Path, number: int, scope: Scope) -> RunView:
    _, logged = next(read_source(str(file), {number}), (number, Skipped(str(file), "it has fewer rows now")))
    if isinstance(logged, Skipped):
        item, problem = scope.item(file, number), f"{logged.place} gives no run: {logged.reason}."
        return RunView(RunRow(item.key, item.name, status="damaged", problem=problem))
    run = RunView(_imported_row(logged, file, number, scope), logged.place, commit=logged.commit)
    run.issue = [text_source("issue", scope.clean(logged.issue))]
    run.prompts = {name: scope.clean(text) for name, text in (("system", logged.system), ("task", logged.prompt))}
    run.notes = [f"Warning: {logged.warning}."] if logged.warning else []
    numbers = itertools.count(1)
    for step in logged.steps:
        calls = []
        for action in step.actions:
            text, arguments = scope.clean(action.output or ""), shown_arguments(action.arguments, scope)
            calls.append(CallView(f"o{next(numbers)}", action.tool, arguments, text, (0, len(text))))
        notes = [scope.clean(step.note)] if step.note else []
        run.steps.append(StepView(scope.clean(step.text.strip()), calls, scope.clean(step.reasoning), notes))
    patch = patch_bytes(logged.patch)
    run.hunks, run.patch = CitationLocator(run.calls, scope, patch).hunks(patch), _patch_to_take(patch, scope)
    return run


def baseline_run(file: Path, scope: Scope) -> RunView:
    """Read a batch's attempt by mini-swe-agent. `file` is where a ctxagent trajectory would be."""
    run, row = imported_run(file.with_name(MINI_TRAJECTORY_NAME), 0, scope), own_row(file, scope)
    run.row = replace(run.row, key=row.key, grade=row.grade, usage=row.usage, seconds=row.seconds)
    _add_grading(run, file, scope)
    return run


def _imported_row(run: LoggedRun, file: Path, number: int, scope: Scope) -> RunRow:
    item, issue = scope.item(file, number), scope.clean(run.issue)
    return RunRow(
        item.key,
        run.task or item.name + run.place.removeprefix(str(file)),
        title_of(issue),
        grade=_GRADES[run.resolved],
        harness=run.format,
        model=run.model,
        repo=run.repo,
        steps=len(run.steps),
        keywords=keywords_of([issue], run.patch, scope),
    )
