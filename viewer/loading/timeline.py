"""A trajectory's issue, steps and calls, as a page shows them."""

import json
from collections.abc import Mapping
from typing import Any

from ctxagent.agent.history import image_ids
from ctxagent.common.records import updated
from ctxagent.evals.importing.chat import call_of
from ctxagent.store.trajectory import Briefing, Fold, Reply, Start, Step, ToolCall
from ctxagent.store.trajectory_file import Trajectory
from ctxagent.viewer.loading.scope import Scope
from ctxagent.viewer.records import CallView, StepView


def text_source(name: str, text: str, tool: str = "issue") -> CallView:
    """Make a source of a text that was in the prompt, and is redacted already."""
    return CallView(name, tool, text=text, output=(0, len(text)))


def steps_of(trajectory: Trajectory, scope: Scope) -> list[StepView]:
    steps: list[StepView] = []
    for event in trajectory.events:
        if isinstance(event, Step):
            steps.append(_step(event, scope))
        elif steps:
            steps[-1].notes.append(_interlude(event))
    folded = {name for event in trajectory.events if isinstance(event, Fold) for name in event.folded}
    for call in (call for step in steps for call in step.calls):
        call.folded = call.id in folded
    return steps


def issue_of(start: Start, scope: Scope) -> list[CallView]:
    sources = {"issue": text_source("issue", scope.clean(start.issue))}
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
        shown_arguments(call_of(call.name, call.arguments, call.id).arguments if call else {}, scope),
        before + output + after,
        (len(before), len(before) + len(output)),
        reply.image,
        reply.exit_code,
        findings=[updated(each, message=scope.clean(each.message)) for each in reply.findings],
        undone=reply.undone,
        changed=[change.path for change in reply.changes if change.role == "patch"],
        proof_holds=reply.proof.proven if reply.proof else None,
        seconds=reply.seconds,
    )


def _interlude(event: Briefing | Fold) -> str:
    if isinstance(event, Briefing):
        return f"The run was resumed, with {event.model}."
    return f"To make room, {len(event.folded)} replies were folded away and {len(event.dropped)} steps dropped."


def shown_arguments(arguments: Mapping[str, Any], scope: Scope) -> dict[str, str]:
    given = {name: value for name, value in arguments.items() if value is not None}
    return {name: scope.clean(value if isinstance(value, str) else json.dumps(value)) for name, value in given.items()}
