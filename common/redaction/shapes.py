"""Finding credentials in text by their shape: vendors' tokens, private keys, and values under a telling label.

Every pattern starts with a literal, which `re` searches for at memory speed, and no repetition can be entered twice
for the same characters without a bound. That keeps the time near-linear whatever the text.
"""

import re
from collections.abc import Iterator

from ctxagent.common.redaction.values import is_secret, looks_random

Span = tuple[int, int]


def _word_start(prefix: str) -> str:
    """A prefix that is no end of a longer word. An escape such as `\\n` or `%20` may stand before it."""
    return rf"{prefix}(?:(?<![A-Za-z0-9_-]{prefix})|(?<=\\[nrt]{prefix})|(?<=%[0-9A-F]{{2}}{prefix}))"


_VENDOR_TOKENS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        _word_start("sk-") + r"(?=[\w-]{0,200}[0-9A-Z])[\w-]{20,}",  # OpenAI, Anthropic, OpenRouter, DeepSeek
        r"sk-(?:ant-[a-z]{3,5}\d\d|proj|svcacct|or-v1)-[\w-]{20,}",
        r"sk_(?:live|test)_[A-Za-z0-9]{16,}",  # Stripe
        r"rk_(?:live|test)_[A-Za-z0-9]{16,}",
        r"whsec_[A-Za-z0-9+/]{24,}",
        r"gh[pousr]_[A-Za-z0-9]{30,}",
        r"github_pat_\w{30,}",
        r"gl(?:pat|rt|dt|ptt|cbt)-[\w-]{20,}",  # GitLab
        r"gsk_[A-Za-z0-9]{40,}",  # Groq
        r"xai-[A-Za-z0-9]{40,}",
        r"pplx-[A-Za-z0-9]{40,}",
        r"nvapi-[\w-]{40,}",
        r"r8_[A-Za-z0-9]{37}",  # Replicate
        r"hf_[A-Za-z0-9]{30,}",
        r"npm_[A-Za-z0-9]{30,}",
        r"pypi-Ag[\w-]{40,}",
        r"dckr_pat_[\w-]{20,}",
        r"do[opr]_v1_[0-9a-f]{64}",  # DigitalOcean
        _word_start("dapi") + r"[0-9a-f]{32}",  # Databricks
        r"shp(?:at|ca|pa|ss)_[0-9a-fA-F]{32}",  # Shopify
        r"lin_api_[A-Za-z0-9]{40}",
        r"hv[sb]\.(?=[\w-]{0,200}\d)[\w-]{24,}",  # Vault
        r"SG\.[\w-]{22}\.[\w-]{43}",  # SendGrid
        r"xox[abeprs]-[\w-]{10,}",  # Slack
        r"xapp-\d-[\w-]{20,}",
        r"hooks\.slack\.com/(?:services|workflows|triggers)/[\w/]{20,}",
        r"discord(?:app)?\.com/api/webhooks/\d{1,30}/[\w-]{20,}",
        _word_start("AKIA") + r"[0-9A-Z]{16,}",  # AWS
        _word_start("ASIA") + r"[0-9A-Z]{16}\b",
        _word_start("AIza") + r"[\w-]{35,}",  # Google
        r"ya29\.[\w-]{30,}",
        r"GOCSPX-[\w-]{20,}",
        r"AGE-SECRET-KEY-1[0-9A-Z]{50,}",
    )
]
# What a test runner leaves of a token when it shortens a value in the middle.
_ELIDED_TOKENS = [
    re.compile(_word_start(prefix) + r"(?=[a-z_-]{0,20}[0-9A-Z])[\w-]{6,200}+(?:\.\.\.|…)[\w-]*")
    for prefix in ("sk-", "gh[pousr]_", "github_pat_", "glpat-", "hf_", "npm_", "xox[abeprs]-", "AKIA", "AIza")
]
_MASKED = re.compile(r"(?i)xxxxxxxx|example$|your[_-]")
_JSON_WEB_TOKEN = re.compile(r"eyJ(?<![\w-]{4})[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{8,}")

_KEY_KIND = r"[A-Z0-9 ]{0,20}PRIVATE KEY[A-Z ]{0,10}-----"
# Between two lines of a key there may be headers, line numbers, quotes or a diff's signs.
_NEXT_KEY_LINE = r"(?:(?:(?!-----).){0,200}?[A-Za-z0-9+/]{40,}+=*|(?:\s|\\[rn]){1,40}[\w+/=-]{16,}+)"
_PRIVATE_KEYS = [
    re.compile(
        rf"-----BEGIN {_KEY_KIND}{_NEXT_KEY_LINE}++(?:(?:(?!-----END).){{0,200}}-----END {_KEY_KIND})?", re.DOTALL
    ),
    re.compile(r"PuTTY-User-Key-File-\d: (?:(?!PuTTY).){0,8000}?Private-MAC: \w+", re.DOTALL),
]
KEY_LINE = re.compile(r"[A-Za-z0-9+/]{16,}")
_KEY_END = re.compile(rf"-----END {_KEY_KIND}")
_KEY_LINES_BACKWARDS = re.compile(r"(?:[^-]{0,100}?[A-Za-z0-9+/]{40,}+)++")

_IN_REQUESTS = [
    re.compile(pattern)
    for pattern in (
        r"://[^/\s:@\"']{0,100}:([^/\s\"']{1,200})@",
        r"://(?=[\w-]{0,200}\d)([\w-]{20,200})@",
        r"Bearer (?=[\w.~+/=-]{0,200}\d)([\w.~+/=-]{16,})",
        r"uthorization[\"']?: [\"']?(?:Basic|[Tt]oken) ([\w+/=-]{8,})",
        r"\?(?:key|sig)=([\w%+/=-]{16,})",
        r"&(?:key|sig|X-Amz-Signature)=([\w%+/=-]{16,})",
    )
]

_PASSWORD_LABELS = ("password", "passwd", "passphrase", r"pass(?<=[_.<'\"]pass)", r"pwd(?<=[_;]pwd)")
_KEY_KINDS = "api access secret private master account client signing encryption license"
_KEY_LABEL = "key(?:{})(?:_base|-data)?".format(
    "|".join(rf"(?<={kind}key)|(?<={kind}[_ -]key)" for kind in _KEY_KINDS.split())
)
_LABELS = (*_PASSWORD_LABELS, "secret", "token", r"auth(?:(?<=[\"_]auth))", _KEY_LABEL)
_SIGN = r"""(?:\\?["'])?\]?[ \t]{0,40}(?::=|=>|[:=])[ \t]{0,4}"""
_ELEMENT = r"""(?: \w{1,20}="[^"]{0,40}")?>(?=[^<\s]{8,200}</)"""
_BARE = r"(?P<bare>[\w+/@#$%^&*!~-][\w+/=@#$%^&*!~.?-]{7,4000}+)(?![(\[{])"
_QUOTED = r"""\\?["'](?![,;)\]}])(?P<quoted>[^"'\s\\]{8,4000}+)\\?["']"""
# As in `key: value`, `<password>value</password>`, `the token is value`, `--token value` and a .netrc file.
_LABELLED = [
    (label, re.compile(rf"{label}(?:{_SIGN}|{_ELEMENT}|(?P<prose> is | ))(?:{_QUOTED}|{_BARE})")) for label in _LABELS
]
_NAME_IN_CODE = re.compile(r"[$@*&]{0,2}[^\W\d]\w*(?:\??\.[^\W\d]\w*)*")
# A URL, a number or version, the name of a variable, or a value that is masked already.
_NOT_A_CREDENTIAL = re.compile(r"://|^[~^]?\d+\.\d|\benv(?:iron)?\b|\*\*\*")
_WORDS = re.compile(r"[\W_]{0,2}[^\W\d_]++(?:[-_./:]{1,2}(?:[^\W\d_]++\d{0,3}|\d{1,3}))*+[\W_]{0,3}")


def vendor_tokens(text: str) -> Iterator[Span]:
    """Tokens whose prefix names the service that issued them."""
    for pattern in _VENDOR_TOKENS:
        for found in pattern.finditer(text):
            yield found.span()


def is_masked(token: str) -> bool:
    """Whether it only shows what a token looks like, as in a manual."""
    return bool(_MASKED.search(token))


def elided_tokens(text: str) -> Iterator[Span]:
    if "..." in text or "…" in text:
        for pattern in _ELIDED_TOKENS:
            yield from (found.span() for found in pattern.finditer(text))


def json_web_tokens(text: str) -> Iterator[Span]:
    return (found.span() for found in _JSON_WEB_TOKEN.finditer(text))


def private_keys(text: str) -> Iterator[Span]:
    """Whole keys, and those whose first or last lines were cut off. A heading alone, as in a parser, is none."""
    for pattern in _PRIVATE_KEYS:
        yield from (found.span() for found in pattern.finditer(text))
    searched = 0
    for end in _KEY_END.finditer(text):
        if lines := _KEY_LINES_BACKWARDS.match(text[searched : end.start()][::-1]):
            yield end.start() - lines.end(), end.end()
        searched = end.end()


def private_key_lines(text: str) -> Iterator[str]:
    for start, end in private_keys(text):
        yield from KEY_LINE.findall(text[start:end].replace("\\n", "\n"))


def request_credentials(text: str) -> Iterator[Span]:
    """What a URL or an `Authorization` header carries."""
    for pattern in _IN_REQUESTS:
        yield from (found.span(1) for found in pattern.finditer(text))


def labelled_values(text: str, *, quoted_only: bool = False) -> Iterator[Span]:
    """Values given to names like `api_key` or `password`, unless they read as code or as a placeholder."""
    lowered = text.replace("İ", "I").lower()  # That letter alone would change the text's length.
    for label, pattern in _LABELLED:
        for found in pattern.finditer(lowered):
            is_quoted = found["quoted"] is not None
            start, end = found.span("quoted" if is_quoted else "bare")
            value = text[start:end] if is_quoted else text[start:end].rstrip(".")
            if (quoted_only and not is_quoted) or not is_secret(value):
                continue
            if found["prose"] and label not in ("password", "secret", "token", _KEY_LABEL):
                continue
            if found["prose"]:
                is_credential = looks_random(value) or (label == "password" and _mixes_in_digits(value))
            else:
                is_variable = text[found.start() : start].isupper() and " " not in text[found.start() : start]
                is_credential = _reads_as_credential(value, label, is_literal=is_quoted or is_variable)
            if is_credential:
                yield start, start + len(value)


def _reads_as_credential(value: str, label: str, *, is_literal: bool) -> bool:
    if looks_random(value):
        return True
    if _NOT_A_CREDENTIAL.search(value) or (not is_literal and "." in value and _NAME_IN_CODE.fullmatch(value)):
        return False
    if _mixes_in_digits(value):
        return True
    if label not in _PASSWORD_LABELS:
        return is_literal and not _WORDS.fullmatch(value)
    # People make passwords of words, so only what reads as a name or a translation of "password" is passed over.
    if "passw" in value.lower() or not value.isascii():
        return False
    return not _NAME_IN_CODE.fullmatch(value) or (value.isalpha() and (is_literal or value.islower()))


def _mixes_in_digits(value: str) -> bool:
    return any(map(str.isdigit, value))


def likely_credentials(text: str) -> Iterator[Span]:
    """The shapes that a repository's fixtures have too, in no order. Spans may overlap."""
    for find in (json_web_tokens, private_keys, request_credentials, labelled_values):
        yield from find(text)
