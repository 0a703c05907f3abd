"""Credentials that a log or a repository happens to hold, found by their shape."""

import re
from typing import Any

from ctxagent.store.text import REDACTED

# A pattern that starts with a literal is searched for at memory speed, and one alternation of them all is not.
_TOKENS = (
    r"sk-(?<![\w-]{4})(?=[\w-]*\d)[\w-]{20,}",  # OpenAI, Anthropic, OpenRouter
    r"k_(?<=[sr]k_)(?:live|test)_\w{16,}",  # Stripe
    r"gh[pousr]_[A-Za-z0-9]{30,}",
    r"github_pat_\w{30,}",
    r"glpat-[\w-]{20,}",
    r"hf_[A-Za-z0-9]{30,}",
    r"npm_[A-Za-z0-9]{30,}",
    r"pypi-Ag[\w-]{40,}",
    r"xox[abeprs]-[\w-]{10,}",  # Slack
    r"A[KS]IA[0-9A-Z]{16}",  # AWS
    r"AIza[\w-]{35}",  # Google
    r"eyJ(?<![\w-]{4})[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",  # JSON Web Tokens
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:[^-]|-(?!----)){0,8000}-----END [A-Z ]*-----",
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:\s*[\w+/=]{16,})*",  # A key whose end was not shown.
)
# A value must hold a digit, so that `token = parser.next_token` stays.
_VALUE = r"""["']?[ \t]{0,4}[:=][ \t]{0,4}["']?)(?=[\w+/=@#$%^&*!~-]{0,200}\d)[\w+/=@#$%^&*!~-]{8,}+(?![.(\[])"""
_QUOTED_VALUE = r"""["']?[ \t]{0,4}[:=][ \t]{0,4}["'])(?=[^"'\s]{0,200}\d)[^"'\s]{8,200}(?=["'])"""
_NAMES = ("password", "passwd", "secret", "token", "api_key", "api-key", "apikey", "access_key", "secret_key")
_LABELLED = (
    r"(://[^/\s:@]{1,100}:)[^/\s@]{1,200}(?=@)",
    r"(Bearer )(?=[\w.~+/=-]{0,200}\d)[\w.~+/=-]{16,}",
    r"(Authorization: Basic )[\w+/=]{8,}",
)
_PATTERNS = [(re.compile(token), REDACTED) for token in _TOKENS]
_PATTERNS += [(re.compile(labelled), rf"\1{REDACTED}") for labelled in _LABELLED]
_ASSIGNMENTS = {name: [re.compile(f"((?i:{name}){value}") for value in (_QUOTED_VALUE, _VALUE)] for name in _NAMES}


def redact_secrets(text: str) -> str:
    """Known kinds of token, private keys, passwords in URLs, and values assigned to names like `api_key`."""
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    lowered = text.lower()
    for name, patterns in _ASSIGNMENTS.items():
        for pattern in patterns if name in lowered else ():
            text = pattern.sub(rf"\1{REDACTED}", text)
    return text


def redact_values(value: Any) -> Any:
    """Every string in a JSON value."""
    if isinstance(value, dict):
        return {key: REDACTED if _is_secret(key, item) else redact_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_values(item) for item in value]
    return redact_secrets(value) if isinstance(value, str) else value


def _is_secret(key: str, value: Any) -> bool:
    return isinstance(value, str) and key.lower().endswith(_NAMES) and bool(re.fullmatch(r"(?=\D*\d)\S{8,}", value))
