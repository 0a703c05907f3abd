"""Reading a server's failure: its own words, what kind of failure it is, and how long it asks to be left alone."""

import re
import time
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import httpx

from ctxagent.models.streams import Json

_CHARACTERS_READ = 100_000
_TOO_LONG = re.compile(
    r"context[ _-]?(length|window|size)|maximum context|(prompt|input) is too long|too many (input )?tokens"
    r"|exceeds the maximum number of tokens|maximum (prompt|model) length|reduce the length",
    re.IGNORECASE,
)
# An empty account, and an image for a model without vision, which some servers answer with a 500.
_LASTING = re.compile(r"insufficient_quota|credit balance|image input", re.IGNORECASE)
_DELAY = re.compile(
    r"(?:retry|try again|wait|reset)\w*\W{0,4}(?:(?:in|after|for)\W{1,4})?((?:[\d.]{1,12} ?(?:ms|[hms])[a-z]* ?){1,3})",
    re.IGNORECASE,
)
_SECONDS = {"ms": 0.001, "mil": 0.001, "h": 3600, "m": 60, "s": 1}


class Failure(NamedTuple):
    """`words` are the server's own. `labels` are the error's code and type, which are meant for programs."""

    status: int
    words: str
    labels: str
    delay: float
    holds_generation: bool

    @property
    def is_overflow(self) -> bool:
        """The words are only a shortcut. `ChatPolicy` finds any other overflow by folding the history."""
        said = f"{self.words} {self.labels}"
        return self.status == 413 or (self.status != 429 and not self.is_about_a_call and bool(_TOO_LONG.search(said)))

    @property
    def is_about_a_call(self) -> bool:
        """Whether the server says that it could not read what the model wrote."""
        is_parse_error = self.status == 500 and re.search(r"pars\w+ .{0,20}(tool|input at)", self.words, re.IGNORECASE)
        return self.holds_generation or "tool_use_failed" in self.labels or bool(is_parse_error)

    @property
    def may_pass(self) -> bool:
        is_passing = self.status < 300 or self.status >= 500 or self.status in (408, 409, 425, 429)
        return is_passing and not _LASTING.search(f"{self.words} {self.labels}")


def read_failure(response: httpx.Response, answer: Json) -> Failure:
    """An error that comes in a stream, or with a 200, may name its true status."""
    error = answer.get("error") or answer
    details: Json = error if isinstance(error, dict) else {}
    stated = next((code for code in map(details.get, ("status_code", "code")) if isinstance(code, int)), 0)
    status = stated if response.is_success and 400 <= stated < 600 else response.status_code
    body = response.text[-_CHARACTERS_READ:]
    words = " ".join((_words(error)[:_CHARACTERS_READ] or body).split())
    labels = " ".join(str(details[name]) for name in ("code", "type") if details.get(name))
    delay = max(_delay_in_headers(response.headers), _delay_in(body) if status in (429, 503) else 0)
    return Failure(status, words, labels, delay, "failed_generation" in details)


def _words(error: Any, depth: int = 0) -> str:
    """Gather the message, the field that it is about, and what a gateway passes on. An echo of the request is left."""
    if isinstance(error, list) and depth < 4:
        return "; ".join(_words(each, depth + 1) for each in error[:5])
    if not isinstance(error, dict) or depth >= 4:
        return str(error or "")
    message = _words(error.get("message") or error.get("detail") or error.get("msg"), depth + 1)
    place = error.get("param") or error.get("loc") or ""
    place = ".".join(map(str, place)) if isinstance(place, list) else str(place)
    passed_on = metadata.get("raw") if isinstance(metadata := error.get("metadata"), dict) else None
    return " ".join(filter(None, [message, "" if place in message else f"({place})", _words(passed_on, depth + 1)]))


def _delay_in_headers(headers: httpx.Headers) -> float:
    """Retry-After holds seconds or an HTTP date."""
    value = headers.get("retry-after", "0")
    try:
        seconds = float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
        return max(seconds, float(headers.get("retry-after-ms", "0")) / 1000)
    except (ValueError, OverflowError):
        return 0


def _delay_in(body: str) -> float:
    """Read a delay such as `"retryDelay": "37s"`, `try again in 1m2.5s` or `retry after 20 seconds`."""
    delays = [
        sum(float(number) * _SECONDS[unit] for number, unit in re.findall(r"(\d+(?:\.\d+)?) ?(ms|mil|[hms])", text))
        for text in _DELAY.findall(body.lower())
    ]
    return max(delays, default=0)
