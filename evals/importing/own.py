"""Our own `trajectory.jsonl`, with the `patch.diff` beside it."""

from pathlib import Path

from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.agent.tools.specs import tool_specs
from ctxagent.common.errors import InputError
from ctxagent.common.text import without_credentials
from ctxagent.evals.importing.chat import call_of
from ctxagent.evals.importing.record import Json, LoggedRun, LoggedStep
from ctxagent.store.trajectory import Step
from ctxagent.store.trajectory_file import read_trajectory


def is_own(fields: Json) -> bool:
    return fields.get("type") == "start" and "ctxagent" in fields


def read_own(file: Path) -> LoggedRun:
    trajectory = read_trajectory(file)
    if trajectory.end is None:
        raise InputError("the run has not ended: it was cut off, or is still going")
    start, patch = trajectory.start, file.with_name(PATCH_NAME)
    run = LoggedRun("ctxagent", [_step(step) for step in trajectory.steps], issue=start.issue)
    run.repo, run.commit = without_credentials(start.repo), start.commit or start.tree
    run.patch = patch.read_bytes().decode(errors="replace") if patch.is_file() else ""
    run.is_later_round = start.revision is not None
    if briefing := trajectory.briefing:
        run.system, run.prompt, run.model = briefing.system_prompt, briefing.task_prompt, briefing.model
        agent = briefing.config.get("agent", {})
        is_format_1, is_bare = briefing.output_limit is None, agent.get("prompt") == "bare"
        for spec in tool_specs(
            evidence=briefing.evidence != "off",
            bash_only=agent.get("tools") == "bash",
            proof=agent.get("kind", "fix") == "fix",
            basic=is_format_1 or is_bare,
            terse=is_bare and not is_format_1,
        ):
            function = {"name": spec.name, "description": spec.description, "parameters": spec.schema}
            run.tools.append({"type": "function", "function": function})
    return run


def _step(step: Step) -> LoggedStep:
    """Convert a step. Each call, written as text or not, takes its reply's id, which is what citations name."""
    turn = step.turn
    prose = turn.text.partition("<action>")[0].strip() if turn.form == "text" and turn.calls else turn.text
    actions = [call_of(call.name, call.arguments, call.id) for call in turn.calls]
    for action, reply in zip(actions, step.replies, strict=False):
        action.id, action.output, action.citations = reply.id, reply.text, reply.citations
        action.edits = any(change.role == "patch" for change in reply.changes)
    return LoggedStep(prose, actions, step.note or "")
