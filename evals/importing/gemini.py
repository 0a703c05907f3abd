"""Gemini CLI's `session-*.jsonl`, and the `session-*.json` of earlier releases."""

import re
from collections.abc import Iterable

from ctxagent.agent.hooks.turns import FEEDBACK_OPENING
from ctxagent.common.digests import digest
from ctxagent.evals.importing.chat import call_of, text_of
from ctxagent.evals.importing.record import Json, LoggedRun
from ctxagent.evals.importing.session import SessionRun

_NOT_THE_USERS = ("<session_context>", "<hook_context>", "<state_snapshot>", FEEDBACK_OPENING)


def is_gemini(fields: Json) -> bool:
    return "sessionId" in fields and "projectHash" in fields


def read_gemini(records: Iterable[Json]) -> LoggedRun:
    """Read each message as it was last written. Later records that shorten or rewind the history undo no event."""
    project_hash, messages = "", dict[str, Json]()
    for record in records:
        project_hash = project_hash or text_of(record.get("projectHash"))
        if "id" in record and "type" in record:
            messages[record["id"]] = record
        for message in record.get("messages") or []:
            messages.setdefault(message["id"], message)
    session = SessionRun("gemini-cli", ("replace", "write_file"))
    calls = [call for message in messages.values() for call in message.get("toolCalls") or []]
    session.folder = _project_folder(project_hash, calls)
    for message in messages.values():
        content = message.get("content")
        text = text_of([content] if isinstance(content, dict) else content)
        if message["type"] == "gemini":
            _add_step(session, message, text)
        elif message["type"] == "user":
            session.tell(text)
            session.request("" if text.lstrip().startswith(_NOT_THE_USERS) else text)
    return session.finish()


def _add_step(session: SessionRun, message: Json, text: str) -> None:
    step = session.begin_step()
    thoughts = (f"{each.get('subject', '')}: {each.get('description', '')}" for each in message.get("thoughts") or [])
    step.text, step.reasoning = text, "\n".join(thought.removeprefix(": ") for thought in thoughts)
    session.run.model = text_of(message.get("model")) or session.run.model
    for call in message.get("toolCalls") or []:
        session.call(action := call_of(call["name"], call.get("args"), call.get("id")))
        if result := call.get("result"):
            action.output = text_of([_reply(part) for part in (result if isinstance(result, list) else [result])])
        shown = call.get("resultDisplay")
        if call.get("status") == "success" and isinstance(shown, dict) and "newContent" in shown:
            before = None if shown.get("isNewFile", not shown.get("originalContent")) else shown["originalContent"]
            session.file(_edited_path(call)).rewrite(before, shown["newContent"])


def _reply(part: Json | str) -> object:
    if isinstance(part, str) or "functionResponse" not in part:
        return part
    response = part["functionResponse"].get("response") or {}
    return text_of(response.get("output") or response.get("error"))


def _edited_path(call: Json) -> str:
    shown = call.get("resultDisplay")
    return text_of((isinstance(shown, dict) and shown.get("filePath")) or (call.get("args") or {}).get("file_path"))


def _project_folder(project_hash: str, calls: list[Json]) -> str:
    """The log holds only the SHA-256 of the folder's path, which is the start of some path in a call or its reply."""
    for call in calls:
        for path in re.findall(r"(?:[A-Za-z]:\\|/)[^\n\"]{1,1000}", f"{_edited_path(call)}\n{_first_reply(call)}"):
            for end in (found.start() for found in re.finditer(r"[/\\]", path)):
                if digest(path[:end].encode(errors="replace")) == project_hash:
                    return str(path[:end])
    return ""


def _first_reply(call: Json) -> str:
    result = call.get("result")
    return text_of([_reply(result[0])])[:1000] if result and isinstance(result, list) else ""
