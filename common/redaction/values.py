"""Telling a secret from a placeholder, by a value's spelling and by the name that it goes under."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from ctxagent.common.text import SHORTEST_SECRET

_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
# A value made of these alone, such as `not-needed` or `your_api_key_here`, stands in for a secret.
_FILLER_TEXT = """
    a abc access admin ai an anthropic any anything api auth bar baz be blank change changeit changeme cpp db default
    demo dev development dummy empty enter example fake foo for github goes here hidden id in insert invalid is key
    litellm llama lm lmstudio local localhost me mock my mypassword mysecret mysecretpassword mysql na necessary need
    needed new nil no none not nothing null old ollama only open openai or pass passwd password placeholder please
    postgres postgresql production put real redacted replace required root sample secret set sk some str string studio
    super supersecret tbd test testing testpassword the this to todo token undefined unset unused used user username
    value vllm wrong your yourpassword 0 1 2 123 1234
"""
_FILLER = frozenset(_FILLER_TEXT.split())
_REFERENCE = re.compile(r"\$\{.*|\$\(.*|\$[A-Z_][A-Z0-9_]*|\$[a-z_]+|#?\{.*\}|\{\{.*|<.*>|%\(?\w+\)?[s%]|\[redacted\]")
_PATH = re.compile(r"(?:~|\.{1,2})/\S*|/[a-z]+(?:/[\w.-]+)+")
_UNPRONOUNCEABLE = re.compile(r"[^aeiouy]{5}|q[^u]|^[^aeiouy]{4}")
_LONGEST_WORD = 11

_CREDENTIAL_NAME = re.compile(
    r"(?:PASSWORD|PASSWD|PASSPHRASE|SECRET|TOKEN|CREDENTIALS?|(?:API|ACCESS|SECRET|PRIVATE|MASTER)_?KEYS?"
    r"|_(?:PASS|PWD|PW|PAT|AUTH|AUTHORIZATION|COOKIE))(?:_|\d*$)"
)
_ABOUT_A_CREDENTIAL = re.compile(
    r"_(?:FILE|PATH|DIR|SOCK|URL|URI|HOST|ENDPOINT|NAME|USER|USERNAME|TYPE|MODE|METHOD|HELPER|BACKEND|PROVIDER|REGION)$"
)
_MAYBE_A_CREDENTIAL = re.compile(r"(?:KEY|SALT|SESSION)(?:_\d+)?$")
_URL_USER = re.compile(r"://([^/\s:@]{0,200})(?::([^/\s]{1,500}))?@")
_URL_KEY = re.compile(r"(?i)[?&;][\w-]{0,30}?(?:key|token|secret|password|pwd|sig|signature|auth|code)=([^&;#\s]+)")


def is_secret(value: str) -> bool:
    """Whether a value that stands where a credential belongs is one, and not a placeholder or an ordinary word."""
    if len(value) < SHORTEST_SECRET or len(set(value)) < 3 or _REFERENCE.fullmatch(value) or _PATH.fullmatch(value):
        return False
    if value.isdigit():
        return value not in "01234567890"
    words = [piece.lower() for piece in _PIECE.findall(value)]
    if value.isascii() and all(word in _FILLER or set(word) == {"x"} for word in words):
        return False
    is_one_word = value.isalpha() and len(words) == 1 and len(value) <= _LONGEST_WORD
    return not is_one_word or bool(_UNPRONOUNCEABLE.search(words[0]))


def looks_random(value: str) -> bool:
    """Whether a generator made it: letters, capitals and digits alternate faster than they do in words."""
    pieces = _PIECE.findall(value)
    length = sum(map(len, pieces))
    return length >= 12 and length / len(pieces) < 3.2 and len(set(value)) >= 8


def secrets_in_variables(variables: Mapping[str, str]) -> Iterator[str]:
    """The values of credential-like variables, and the credentials in any URL among them."""
    for name, value in variables.items():
        yield from secrets_in_urls(value)
        name = name.upper().replace("-", "_")
        if _ABOUT_A_CREDENTIAL.search(name):
            continue
        if _CREDENTIAL_NAME.search(name) or (_MAYBE_A_CREDENTIAL.search(name) and looks_random(value)):
            yield value


def secrets_in_urls(text: str) -> Iterator[str]:
    """Passwords, tokens that stand in the user's place, and keys in the query."""
    if "://" not in text:
        return
    written = [password or user for user, password in _URL_USER.findall(text) if password or looks_random(user)]
    for value in written + _URL_KEY.findall(text):
        yield from (value, unquote(value))
