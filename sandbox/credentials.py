"""Which files hold credentials, by name or by content. Those that are not committed stay out of the sandbox."""

import codecs
import posixpath
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from ctxagent.common.redaction import shapes
from ctxagent.common.redaction.values import is_secret, looks_random, secrets_in_variables

# In .gitignore's syntax, and in lower case.
_NAMES = """
    .env .env.* .env-* .env_* *.env *.env.local .envrc .envrc.* .flaskenv .dev.vars
    .netrc _netrc .authinfo .npmrc .pypirc .pgpass pgpass.conf .my.cnf .mylogin.cnf .git-credentials .htpasswd
    .s3cfg .boto .dockercfg .vault-token .vault_pass* .terraformrc .databrickscfg rclone.conf kaggle.json
    kubeconfig kubeconfig.* *.kubeconfig .*_history .ftpconfig .esmtprc .msmtprc key[34].db logins.json
    id_rsa* id_dsa* id_ecdsa* id_ed25519* *_rsa *_ed25519 *_ecdsa
    *.pem *.key *.p8 *.p12 *.pfx *.pkcs12 *.jks *.keystore *.ppk *.kdbx *.keytab *.ovpn
    *.tfvars *.tfvars.json *.tfstate *.tfstate.*
    credentials credentials.* *[._-]credentials.json .credentials .credentials.* creds.*
    secret.* secrets secrets.* .secret .secrets *.secret *.secrets *[._-]secrets.* passwords.* password.txt
    token.json token.txt .token *.token api[_-]key api[_-]key.txt apikey.txt client_secret*.json
    *service[_-]account*.json serviceaccount*.json *-adminsdk-*.json cookies.txt
"""
_FOLDERS = """
    .ssh/ .aws/ .azure/ .kube/ .docker/ .gnupg/ .secrets/ .password-store/ **/.config/gcloud/ **/.config/gh/
"""
_TEMPLATE = re.compile(r"[._-](?:example|sample|template|tmpl|dist|defaults?|schema)(?:\.|$)|\.pub$")
_SOURCE_SUFFIXES = """
    py pyi pyx js jsx mjs cjs ts tsx mts vue svelte go rs rb java kt kts scala groovy swift m mm c h cc cpp cxx hpp cs
    fs php pl pm lua r jl dart ex exs erl hs ml clj zig tf proto html css scss md mdx rst po map
"""
_SOURCE = frozenset(f".{suffix}" for suffix in _SOURCE_SUFFIXES.split())
_PROSE = (".md", ".mdx", ".rst")
_SETTINGS = re.compile(r"settings|config|secret|cred|local|keys?\b")
_TEST = re.compile(r"(?:^|[/_.-])(?:tests?|specs?|testdata|testing|fixtures?|conftest|mocks?|examples?)(?:[/_.-]|$)")
_PUBLIC_BLOCKS = re.compile(r"-----BEGIN (?:CERTIFICATE|PUBLIC KEY|RSA PUBLIC KEY)")
_VARIABLE = re.compile(r"(?m)^(?:export )?([A-Za-z_]\w{0,100})=[\"']?([^\s\"']{1,4000})")

_CHUNK_BYTES = 4 << 20
_OVERLAP_BYTES = 16 << 10
_VALUES_PER_FILE = 200


def holds_credentials(folder: Path, path: str) -> bool:
    """Whether the regular file `path` under `folder` is named like a store of credentials, or holds one."""
    if is_named_for_credentials(path.lower()):
        return not (path.lower().endswith(".pem") and _holds_only_public_keys(folder / path))
    return any(next(_credentials(path.lower(), text), None) for text in _texts(folder / path))


def credentials_in(file: Path) -> list[str]:
    """The secret values at the start of a file of credentials, so that they can be hidden wherever they turn up."""
    return credentials_in_text(next(_texts(file), ""))


def credentials_in_text(text: str) -> list[str]:
    """The secret values in the text of a file of credentials."""
    values = [text[start:end] for start, end in (*shapes.labelled_values(text), *shapes.request_credentials(text))]
    values += secrets_in_variables(dict(_VARIABLE.findall(text)))
    values += shapes.private_key_lines(text)
    if len(words := text.split(maxsplit=1)) == 1 and looks_random(words[0]):
        values += words
    return list(filter(is_secret, dict.fromkeys(values)))[:_VALUES_PER_FILE]


def credentials_in_edited(folder: Path, path: str) -> list[str]:
    """The secret values in a committed file that has been edited. Unless its name gives it away, fewer count."""
    if is_named_for_credentials(path.lower()):
        return credentials_in(folder / path)
    return list(dict.fromkeys(_credentials(path.lower(), next(_texts(folder / path)))))[:_VALUES_PER_FILE]


@cache
def _spec(patterns: str) -> GitIgnoreSpec:
    return GitIgnoreSpec.from_lines(patterns.split())


def is_named_for_credentials(path: str) -> bool:
    """Whether a path, given in lower case, is one under which credentials are kept."""
    name = posixpath.basename(path)
    if _spec(_FOLDERS).match_file(path):
        return True
    if _TEMPLATE.search(name) or posixpath.splitext(name)[1] in _SOURCE:
        return False
    return _spec(_NAMES).match_file(name) or (posixpath.basename(posixpath.dirname(path)) == "secrets")


def _holds_only_public_keys(file: Path) -> bool:
    return all(_PUBLIC_BLOCKS.search(text) and "PRIVATE" not in text for text in _texts(file))


def _credentials(path: str, text: str) -> Iterator[str]:
    """Tests and source are full of made-up passwords, so it takes more to count there than in settings and notes."""
    yield from (text[start:end] for start, end in shapes.private_keys(text))
    yield from (text[start:end] for start, end in shapes.vendor_tokens(text) if not shapes.is_masked(text[start:end]))
    if _TEST.search(path) or "\0" in text:
        return
    stem, suffix = posixpath.splitext(posixpath.basename(path))
    is_code = suffix in _SOURCE and suffix not in _PROSE
    must_look_random = bool(_TEMPLATE.search(path)) or (suffix in _SOURCE and not _SETTINGS.search(stem))
    spans = [*shapes.labelled_values(text, quoted_only=is_code), *shapes.request_credentials(text)]
    if suffix not in _SOURCE:
        spans += shapes.json_web_tokens(text)
        yield from filter(looks_random, secrets_in_variables(dict(_VARIABLE.findall(text))))
    for start, end in spans:
        value = text[start:end]
        if is_code and must_look_random and _is_deeply_indented(text, start):
            continue
        if is_secret(value) and not shapes.is_masked(value) and (looks_random(value) or not must_look_random):
            yield value


def _is_deeply_indented(text: str, place: int) -> bool:
    """In source, such a value is mostly an example in a docstring. Real ones are constants, near the margin."""
    return text[max(place - 200, 0) : place].rpartition("\n")[2].startswith(" " * 8)


def _texts(file: Path) -> Iterator[str]:
    """The file's text, in overlapping chunks. Of a binary file, only the first."""
    with file.open("rb") as reader:
        data = reader.read(_CHUNK_BYTES)
        encoding = _encoding(data)
        is_binary = encoding == "utf-8-sig" and b"\0" in data[:8000]
        yield data.decode(encoding, errors="replace")
        while not is_binary and (more := reader.read(_CHUNK_BYTES)):
            data = data[-_OVERLAP_BYTES:] + more
            yield data.decode(encoding, errors="replace")


def _encoding(data: bytes) -> str:
    """Windows tools write UTF-16, with or without a byte-order mark."""
    even, odd = data[0:64:2], data[1:64:2]
    if data.startswith(codecs.BOM_UTF16_LE) or (all(even) and not any(odd)):
        return "utf-16-le"
    if data.startswith(codecs.BOM_UTF16_BE) or (all(odd) and not any(even)):
        return "utf-16-be"
    return "utf-8-sig"
