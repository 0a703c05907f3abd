"""Copies of a stored run that may be published. A patch is copied exactly, or withheld."""

import json
from pathlib import Path
from typing import Any

from ctxagent.common.files import make_private_folder, write_atomically
from ctxagent.common.log import LOG_NAME
from ctxagent.common.redaction.redactor import Redactor

Json = dict[str, Any]


def redacted_record(record: Json, redactor: Redactor) -> Json:
    """Hide the secrets in one line of a trajectory. Images stay as they are, since they cannot be redacted."""
    return {redactor.for_publishing(key): _redacted(key, value, redactor) for key, value in record.items()}


def copy_for_publishing(run: Path, target: Path, redactor: Redactor) -> list[str]:
    """Copy a run's folder without its secrets, and say what differs. A file that holds none is copied byte for byte.

    The debug log stays behind: it describes this machine, and may show lines of a patch that is withheld.
    """
    notes = []
    for file in sorted(path for path in run.rglob("*") if path.is_file() and not path.is_symlink()):
        if file.name == LOG_NAME:
            continue
        name, data = file.relative_to(run), file.read_bytes()
        if file.suffix == ".diff":
            if problem := why_withheld(data, redactor):
                notes.append(f"{name}: {problem}")
                continue
        elif (copy := _redacted_file(data, file.suffix, redactor)) != data:
            notes.append(f"{name}: Secrets were replaced by [redacted].")
            data = copy
        write_atomically(make_private_folder((target / name).parent) / name.name, data)
    return notes


def why_withheld(patch: bytes, redactor: Redactor) -> str | None:
    """Why a patch cannot be published, or None if it can."""
    path = redactor.secret_in_patch(patch)
    if path is None:
        return None
    return redactor.for_publishing(f"The patch is withheld, because it shows what looks like a secret in {path!r}.")


def _redacted_file(data: bytes, suffix: str, redactor: Redactor) -> bytes:
    if suffix not in (".json", ".jsonl"):
        return redactor.for_publishing(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    documents = data.splitlines() if suffix == ".jsonl" else [data]
    records = [record for record in map(_parsed, documents) if isinstance(record, dict)]
    copies = [redacted_record(record, redactor) for record in records]
    if copies == records and len(records) == len(documents):
        return data
    for copy in copies:
        if "turn" in copy:  # Token ids would spell out what was hidden.
            copy["turn"]["tokens"] = None
    return b"".join(json.dumps(copy).encode() + b"\n" for copy in copies)


def _redacted(key: str, value: Any, redactor: Redactor) -> Any:
    if key == "base64":
        return value
    if key == "arguments" and isinstance(value, str) and isinstance(arguments := _parsed(value), dict):
        copy = redactor.json_for_publishing(arguments)
        return value if copy == arguments else json.dumps(copy)
    if isinstance(value, dict):
        return redacted_record(value, redactor)
    if key == "replies" and isinstance(value, list) and all(map(_is_reply, value)):
        return [_redacted_reply(reply, redactor) for reply in value]
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return [_redacted("", item, redactor) for item in value]
    return redactor.field_for_publishing(key, value)


def _is_reply(value: Any) -> bool:
    return isinstance(value, dict) and {"text", "output"} <= value.keys()


def _redacted_reply(reply: Json, redactor: Redactor) -> Json:
    """Its text is redacted in parts, so that the citable span stays right."""
    text, (start, end) = reply["text"], reply["output"]
    before, output, after = map(redactor.for_publishing, (text[:start], text[start:end], text[end:]))
    copy = redacted_record(reply | {"text": ""}, redactor)
    return copy | {"text": before + output + after, "output": [len(before), len(before + output)]}


def _parsed(document: str | bytes) -> Any:
    """None for what is no JSON, such as a last line that a kill cut short."""
    try:
        return json.loads(document)
    except (ValueError, RecursionError):
        return None
