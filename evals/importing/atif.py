"""Harbor's Agent Trajectory Interchange Format, read and written."""

from importlib.metadata import version

from ctxagent.evals.importing.chat import answer, call_of, joined, text_of, with_exit_code
from ctxagent.evals.importing.record import Action, Json, LoggedRun, LoggedStep
from ctxagent.store.records import is_newer
from ctxagent.store.trajectory import CheckedCitation

SCHEMA_VERSION = "ATIF-v1.8"
EXTRA_VERSION = 1


def is_atif(fields: Json) -> bool:
    return str(fields.get("schema_version")).startswith("ATIF-v1.")


def read_atif(fields: Json) -> LoggedRun:
    """Read a run without its sub-agents. The parent's observations hold what it learned from them."""
    agent, extra = fields["agent"], fields.get("extra") or {}
    if str(extra.get("exported_by")).startswith("ctxagent") and is_newer(extra):
        raise ValueError("a later release of ctxagent wrote it")
    run = LoggedRun("atif", [], model=text_of(agent.get("model_name")), tools=agent.get("tool_definitions") or [])
    for step in fields["steps"]:
        text = text_of(step.get("message"))
        if step["source"] == "agent":
            run.steps.append(_read_step(step, text))
        elif run.steps:
            run.steps[-1].note = joined(run.steps[-1].note, text)
        elif step["source"] == "system":
            run.system = joined(run.system, text)
        else:
            run.prompt = joined(run.prompt, text)
    run.issue, run.patch = text_of(extra.get("issue")), text_of(extra.get("patch"))
    run.task, run.repo, run.commit = (text_of(extra.get(name)) for name in ("instance_id", "repo", "base_commit"))
    run.resolved = extra["reward"] >= 1 if isinstance(extra.get("reward"), int | float) else None
    return run


def _read_step(fields: Json, text: str) -> LoggedStep:
    step = LoggedStep(text, reasoning=text_of(fields.get("reasoning_content")))
    step.written = text_of((fields.get("extra") or {}).get("written"))
    for call in fields.get("tool_calls") or []:
        action = call_of(call["function_name"], call.get("arguments"), call["tool_call_id"])
        extra = call.get("extra") or {}
        action.citations = [CheckedCitation.model_validate(citation) for citation in extra.get("citations", [])]
        action.edits = bool(extra.get("edits"))
        step.actions.append(action)
    for result in (fields.get("observation") or {}).get("results", []):
        answer(step, with_exit_code(text_of(result.get("content")), result), result.get("source_call_id") or "")
    return step


def to_atif(run: LoggedRun) -> Json:
    """Write a run. The format rejects unknown keys, so the patch, the reward and citations go in `extra`."""
    steps: list[Json] = [{"source": "system", "message": run.system}] if run.system else []
    steps += [{"source": "user", "message": run.prompt}] if run.prompt else []
    for number, step in enumerate(run.steps, 1):
        steps.append(_write_step(step, number))
        steps += [{"source": "user", "message": step.note}] if step.note else []
    agent = {"name": run.format, "version": "unknown", "model_name": run.model, "tool_definitions": run.tools}
    extra = {"issue": run.issue, "patch": run.patch, "instance_id": run.task, "repo": run.repo}
    extra |= {"base_commit": run.commit, "exported_by": f"ctxagent {version('ctxagent')}"}
    reward = {} if run.resolved is None else {"reward": float(run.resolved)}
    return {
        "schema_version": SCHEMA_VERSION,
        "session_id": run.digest,
        "agent": _filled(agent),
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        "extra": {"version": EXTRA_VERSION, **_filled(extra), **reward, "evaluation": run.evaluation},
    }


def _write_step(step: LoggedStep, number: int) -> Json:
    named = [(action.id or f"call-{number}-{index}", action) for index, action in enumerate(step.actions, 1)]
    results = [{"source_call_id": name, "content": a.output} for name, a in named if a.output is not None]
    optional = {
        "reasoning_content": step.reasoning,
        "tool_calls": [_write_call(name, action) for name, action in named],
        "observation": _filled({"results": results}),
        "extra": _filled({"written": step.written}),
    }
    return {"source": "agent", "message": step.text, **_filled(optional)}


def _write_call(name: str, action: Action) -> Json:
    citations = [citation.model_dump(mode="json", exclude_none=True) for citation in action.citations]
    extra = _filled({"extra": _filled({"citations": citations, "edits": action.edits})})
    return {"tool_call_id": name, "function_name": action.tool, "arguments": action.arguments, **extra}


def _filled(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}
