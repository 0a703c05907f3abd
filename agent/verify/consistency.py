"""Checks of a record against itself, which need neither the repository nor a sandbox."""

from collections.abc import Iterator
from typing import Any

from ctxagent.agent.episode import budget_spent
from ctxagent.agent.gate.change_records import files_left_out
from ctxagent.agent.policies.text_form import is_still_thinking, parse_calls
from ctxagent.agent.policies.tool_form import read_calls
from ctxagent.agent.verify.comparing import same_usage
from ctxagent.agent.verify.record import StoredRun
from ctxagent.agent.verify.report import Remark
from ctxagent.common.records import updated
from ctxagent.models.chat import call_of
from ctxagent.store.trajectory import Fold, Step, Turn, Usage


def impossibility(run: StoredRun) -> str | None:
    """What the record holds that no run writes, and that keeps it from being followed."""
    if not run.start.issue.strip():
        return "The issue is empty, and no run begins without one."
    if run.start.revision and not (run.start.revision.request.strip() and run.sessions[0].briefing.output_limit):
        return "The request is empty, or the run is older than rounds are."
    if len({session.briefing.evidence for session in run.sessions}) > 1:
        return "The gate's mode changes midway."
    if any(reply.final for reply in run.replies[:-1]):
        return "Calls follow the submission that ended the run."
    known: set[str] = set()
    steps, has_ended = 0, False
    for event in (event for session in run.sessions for event in session.events):
        if has_ended:
            return "Records follow the submission that ended the run."
        if isinstance(event, Fold):
            if not known.issuperset(event.folded):
                return "A fold names a reply that had not been given."
            continue
        steps, has_ended = steps + 1, any(reply.final for reply in event.replies)
        if len(event.replies) > len(event.turn.calls):
            return f"Step {steps} has more replies than calls."
        if len(event.replies) < len(event.turn.calls) and not has_ended:
            return f"Step {steps} has calls with no reply."
        for reply in event.replies:
            if reply.id != f"o{len(known) + 1}":
                return f"The replies are out of order from o{len(known) + 1} on, or some were removed."
            known.add(reply.id)
        if event.number != steps:
            return f"The steps are out of order from step {steps} on, or some were removed."
    return None


def inconsistencies(run: StoredRun) -> Iterator[Remark]:
    """Where one part of the record belies another."""
    for where, message in (*_of_turns(run), *_of_settings(run), *_of_the_end(run)):
        yield Remark(kind="contradicted", where=where, message=message)


def _of_turns(run: StoredRun) -> Iterator[tuple[str, str]]:
    for step in run.steps:
        turn, where = step.turn, f"step {step.number}"
        only_thought = not turn.calls and is_still_thinking(turn.text)
        if turn.form == "text" and turn.calls != parse_calls(turn.text) and not only_thought:
            yield where, "The model's text does not hold the recorded call."
        if turn.native is not None and not _agrees_with_native(turn, turn.native):
            yield where, "The model's text or calls are not those of the server's message, which is stored with them."


def _agrees_with_native(turn: Turn, native: dict[str, Any]) -> bool:
    """Whether the turn's text and calls are in the message as the server gave it, in any API's form."""
    try:
        items = native.get("output", [])
        content = native.get("content_blocks", native.get("content")) or native.get("refusal") or ""
        content = content or [part for item in items if item["type"] == "message" for part in item["content"]]
        text = content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
        calls = [call.get("function") or {} for call in native.get("tool_calls") or []]
        calls += [each for each in native.get("content_blocks", items) if each["type"] in ("tool_use", "function_call")]
        given = [call_of(None, call.get("name"), call.get("input", call.get("arguments"))) for call in calls]
    except (AttributeError, KeyError, TypeError):
        return False
    if turn.form == "text":
        return text == turn.text
    recorded = (turn.text, [updated(call, id="") for call in turn.calls])
    return recorded == (text, given) or (not given and recorded == read_calls(text))


def _of_settings(run: StoredRun) -> Iterator[tuple[str, str]]:
    first = run.sessions[0].briefing
    spent = (first.spent or Usage()) if first.tries > 1 else Usage()
    for session in run.sessions:
        briefing, agent = session.briefing, session.recorded
        steps = [event for event in session.events if isinstance(event, Step)]
        if briefing.evidence != agent.evidence:
            yield "settings", f"The gate's mode is given as both `{briefing.evidence}` and `{agent.evidence}`."
        if briefing.tries != first.tries or not 1 <= first.tries <= run.sessions[0].recorded.tries:
            yield "settings", f"The run's settings do not allow a try number {briefing.tries}."
        if steps and steps[-1].number > agent.max_steps:
            yield "settings", f"The run went on past its limit of {agent.max_steps} steps."
        if briefing.spent and not same_usage(briefing.spent, spent):
            yield "usage", "The usage that a briefing starts from is not the sum of the steps before it."
        spent = sum((step.turn.usage for step in steps), spent)


def _of_the_end(run: StoredRun) -> Iterator[tuple[str, str]]:
    end, agent = run.end, run.sessions[-1].recorded
    if end.left_out != files_left_out(run.replies):
        yield "end", "The steps do not bear out the end record's `left_out`."
    has_submitted = any(reply.final for reply in run.replies)
    # The attempts of a best-of run share a budget, so one of them can stop before it has spent that alone.
    budget = agent.max_tokens if end.stop_reason == "tokens" else agent.max_cost
    is_spent = bool(budget) and (agent.best_of > 1 or budget_spent(agent, end.usage) == end.stop_reason)
    is_possible = {
        "submitted": has_submitted,
        "steps": not has_submitted and len(run.steps) >= agent.max_steps - 1,
        "tokens": not has_submitted and is_spent,
        "cost": not has_submitted and is_spent,
        "interrupted": True,
        "error": True,
    }.get(end.stop_reason, not has_submitted)
    if not is_possible or bool(end.error) != (end.stop_reason == "error"):
        yield "end", f"The steps do not bear out that the run stopped for the reason `{end.stop_reason}`."
