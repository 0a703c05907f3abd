"""OpenHands: the events of versions before 1, its evaluation rows, and the events of its SDK."""

from ctxagent.evals.importing.chat import answer, call_of, joined, step_of, text_of, with_exit_code
from ctxagent.evals.importing.record import Action, Json, LoggedRun, LoggedStep


def is_event(fields: Json) -> bool:
    if "source" not in fields or "id" not in fields:
        return False
    return "action" in fields or "observation" in fields or str(fields.get("kind")).endswith("Event")


def is_evaluation_row(fields: Json) -> bool:
    return "history" in fields and "test_result" in fields


def read_evaluation_row(fields: Json) -> LoggedRun:
    run = read_events(fields["history"] or [])
    instance, metadata = fields.get("instance") or {}, fields.get("metadata") or {}
    run.patch = text_of((fields["test_result"] or {}).get("git_patch"))
    run.issue = text_of(instance.get("problem_statement"))
    run.repo, run.commit = text_of(instance.get("repo")), text_of(instance.get("base_commit"))
    run.model = text_of((metadata.get("llm_config") or metadata.get("llm") or {}).get("model"))
    return run


def read_events(events: list[Json]) -> LoggedRun:
    run, last_response = LoggedRun("openhands", []), None
    for event in events:
        if "kind" in event:
            _add_sdk_event(run, event, continues=last_response == event.get("llm_response_id", ""))
            last_response = event.get("llm_response_id") or last_response
        else:
            _add_old_event(run, event)
    return run


def _add_sdk_event(run: LoggedRun, event: Json, *, continues: bool) -> None:
    """Add an event to the run. Parallel calls are separate events that share a response id."""
    kind = event["kind"]
    if kind == "SystemPromptEvent":
        run.system = text_of([event["system_prompt"]])
    elif kind == "MessageEvent":
        _add_message(run, event["source"], text_of(event["llm_message"]["content"]))
    elif kind == "ActionEvent":
        if not continues:
            prose = text_of(event.get("thought")).rpartition("</think>")[2].strip()
            run.steps.append(LoggedStep(prose, reasoning=text_of(event.get("reasoning_content"))))
        call = event["tool_call"]
        arguments = call.get("function", call)["arguments"]
        run.steps[-1].actions.append(call_of(event["tool_name"], arguments, event["tool_call_id"]))
    elif "tool_call_id" in event and run.steps:
        observation = event.get("observation") or {}
        said = observation.get("content") or observation.get("output")  # Early releases call it `output`.
        said = said or event.get("error") or event.get("rejection_reason")
        answer(run.steps[-1], _as_shown(text_of(said), observation), event["tool_call_id"])


def _add_old_event(run: LoggedRun, event: Json) -> None:
    action, arguments, call = event.get("action"), event.get("args") or {}, event.get("tool_call_metadata")
    if action == "system":
        run.system, run.tools = text_of(arguments.get("content")), arguments.get("tools") or []
    elif action == "message":
        _add_message(run, event["source"], text_of(arguments.get("content")))
    elif action and call:
        step = step_of(call["model_response"]["choices"][0]["message"])
        # Each of several parallel calls carries the whole response.
        if not run.steps or call["tool_call_id"] not in [a.id for a in run.steps[-1].actions if a.output is None]:
            run.steps.append(step)
    elif action and event["source"] == "agent":
        given = {name: value for name, value in arguments.items() if name != "thought"}
        run.steps.append(LoggedStep(text_of(arguments.get("thought")), [Action(text_of(action), given)]))
    elif event.get("observation") not in (None, "null", "recall", "agent_state_changed") and run.steps:
        shown = _as_shown(text_of(event.get("content")), event.get("extras") or {})
        answer(run.steps[-1], shown, (call or {}).get("tool_call_id", ""))


def _as_shown(text: str, fields: Json) -> str:
    """Add to a command's bare output how it ended, as the model saw it: its exit code, or a timeout."""
    metadata = fields.get("metadata") or {}
    prefix, suffix = text_of(metadata.get("prefix")), text_of(metadata.get("suffix"))
    return with_exit_code(prefix + text.removeprefix(prefix).removesuffix(suffix) + suffix, fields)


def _add_message(run: LoggedRun, source: str, text: str) -> None:
    if source == "agent":
        run.steps.append(LoggedStep(text))
    elif run.steps:
        run.steps[-1].note = joined(run.steps[-1].note, text)
    else:
        run.prompt = joined(run.prompt, text)
