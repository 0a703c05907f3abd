"""What a reply used and cost. A count that is missing or unusable is estimated, so that the limits still hold."""

from ctxagent.common.records import updated
from ctxagent.common.tokens import estimate_tokens
from ctxagent.models.streams import Json
from ctxagent.store.config import Prices
from ctxagent.store.trajectory import Usage

IMAGE_TOKENS = 1600  # About what providers charge for an image of a megapixel.
_IMPLAUSIBLE = 1e12


def reported_usage(answer: Json) -> Usage:
    """Read the `usage` of an OpenAI-compatible reply, with 0 for each count that is not a positive number."""
    usage = table(answer, "usage")
    details, prompt = table(usage, "prompt_tokens_details"), count(usage, "prompt_tokens")
    cached = min(prompt, count(details, "cached_tokens") or count(usage, "prompt_cache_hit_tokens"))
    written = count(details, "cache_write_tokens") or count(usage, "cache_creation_input_tokens")
    # Gemini bills thinking as output, but counts it in the total alone.
    rest_of_total = count(usage, "total_tokens") - prompt if prompt else 0
    return Usage(
        prompt_tokens=prompt,
        cached_tokens=cached,
        cache_write_tokens=min(written, prompt - cached),
        completion_tokens=max(count(usage, "completion_tokens"), rest_of_total),
        cost=_amount(usage, "cost"),
    )


def token_usage(answer: Json, prompt: list[int], sampled: list[int]) -> Usage:
    """Read the usage on a route that deals in token ids, where a missing count is known exactly."""
    usage = reported_usage(answer)
    return updated(
        usage,
        prompt_tokens=usage.prompt_tokens or len(prompt),
        completion_tokens=usage.completion_tokens or len(sampled),
    )


def estimated_where_missing(usage: Usage, body: Json, reply: object) -> Usage:
    """Fill in each count that is 0 from the text of the request's `body` or of the `reply`."""
    parts = ("system", "instructions", "messages", "input", "tools")
    prompt = usage.prompt_tokens or _estimate([body.get(part) for part in parts])
    return updated(usage, prompt_tokens=prompt, completion_tokens=usage.completion_tokens or max(1, _estimate(reply)))


def priced(usage: Usage, prices: Prices | None) -> Usage:
    """Add the cost, unless the server stated one. A stated cost of 0 stands only if the prices agree."""
    if prices is None or usage.cost:
        return usage
    fresh = usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens
    cost = (
        fresh * prices.input
        + usage.cached_tokens * (prices.input if prices.cached_input is None else prices.cached_input)
        + usage.cache_write_tokens * (prices.input if prices.cache_write is None else prices.cache_write)
        + usage.completion_tokens * prices.output
    )
    return updated(usage, cost=cost / 1e6)


def table(parent: Json, name: str) -> Json:
    """Return a field that should be an object, or an empty one."""
    value = parent.get(name)
    return value if isinstance(value, dict) else {}


def count(counts: Json, name: str) -> int:
    """Return a field that should be a count, or 0."""
    return int(_amount(counts, name) or 0)


def _amount(counts: Json, name: str) -> float | None:
    """Return a field if it is a number that a bill could hold. NaN fails the comparison."""
    value = counts.get(name)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return counts[name] if is_number and 0 <= counts[name] < _IMPLAUSIBLE else None


def _estimate(value: object) -> int:
    """Estimate the tokens of all the text in a JSON value. An image's base64 is not text.

    A request holds the whole history, so its texts are gathered first and then scanned in one pass.
    """
    texts, images, values = [], 0, [value]
    for each in values:  # The list grows as it is read.
        if isinstance(each, str):
            texts.append(each)
        elif isinstance(each, list):
            values += each
        elif isinstance(each, dict) and each.get("type") in ("image", "image_url", "input_image"):
            images += 1
        elif isinstance(each, dict):
            values += each.values()
    return estimate_tokens(" ".join(texts)) + images * IMAGE_TOKENS
