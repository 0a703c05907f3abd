"""SWE-agent's `.traj`, and the chat rows of SWE-smith, SWE-Gym and others."""

import json
import re

from ctxagent.evals.importing.chat import from_messages, text_of
from ctxagent.evals.importing.record import Format, Json, LoggedRun
from ctxagent.store.records import is_newer

_SHOWN_DIFF = re.compile(r"<diff>\s*(diff --git .*)</diff>", re.DOTALL)


def is_swe_agent(fields: Json) -> bool:
    return "trajectory" in fields and "history" in fields


def read_swe_agent(fields: Json) -> LoggedRun:
    """Read a run from `history`, since each item of `trajectory` repeats all that came before it."""
    run = from_messages("swe-agent", (message for message in fields["history"] if not message.get("is_demo")))
    run.patch = text_of((fields.get("info") or {}).get("submission"))
    config = fields.get("replay_config") or {}
    config = json.loads(config) if isinstance(config, str) else config
    run.model = text_of(((config.get("agent") or {}).get("model") or {}).get("name"))
    commit = text_of(((config.get("env") or {}).get("repo") or {}).get("base_commit"))
    run.commit = commit if re.fullmatch(r"[0-9a-f]{7,}", commit) else ""  # It may be HEAD, or a branch.
    return run


def is_chat_row(fields: Json) -> bool:
    return "messages" in fields


def read_chat_row(fields: Json) -> LoggedRun:
    if "evaluation" in fields and is_newer(fields):  # Only our own rows have that field.
        raise ValueError("a later release of ctxagent wrote it")
    messages = fields["messages"]
    run = from_messages(_maker(fields), json.loads(messages) if isinstance(messages, str) else messages)
    result = fields.get("test_result") or {}
    run.patch = text_of(fields.get("patch") or fields.get("model_patch") or result.get("git_patch"))
    run.patch = run.patch or _diff_at_submission(run)
    run.model = text_of(fields.get("model"))
    run.tools = fields["tools"] if isinstance(fields.get("tools"), list) else []
    return run


def _maker(fields: Json) -> Format:
    if "test_result" in fields:
        return "openhands"
    return "swe-smith" if re.search(r"\.[0-9a-f]{8}\.", text_of(fields.get("instance_id"))) else "chat"


def _diff_at_submission(run: LoggedRun) -> str:
    """Find the diff that SWE-agent shows for review. It is the patch unless the editor was used again."""
    for action in reversed(run.actions):
        if shown := _SHOWN_DIFF.search(action.output or ""):
            return shown[1]
        if re.search(r"str_replace|insert|undo_edit", text_of(action.arguments.get("command"))):
            break
    return ""
