"""Claude Code's transcripts."""

import re
from collections.abc import Iterable

from ctxagent.evals.importing.chat import call_of, joined, text_of
from ctxagent.evals.importing.record import Json, LoggedRun
from ctxagent.evals.importing.session import SessionRun

_NOT_THE_USERS = re.compile(
    r"\s*(?:<(?:command-|local-command-|bash-|ide_|system-reminder|task-notification)|\[Request interrupted"
    r"|Stop hook feedback:)"
)
_COMMAND_ARGUMENTS = re.compile(r"<command-args>(.*)</command-args>", re.DOTALL)


def is_claude(fields: Json) -> bool:
    return "type" in fields and not {"sessionId", "leafUuid", "isSnapshotUpdate"}.isdisjoint(fields)


def read_claude(events: Iterable[Json]) -> LoggedRun:
    """Read a session, or a sub-agent's own file. Of a sub-agent within a session, only the edits are taken."""
    session = SessionRun("claude-code", ("Edit", "MultiEdit", "Write"))
    seen, is_sub_agent, last_response = set[str](), None, None
    for event in events:
        kind, attachment = event.get("type"), event.get("attachment") or {}
        if kind == "attachment" and attachment.get("type") == "queued_command":  # Typed while the model was at work.
            _add_words(session, [attachment.get("prompt")], is_the_users=True)
        if kind not in ("user", "assistant") or event["uuid"] in seen:
            continue
        seen.add(event["uuid"])
        session.folder = session.folder or text_of(event.get("cwd"))
        is_sub_agent = bool(event.get("isSidechain")) if is_sub_agent is None else is_sub_agent
        if isinstance(result := event.get("toolUseResult"), dict) and "structuredPatch" in result:
            _add_edit(session, result)
        if bool(event.get("isSidechain")) != is_sub_agent:
            continue
        message = event["message"]
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if kind == "user":
            for block in (block for block in blocks if block["type"] == "tool_result"):
                session.reply(block["tool_use_id"], text_of(block.get("content")))
            _add_words(session, blocks, is_the_users=not event.get("isMeta") and not event.get("isCompactSummary"))
        elif message.get("model") == "<synthetic>":  # The program's own words, such as an error of the API.
            session.tell(text_of(blocks))
        else:
            if not message.get("id") or message["id"] != last_response:  # Each block of a response has its own row.
                session.begin_step()
            last_response, session.run.model = message.get("id"), text_of(message.get("model"))
            _add_blocks(session, blocks)
    return session.finish()


def _add_words(session: SessionRun, blocks: list[object], *, is_the_users: bool) -> None:
    for text in filter(None, (text_of([block]) for block in blocks)):
        session.tell(text)
        if is_the_users and not _NOT_THE_USERS.match(text):
            session.request(text)
        elif is_the_users and (command := _COMMAND_ARGUMENTS.search(text)):
            session.request(command[1])


def _add_blocks(session: SessionRun, blocks: list[Json]) -> None:
    step = session.run.steps[-1]
    for block in blocks:
        if block["type"] == "tool_use":
            session.call(call_of(block["name"], block.get("input"), block["id"]))
        step.text = joined(step.text, text_of(block.get("text")))
        step.reasoning = joined(step.reasoning, text_of(block.get("thinking")))


def _add_edit(session: SessionRun, result: Json) -> None:
    """Prefer the file's whole text, since the logged hunks have spaces in the place of tabs."""
    file, before = session.file(result["filePath"]), result.get("originalFile")
    if result.get("type") == "create":
        file.rewrite(None, result["content"])
    elif before is not None and "content" in result:
        file.rewrite(before, result["content"])
    elif before is not None and (old := result.get("oldString")) is not None and old in before:
        new = result["newString"]
        old += "\n" if not new and not old.endswith("\n") and f"{old}\n" in before else ""  # As its editor does.
        file.rewrite(before or None, before.replace(old, new, -1 if result.get("replaceAll") else 1))
    else:
        file.apply([(hunk["oldStart"], hunk["lines"]) for hunk in result["structuredPatch"]])
