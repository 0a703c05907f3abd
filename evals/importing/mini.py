"""mini-swe-agent's `.traj.json`, versions 1 and 2."""

from collections.abc import Iterator

from ctxagent.evals.importing.chat import from_messages, text_of
from ctxagent.evals.importing.record import Json, LoggedRun


def is_mini(fields: Json) -> bool:
    return str(fields.get("trajectory_format")).startswith("mini-swe-agent") or (
        "messages" in fields and isinstance(fields.get("info"), dict) and "submission" in fields["info"]
    )


def read_mini(fields: Json) -> LoggedRun:
    # Version 2 calls its format 1.1.
    is_first = fields.get("trajectory_format") in (None, "mini-swe-agent-1")
    run = from_messages("mini-swe-agent-1" if is_first else "mini-swe-agent-2", _as_sent(fields["messages"]))
    info = fields.get("info") or {}
    if info.get("exit_status") == "Submitted":  # Otherwise version 1 puts the error's text here.
        run.patch = text_of(info.get("submission"))
    run.model = text_of(((info.get("config") or {}).get("model") or {}).get("model_name"))
    return run


def _as_sent(messages: list[Json]) -> Iterator[Json]:
    """Yield the messages with the malformed turns, which version 2 keeps only inside the next complaint."""
    for message in messages:
        extra = message.get("extra") or {}
        if extra.get("interrupt_type") == "FormatError" and isinstance(extra.get("response"), dict):
            yield from (choice["message"] for choice in extra["response"].get("choices", [])[:1])
        if message["role"] != "exit":
            yield message
