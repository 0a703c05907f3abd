"""One of our own runs, with its other attempts and earlier tries."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ctxagent.agent.history import image_ids
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.evals.browsing.evidence import Locator
from ctxagent.evals.browsing.rows import outcome_beside, own_row
from ctxagent.evals.browsing.scope import UNREADABLE, Scope, describe
from ctxagent.evals.importing.chat import call_of
from ctxagent.store.contest import CONTEST_NAME, read_contest
from ctxagent.store.run_view import Call, Relative, RunView, StepView
from ctxagent.store.trajectory import Briefing, Fold, Proof, Reply, Start, Step, ToolCall
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, Trajectory, read_trajectory

_TEST_OUTPUT_NAME = "test_output.txt"
_TEST_OUTPUT_BYTES = 20_000


def own_run(file: Path, scope: Scope) -> RunView:
    """A damaged trajectory is named in the row's `problem`, and leaves the patch and the grade to be seen."""
    run = RunView(own_row(file, scope), str(file.parent if file.name == TRAJECTORY_NAME else file))
    try:
        trajectory = read_trajectory(file) if scope.has_file(file) else None
    except UNREADABLE as error:
        trajectory, run.row = None, replace(run.row, status="damaged", problem=describe(error))
    if trajectory:
        _fill(run, trajectory, _patch_beside(file, scope), scope)
    else:
        run.hunks = Locator([], scope).hunks(_patch_beside(file, scope), [])
    with contextlib.suppress(*UNREADABLE):  # The row has said what is wrong.
        add_grading(run, file, scope)
    if file.name == TRAJECTORY_NAME:
        run.relatives = list(_relatives(file.parent, scope))
        with contextlib.suppress(*UNREADABLE):
            run.contest = read_contest(file.parent) if scope.has_file(file.with_name(CONTEST_NAME)) else None
    return run


def relative_files(folder: Path) -> Iterator[tuple[Literal["attempt", "earlier"], int, Path]]:
    for kind in ("attempt", "earlier"):
        numbers = (path.name.removeprefix(f"{kind}-") for path in folder.glob(f"{kind}-[0-9]*"))
        for number in sorted(int(number) for number in numbers if number.isdecimal()):
            yield kind, number, folder / f"{kind}-{number}" / TRAJECTORY_NAME


def add_grading(run: RunView, file: Path, scope: Scope) -> None:
    if outcome := outcome_beside(file, scope):
        run.notes += [scope.clean(outcome.detail)] if outcome.detail else []
        if scope.has_file(log := file.with_name(_TEST_OUTPUT_NAME)):
            with log.open("rb") as opened:
                cut = opened.seek(max(0, os.path.getsize(log) - _TEST_OUTPUT_BYTES))
                text = opened.read().decode(errors="replace")
            run.test_output = scope.clean("…\n" + text.partition("\n")[2] if cut else text)


def shown_arguments(arguments: Mapping[str, Any], scope: Scope) -> dict[str, str]:
    given = {name: value for name, value in arguments.items() if value is not None}
    return {name: scope.clean(value if isinstance(value, str) else json.dumps(value)) for name, value in given.items()}


def _fill(run: RunView, trajectory: Trajectory, patch: bytes, scope: Scope) -> None:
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
    locator = Locator([*run.issue, *run.calls], scope)
    is_altered = end and end.patch_sha256 not in (None, hashlib.sha256(patch).hexdigest())
    run.hunks = locator.hunks(patch, end.evidence if end and not is_altered else [])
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


def _issue(start: Start, scope: Scope) -> list[Call]:
    text = scope.clean(start.issue)
    sources = {"issue": Call("issue", "issue", text=text, output=(0, len(text)))}
    for name, image in zip(image_ids(len(start.images)), start.images, strict=True):
        sources.setdefault(name, Call(name, "issue")).image = image
    return list(sources.values())


def _step(step: Step, scope: Scope) -> StepView:
    turn = step.turn
    prose = turn.text.partition("<action>")[0] if turn.form == "text" and turn.calls else turn.text
    calls = [*turn.calls, *[None] * len(step.replies)]
    shown = [_call(call, reply, scope) for call, reply in zip(calls, step.replies, strict=False)]
    reasoning = next(filter(None, map((turn.native or {}).get, ("reasoning_content", "reasoning"))), "")
    notes = ["The model's turn was cut short."] * turn.cut_short + [scope.clean(step.note or "")] * bool(step.note)
    return StepView(scope.clean(prose.strip()), shown, scope.clean(str(reasoning)), notes)


def _call(call: ToolCall | None, reply: Reply, scope: Scope) -> Call:
    """The text is cleaned in parts, so that the citable span stays right."""
    start, end = reply.output
    before, output, after = map(scope.clean, (reply.text[:start], reply.text[start:end], reply.text[end:]))
    return Call(
        reply.id,
        reply.tool,
        shown_arguments(call_of(call.name, call.arguments, call.id).arguments if call else {}, scope),
        before + output + after,
        (len(before), len(before) + len(output)),
        reply.image,
        reply.exit_code,
        findings=[each.model_copy(update={"message": scope.clean(each.message)}) for each in reply.findings],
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
    runs = {"before": proof.before, "after": proof.after}
    runs = {name: run and run.model_copy(update={"output": scope.clean(run.output)}) for name, run in runs.items()}
    return proof.model_copy(update={"command": scope.clean(proof.command), "reason": scope.clean(proof.reason), **runs})


def _relatives(folder: Path, scope: Scope) -> Iterator[Relative]:
    for kind, number, file in relative_files(folder):
        if scope.holds(file):
            yield Relative(kind, number, own_row(file, scope), Locator([], scope).hunks(_patch_beside(file, scope), []))


def _patch_beside(file: Path, scope: Scope) -> bytes:
    path = file.with_name(PATCH_NAME)
    return path.read_bytes() if scope.has_file(path) else b""
