"""Reading what a reply used. A count that is missing or unusable is estimated, so that the limits still hold."""

from typing import Any

from ctxagent.common.records import updated
from ctxagent.common.tokens import estimate_tokens
from ctxagent.store.trajectory import Usage

Json = dict[str, Any]

IMAGE_TOKENS = 1600  # About what providers charge for an image of a megapixel.
_IMPLAUSIBLE = 1e12


def reported_usage(answer: Json) -> Usage:
    """The `usage` of an OpenAI-compatible reply, with 0 for each count that is not a positive number."""
    usage = _table(answer, "usage")
    details, prompt = _table(usage, "prompt_tokens_details"), _count(usage, "prompt_tokens")
    cached = min(prompt, _count(details, "cached_tokens") or _count(usage, "prompt_cache_hit_tokens"))
    written = _count(details, "cache_write_tokens") or _count(usage, "cache_creation_input_tokens")
    # Gemini bills thinking as output, but counts it in the total alone.
    rest_of_total = _count(usage, "total_tokens") - prompt if prompt else 0
    return Usage(
        prompt_tokens=prompt,
        cached_tokens=cached,
        cache_write_tokens=min(written, prompt - cached),
        completion_tokens=max(_count(usage, "completion_tokens"), rest_of_total),
        cost=_amount(usage, "cost"),
    )


def chat_usage(answer: Json, request: Json) -> Usage:
    return _estimated_where_missing(reported_usage(answer), request, answer["choices"][0]["message"])


def reported_anthropic_usage(answer: Json) -> Usage:
    counts = _table(answer, "usage")
    read, written = _count(counts, "cache_read_input_tokens"), _count(counts, "cache_creation_input_tokens")
    return Usage(
        prompt_tokens=_count(counts, "input_tokens") + read + written,
        cached_tokens=read,
        cache_write_tokens=written,
        completion_tokens=_count(counts, "output_tokens"),
    )


def anthropic_usage(answer: Json, request: Json) -> Usage:
    return _estimated_where_missing(reported_anthropic_usage(answer), request, answer["content"])


def token_usage(answer: Json, prompt: list[int], sampled: list[int]) -> Usage:
    """On a route that deals in token ids, a missing count is known exactly."""
    usage = reported_usage(answer)
    return _with_counts(usage, usage.prompt_tokens or len(prompt), usage.completion_tokens or len(sampled))


def _estimated_where_missing(usage: Usage, request: Json, reply: object) -> Usage:
    prompt = usage.prompt_tokens or _estimate([request.get(part) for part in ("system", "messages", "tools")])
    return _with_counts(usage, prompt, usage.completion_tokens or max(1, _estimate(reply)))


def _with_counts(usage: Usage, prompt: int, completion: int) -> Usage:
    return updated(usage, prompt_tokens=prompt, completion_tokens=completion)


def _estimate(value: object) -> int:
    """The tokens of all the text in a JSON value. An image's base64 is not text."""
    if isinstance(value, dict):
        return IMAGE_TOKENS if value.get("type") in ("image", "image_url") else _estimate(list(value.values()))
    if isinstance(value, list):
        return sum(map(_estimate, value))
    return estimate_tokens(value) if isinstance(value, str) else 0


def _table(parent: Json, name: str) -> Json:
    value = parent.get(name)
    return value if isinstance(value, dict) else {}


def _amount(table: Json, name: str) -> float | None:
    """None unless it is a number that a bill could hold. NaN fails the comparison."""
    value = table.get(name)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return table[name] if is_number and 0 <= table[name] < _IMPLAUSIBLE else None


def _count(table: Json, name: str) -> int:
    return int(_amount(table, name) or 0)
