"""Codex's `rollout-*.jsonl`."""

import json
import re
import shlex
from collections.abc import Iterable

from ctxagent.common.diffs import read_hunks
from ctxagent.evals.importing.chat import call_of, joined, text_of, with_exit_code
from ctxagent.evals.importing.record import Action, Json, LoggedRun, LoggedStep
from ctxagent.evals.importing.session import SessionRun

_FILE_IN_PATCH = re.compile(r"(?m)^\*\*\* (Add|Update|Delete) File: (.+)\n(?:\*\*\* Move to: (.+)\n)?")
_PATCH_APPLIED = "Success. Updated the following files:"


def is_codex(fields: Json) -> bool:
    return fields.get("type") == "session_meta" and "payload" in fields


def read_codex(events: Iterable[Json]) -> LoggedRun:
    session, reported = SessionRun("codex", ("apply_patch",)), set[str]()
    run = session.run
    for event in events:
        kind, payload = event.get("type"), event.get("payload") or {}
        if kind == "session_meta" and not session.folder:  # A fork repeats its parent's.
            git, instructions = payload.get("git") or {}, payload.get("base_instructions")
            session.folder, run.commit = text_of(payload.get("cwd")), text_of(git.get("commit_hash"))
            run.repo = re.split("[/:]", text_of(git.get("repository_url")).rstrip("/"))[-1].removesuffix(".git")
            run.system = text_of([instructions])
        elif kind == "turn_context":
            run.model = text_of(payload.get("model")) or run.model
        elif kind == "response_item":
            _add_item(session, payload, reported)
        elif kind == "event_msg":
            item = payload.get("item") or {} if payload.get("type") == "item_completed" else payload
            if item.get("type") in ("UserMessage", "user_message"):
                session.request(text_of(item.get("content") or item.get("message")))
            elif item.get("type") in ("FileChange", "patch_apply_end"):
                reported.add(text_of(item.get("call_id") or item.get("id")))
                if item.get("status") == "completed" or item.get("success"):
                    _add_changes(session, item["changes"])
    return session.finish()


def _add_item(session: SessionRun, item: Json, reported: set[str]) -> None:
    """Add an item of the Responses API. `reported` holds the calls whose edits an event has given."""
    kind, role, text = text_of(item.get("type")), item.get("role"), text_of(item.get("content"))
    if kind == "message" and role == "assistant":
        step = _current_step(session)
        step.text = joined(step.text, text)
    elif kind == "message" and role != "user" and not session.run.steps:
        session.run.system = joined(session.run.system, text)
    elif kind == "message":
        session.tell(text)
    elif kind == "reasoning":
        step = _current_step(session)
        step.reasoning = joined(step.reasoning, text or text_of(item.get("summary")))
    elif kind.endswith("_call"):
        _current_step(session)
        session.call(_action(item))
    elif kind.endswith("_output"):
        action = session.reply(text_of(item.get("call_id")), _output(item.get("output")))
        if action and action.id not in reported and _PATCH_APPLIED in (action.output or ""):
            _add_written_patch(session, action.typed)


def _current_step(session: SessionRun) -> LoggedStep:
    """A turn of the model is all its items up to the next reply or message."""
    steps = session.run.steps
    if not steps or steps[-1].note or any(action.output is not None for action in steps[-1].actions):
        return session.begin_step()
    return steps[-1]


def _action(item: Json) -> Action:
    arguments = {"input": item["input"]} if "input" in item else item.get("arguments") or item.get("action")
    action = call_of(item.get("name") or item["type"].removesuffix("_call"), arguments, item.get("call_id"))
    match action.arguments.get("command"):
        case ["apply_patch", str(patch)]:
            action.tool, action.arguments = "apply_patch", {"input": patch}
        case [_, "-lc" | "-c", str(script)]:
            action.arguments["command"] = script
        case [*words]:
            action.arguments["command"] = shlex.join(map(str, words))
    return action


def _output(output: object) -> str:
    """Take a reply's text. Earlier releases wrap a command's in JSON, with its exit code."""
    text = text_of(output)
    if not text.startswith('{"output":'):
        return text
    try:
        wrapped = json.loads(text)
    except ValueError:
        return text
    return with_exit_code(text_of(wrapped["output"]), wrapped)


def _add_changes(session: SessionRun, changes: Json) -> None:
    for path, change in changes.items():
        file = session.file(path, change.get("move_path"))
        if change["type"] == "add":
            file.rewrite(None, change["content"])
        elif change["type"] == "delete":
            file.rewrite(change["content"], None)
        else:
            hunks = read_hunks(f"--- a/file\n+++ b/file\n{change['unified_diff']}")
            file.apply([(hunk.old_start, hunk.lines) for hunk in hunks])


def _add_written_patch(session: SessionRun, patch: str) -> None:
    """Take the edits as the model wrote them, without line numbers. Earlier releases log nothing else of them."""
    _, *parts = _FILE_IN_PATCH.split(patch.partition("\n*** End Patch")[0] + "\n")
    for verb, path, moved_to, body in zip(parts[::4], parts[1::4], parts[2::4], parts[3::4], strict=True):
        file = session.file(path.strip(), moved_to)
        if verb == "Add":
            file.rewrite(None, re.sub(r"(?m)^\+", "", body))
        elif verb == "Delete":
            file.rewrite("", None)
        else:
            hunks = [hunk.removesuffix("\n").split("\n") for hunk in re.split(r"(?m)^@@.*\n", body) if hunk]
            file.apply([(None, [line or " " for line in lines]) for lines in hunks])
