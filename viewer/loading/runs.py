"""Reading a run for its page: one of ctxagent's own, with its other attempts and earlier tries, or another agent's."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ctxagent.agent.history import image_ids
from ctxagent.agent.proof.statements import statements
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.common.digests import digest
from ctxagent.common.records import updated
from ctxagent.evals.batch.folder import MINI_TRAJECTORY_NAME
from ctxagent.evals.importing.chat import call_of
from ctxagent.evals.importing.record import LoggedRun, Skipped
from ctxagent.evals.importing.sources import read_source
from ctxagent.store.best_of import BEST_OF_NAME, read_best_of
from ctxagent.store.trajectory import Briefing, Fold, Proof, Reply, Start, Step, ToolCall
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, Trajectory, read_trajectory
from ctxagent.viewer.loading.citations import CitationLocator
from ctxagent.viewer.loading.run_rows import outcome_beside, own_row, title_of
from ctxagent.viewer.loading.scope import UNREADABLE, Scope, describe
from ctxagent.viewer.records import CallView, Relative, RunRow, RunView, StepView

_TEST_OUTPUT_NAME = "test_output.txt"
_TEST_OUTPUT_BYTES = 20_000


def own_run(file: Path, scope: Scope) -> RunView:
    """Read a ctxagent run. If its trajectory is damaged, the row says so and the patch and grade still show."""
    run = RunView(own_row(file, scope), str(file.parent if file.name == TRAJECTORY_NAME else file))
    try:
        trajectory = read_trajectory(file) if scope.has_file(file) else None
    except UNREADABLE as error:
        trajectory, run.row = None, replace(run.row, status="damaged", problem=describe(error))
    if trajectory:
        _add_trajectory(run, trajectory, _patch_beside(file, scope), scope)
    else:
        run.hunks = CitationLocator([], scope).hunks(_patch_beside(file, scope), [])
    _add_grading(run, file, scope)
    if file.name == TRAJECTORY_NAME:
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


def _shown_arguments(arguments: Mapping[str, Any], scope: Scope) -> dict[str, str]:
    given = {name: value for name, value in arguments.items() if value is not None}
    return {name: scope.clean(value if isinstance(value, str) else json.dumps(value)) for name, value in given.items()}


def _add_trajectory(run: RunView, trajectory: Trajectory, patch: bytes, scope: Scope) -> None:
    start, end = trajectory.start, trajectory.end
    run.issue, run.commit = _issue(start, scope), start.commit or ""
    if briefing := trajectory.briefing:
        run.evidence_mode, run.row = briefing.evidence, replace(run.row, model=briefing.model)
        run.prompts = {"system": scope.clean(briefing.system_prompt), "task": scope.clean(briefing.task_prompt)}
    for event in trajectory.events:
        if isinstance(event, Step):
            run.steps.append(_step(event, scope))
        elif run.steps:
            run.steps[-1].notes.append(_interlude(event))
    folded = {name for event in trajectory.events if isinstance(event, Fold) for name in event.folded}
    locator = CitationLocator([*run.issue, *run.calls], scope)
    is_altered = end and end.patch_sha256 not in (None, digest(patch))
    run.hunks = locator.hunks(patch, end.evidence, end.hunks) if end and not is_altered else locator.hunks(patch, [])
    if end and patch and not is_altered:
        found = statements(end, end.proof, end.kind)
        run.verdict = [each._replace(details=list(map(scope.clean, each.details))) for each in found]
        run.failures = [scope.clean(check.output) for check in end.checks if check.result == "failed" and check.output]
        run.is_check = not trajectory.events
    if is_altered:
        run.row = replace(run.row, status="altered")
        run.notes.append(
            f"{PATCH_NAME} is missing or was changed after the run. The citations and proof are not its own."
        )
    for call, reply in zip(run.calls, (reply for step in trajectory.steps for reply in step.replies), strict=True):
        call.folded, call.evidence = call.id in folded, list(map(locator.locate, reply.citations))
        if call.evidence:
            call.arguments.pop("evidence", None)
    if end:
        run.summary, run.proof = scope.clean(end.summary or ""), _cleaned(end.proof, scope)
        run.notes += [scope.clean(end.error)] if end.error else []
        if end.images_left_out:
            run.notes.append(f"The model was not shown these images: {scope.clean(', '.join(end.images_left_out))}")


def _issue(start: Start, scope: Scope) -> list[CallView]:
    text = scope.clean(start.issue)
    sources = {"issue": CallView("issue", "issue", text=text, output=(0, len(text)))}
    for name, image in zip(image_ids(len(start.images)), start.images, strict=True):
        sources.setdefault(name, CallView(name, "issue")).image = image
    return list(sources.values())


def _step(step: Step, scope: Scope) -> StepView:
    turn = step.turn
    prose = turn.text.partition("<action>")[0] if turn.form == "text" and turn.calls else turn.text
    calls = [*turn.calls, *[None] * len(step.replies)]
    shown = [_call(call, reply, scope) for call, reply in zip(calls, step.replies, strict=False)]
    reasoning = next(filter(None, map((turn.native or {}).get, ("reasoning_content", "reasoning"))), "")
    notes = ["The model's turn was cut short."] if turn.cut_short else []
    if step.note:
        notes.append(scope.clean(step.note))
    return StepView(scope.clean(prose.strip()), shown, scope.clean(str(reasoning)), notes)


def _call(call: ToolCall | None, reply: Reply, scope: Scope) -> CallView:
    """Shape a call and its reply. The text is redacted in parts, so that the citable span stays right."""
    start, end = reply.output
    before, output, after = map(scope.clean, (reply.text[:start], reply.text[start:end], reply.text[end:]))
    return CallView(
        reply.id,
        reply.tool,
        _shown_arguments(call_of(call.name, call.arguments, call.id).arguments if call else {}, scope),
        before + output + after,
        (len(before), len(before) + len(output)),
        reply.image,
        reply.exit_code,
        findings=[updated(each, message=scope.clean(each.message)) for each in reply.findings],
        undone=reply.undone,
        changed=[change.path for change in reply.changes if change.role == "patch"],
        proof=_cleaned(reply.proof, scope),
        seconds=reply.seconds,
    )


def _interlude(event: Briefing | Fold) -> str:
    if isinstance(event, Briefing):
        return f"The run was resumed, with {event.model}."
    return f"To make room, {len(event.folded)} replies were folded away and {len(event.dropped)} steps dropped."


def _cleaned(proof: Proof | None, scope: Scope) -> Proof | None:
    if proof is None:
        return None
    before, after = (run and updated(run, output=scope.clean(run.output)) for run in (proof.before, proof.after))
    command, reason = scope.clean(proof.command), scope.clean(proof.reason)
    return updated(proof, command=command, reason=reason, before=before, after=after)


def _relatives(folder: Path, scope: Scope) -> Iterator[Relative]:
    for kind, number, file in relative_files(folder):
        if scope.holds(file):
            yield Relative(
                kind, number, own_row(file, scope), CitationLocator([], scope).hunks(_patch_beside(file, scope), [])
            )


def _patch_beside(file: Path, scope: Scope) -> bytes:
    path = file.with_name(PATCH_NAME)
    return path.read_bytes() if scope.has_file(path) else b""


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
    run.issue = [CallView("issue", "issue", text=(issue := scope.clean(logged.issue)), output=(0, len(issue)))]
    run.prompts = {name: scope.clean(text) for name, text in (("system", logged.system), ("task", logged.prompt))}
    run.notes = [f"Warning: {logged.warning}."] if logged.warning else []
    numbers = itertools.count(1)
    for step in logged.steps:
        calls = []
        for action in step.actions:
            text, arguments = scope.clean(action.output or ""), _shown_arguments(action.arguments, scope)
            calls.append(CallView(f"o{next(numbers)}", action.tool, arguments, text, (0, len(text))))
        notes = [scope.clean(step.note)] if step.note else []
        run.steps.append(StepView(scope.clean(step.text.strip()), calls, scope.clean(step.reasoning), notes))
    run.hunks = CitationLocator(run.calls, scope).hunks(logged.patch.encode(errors="replace"), [])
    return run


def baseline_run(file: Path, scope: Scope) -> RunView:
    """Read a batch's attempt by mini-swe-agent. `file` is where a ctxagent trajectory would be."""
    run, row = imported_run(file.with_name(MINI_TRAJECTORY_NAME), 0, scope), own_row(file, scope)
    run.row = replace(run.row, key=row.key, grade=row.grade, usage=row.usage, seconds=row.seconds)
    _add_grading(run, file, scope)
    return run


def _imported_row(run: LoggedRun, file: Path, number: int, scope: Scope) -> RunRow:
    item = scope.item(file, number)
    return RunRow(
        item.key,
        run.task or item.name + run.place.removeprefix(str(file)),
        title_of(scope.clean(run.issue)),
        grade=_GRADES[run.resolved],
        harness=run.format,
        model=run.model,
        repo=run.repo,
        steps=len(run.steps),
    )
