"""Reading a streamed reply back into the answer that the server would have sent whole."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

Json = dict[str, Any]
Assemble = Callable[[list[Json]], Json | None]
"""Joins a stream's events into one answer. It returns None if the stream broke off."""

END: Json = {"done": True}
"""Stands for the line with which an OpenAI-compatible stream ends."""

_GROWING_TEXTS = frozenset(
    {"content", "text", "reasoning", "reasoning_content", "thinking", "summary", "refusal", "arguments", "partial_json"}
)
_GROWING_ITEMS = frozenset({"choices", "tool_calls", "reasoning_details"})


def read_events(stream: str) -> Iterator[Json]:
    """Yield each server-sent event that is a JSON object. llama.cpp has also sent errors in a field of their own."""
    for event in re.split(r"\r?\n\r?\n", stream):
        fields = re.findall(r"^(data|error): ?([^\r\n]*)", event, re.MULTILINE)
        data = "\n".join(value for _, value in fields)
        try:
            value = END if data == "[DONE]" else json.loads(data)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict):
            yield {"error": value} if fields[0][0] == "error" else value


def assemble_choices(events: list[Json]) -> Json | None:
    """Join the chunks of `/chat/completions` or `/completions`."""
    answer: Json = {"choices": []}
    for event in events:
        if event is not END:
            add_delta(answer, event)
    for choice in answer["choices"]:
        choice["message"] = choice.pop("delta", None) or choice.get("message") or {}
        for call in choice["message"].get("tool_calls") or ():
            call.pop("index", None)
    return answer if END in events or any(choice.get("finish_reason") for choice in answer["choices"]) else None


def add_delta(whole: Json, delta: Json) -> None:
    """Add a piece of a reply to what has come so far. Texts and lists grow, and any other value is replaced."""
    for name, new in delta.items():
        old = whole.get(name)
        if name in _GROWING_ITEMS and isinstance(new, list):
            whole[name] = items = old or []
            for item in new:
                if (begun := next((each for each in reversed(items) if _continues(item, each)), None)) is None:
                    items.append(item)
                else:
                    add_delta(begun, item)
        elif isinstance(old, dict) and isinstance(new, dict):
            add_delta(old, new)
        elif old and new and name in _GROWING_TEXTS and isinstance(old, str) and isinstance(new, str):
            whole[name] = old + new
        elif old and new and (isinstance(old, list) or isinstance(new, list)):
            whole[name] = _as_parts(old)
            whole[name] += _as_parts(new)
        elif new or old is None:
            whole[name] = new


def _continues(item: Json, begun: Json) -> bool:
    """Gemini gives every call the index 0, so a new id also starts a new item."""
    return all(
        item.get(key) in (None, "") or begun.get(key) in (None, "", item[key]) for key in ("index", "id", "type")
    )


def _as_parts(content: Any) -> list[Any]:
    """Mistral streams its thinking as a list of parts, and then its answer as text."""
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
