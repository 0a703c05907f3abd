"""Text as people save it, and text that is safe to pass on."""

import codecs
import json
import re
from collections.abc import Iterable, Sequence
from urllib.parse import unquote, unquote_plus

from ctxagent.common.errors import InputError

REDACTED = "[redacted]"
# Shorter values are placeholders ("x", "EMPTY"), and replacing them would damage ordinary text.
SHORTEST_SECRET = 8

_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_URL_USER = re.compile(r"(?<=://)([^/\s]*)@")
_URL_QUERY = re.compile(r"(https?://[^?\s]*)\?(\S+)", re.IGNORECASE)


def decode_saved_text(data: bytes, name: str) -> str:
    """Decode UTF-8, or UTF-16 with its byte-order mark, with any line ends."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encodable(text: str) -> str:
    """Replace lone surrogates, which JSON and file names can carry but UTF-8 cannot."""
    return _SURROGATE.sub("\ufffd", text)


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, REDACTED)
    return text


def redacted_json(value: object, secrets: Iterable[str]) -> str:
    """Write a value as one line of ASCII JSON, without the secrets."""
    return redact(json.dumps(value, separators=(",", ":")), [json.dumps(secret)[1:-1] for secret in secrets])


def without_credentials(text: str, query_mark: str = f"?{REDACTED}") -> str:
    """Take the user part and the query out of each URL. The mark tells a later reader that the URL is not whole."""
    return _URL_QUERY.sub(lambda url: url[1] + query_mark, _URL_USER.sub("", text))


def url_secrets(text: str) -> list[str]:
    """The passwords and query values of each URL, as written and decoded, the longest first."""
    written = [user.partition(":")[2] or user.rstrip(":") for user in _URL_USER.findall(text)]
    for _, query in _URL_QUERY.findall(text):
        # Azure's version is a date, and hiding it would damage ordinary text.
        written += [field.split("=", 1)[-1] for field in query.split("&") if not field.startswith("api-version=")]
    values = {form(value) for value in written for form in (str, unquote, unquote_plus)} - {"", REDACTED}
    return sorted(values, key=lambda value: (-len(value), value))


def code_block(text: str, language: str) -> str:
    """Put text into a Markdown block of code that nothing in it can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def one_line(error: BaseException, limit: int) -> str:
    """Put an error's words on one line of at most `limit` characters, to quote them in a message of ours."""
    return shortened(" ".join(str(error).split()), limit)


def some_of(names: Sequence[str], limit: int = 8) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def printable(text: str) -> str:
    """Text that cannot move a terminal's cursor, change its colours or set its title."""
    return _CONTROL.sub("\ufffd", encodable(text).replace("\r\n", "\n"))


def counted(number: int, noun: str) -> str:
    """Put a number before a noun, as in "1 step" and "1,200 steps"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
