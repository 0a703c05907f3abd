"""What set-up, and set-up alone, is given of the user's settings."""

import configparser
import os
import re
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import platformdirs

from ctxagent.common.errors import InputError
from ctxagent.common.text import url_secrets, without_credentials
from ctxagent.sandbox.environments.tree import Table, table, tables
from ctxagent.store.config import EnvironmentConfig

PRIVATE = "/run/ctxagent"  # In memory, so never part of the cache.

_NPMRC = f"{PRIVATE}/npmrc"
_PROXY = re.compile(r"(?i)(https?|all|no)_proxy")
_INDEX = re.compile(
    r"PIP_(INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|TRUSTED_HOST|NO_INDEX|(DEFAULT_)?TIMEOUT|RETRIES|PROXY)"
    r"|UV_((DEFAULT_|EXTRA_)?INDEX(_\w+)?|FIND_LINKS)|GO(PROXY|PRIVATE|NOSUMDB|SUMDB)|CARGO_REGISTRIES_\w+_INDEX"
    r"|(?i:npm_config_registry)|YARN_(NPM_)?REGISTRY(_SERVER)?|COREPACK_NPM_REGISTRY"
)
_CERTIFICATE = re.compile(
    r"SSL_CERT_FILE|(REQUESTS|CURL)_CA_BUNDLE|PIP_(CLIENT_)?CERT|NODE_EXTRA_CA_CERTS|(GIT_SSL|CARGO_HTTP)_CAINFO"
)
_NPM_INDEX_LINE = re.compile(r"\s*((@[^:]+:)?registry|//.*:(_authToken|_auth|_password|username)|strict-ssl)\s*=")
_NPM_CREDENTIAL_LINE = re.compile(r"\s*//")
_CREDENTIAL = re.compile(r"UV_INDEX_\w+_(USERNAME|PASSWORD)|PIP_CLIENT_CERT")
_BARE_USER = re.compile(r"^[^/\s]*@")  # A proxy may be written without its scheme.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?-----END [A-Z ]*PRIVATE KEY-----", re.DOTALL)


@dataclass
class Grants:
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    folders: list[Path] = field(default_factory=list)
    """Package indexes on the user's own disk."""
    secrets: set[str] = field(default_factory=set)
    held_back: list[str] = field(default_factory=list)
    """The variables and files whose credentials were left out."""


def collect_grants(config: EnvironmentConfig) -> Grants:
    grants = Grants()
    for name, value in (_pip_configuration() | _other_configuration() | dict(os.environ)).items():
        if ("index" in config.share and _INDEX.fullmatch(name)) or ("proxy" in config.share and _PROXY.fullmatch(name)):
            grants.variables[name] = value
            grants.folders += _local_folders(value)
        elif "certificates" in config.share and _CERTIFICATE.fullmatch(name) and os.path.isfile(value):
            grants.variables[name] = f"{PRIVATE}/{name}.pem"
            grants.files[grants.variables[name]] = Path(value).read_bytes()
    if "index" in config.share and (npmrc := _npm_index_lines()):
        grants.variables["NPM_CONFIG_USERCONFIG"] = _NPMRC
        grants.files[_NPMRC] = npmrc.encode()
    if config.credentials is False:
        grants = _without_credentials(grants)
    npmrc = grants.files.get(_NPMRC, b"").decode()
    grants.secrets.update(re.findall(r"(?m):_\w+\s*=\s*\"?([^\s\"]+)", npmrc), url_secrets(npmrc))
    for name, value in grants.variables.items():
        addresses = f"://{value}" if _BARE_USER.match(value) else value
        grants.secrets.update([value] if name.endswith("_PASSWORD") else url_secrets(addresses))
    for name in config.secrets:
        if name not in os.environ:
            raise InputError(f"Set-up is to be given the secret {name}, which is not set. Export it and run again.")
        grants.variables[name] = os.environ[name]
        grants.secrets.update(line.strip() for line in os.environ[name].splitlines())
    return grants


def _without_credentials(grants: Grants) -> Grants:
    """The same indexes, proxies and certificate authorities, with nothing that proves who the user is."""
    public = Grants(folders=grants.folders)
    for name, value in grants.variables.items():
        data = grants.files.get(value)
        if not _CREDENTIAL.fullmatch(name):
            public.variables[name] = _addresses_only(value)
            if data is not None:
                public.files[value] = _public_npmrc(data) if value == _NPMRC else _PRIVATE_KEY.sub(b"", data)
        if (public.variables.get(name), public.files.get(value)) != (value, data):
            public.held_back.append(".npmrc" if value == _NPMRC else name)
    return public


def _addresses_only(value: str) -> str:
    """Go separates its addresses with `,` or `|`, and the others with spaces."""
    addresses = re.split(r"([,|](?=https?://|direct\b|off\b))", _BARE_USER.sub("", value))
    return "".join(without_credentials(address, query_mark="") for address in addresses)


def _public_npmrc(data: bytes) -> bytes:
    lines = data.decode().splitlines(keepends=True)
    return "".join(
        without_credentials(line, query_mark="") for line in lines if not _NPM_CREDENTIAL_LINE.match(line)
    ).encode()


def _pip_configuration() -> dict[str, str]:
    """pip's files, in its own order of precedence, as the variables that mean the same."""
    parser = configparser.RawConfigParser(strict=False)
    places = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf"]
    places += [f"{platformdirs.user_config_dir('pip')}/pip.conf", f"{sys.prefix}/pip.conf"]
    try:
        parser.read([os.path.expanduser(p) for p in [*places, os.environ.get("PIP_CONFIG_FILE", "")]], "utf-8-sig")
    except (configparser.Error, UnicodeDecodeError):
        raise InputError("Your pip configuration cannot be read. `pip config debug` shows where to mend it.") from None
    return {
        "PIP_" + key.upper().replace("-", "_"): " ".join(value.split())
        for section in ("global", "install")
        if parser.has_section(section)
        for key, value in parser.items(section)
    }


def _other_configuration() -> dict[str, str]:
    """The mirrors in the files of uv, Cargo and Go, as variables."""
    folder = platformdirs.user_config_path()
    uv = (
        _toml(folder / "uv/uv.toml")
        or _toml(Path("~/.config/uv/uv.toml").expanduser())
        or _toml(Path("/etc/uv/uv.toml"))
    )
    default = next((index.get("url") for index in tables(uv.get("index")) if index.get("default")), uv.get("index-url"))
    sources = table(_toml(Path(os.environ.get("CARGO_HOME", "~/.cargo"), "config.toml").expanduser()), "source")
    mirror = table(sources, str(table(sources, "crates-io").get("replace-with"))).get("registry")
    found = dict(re.findall(r"(?m)^(GO\w+)=(.*)$", _text(folder / "go/env")))
    found |= {"UV_DEFAULT_INDEX": default, "CARGO_REGISTRIES_MIRROR_INDEX": mirror and without_credentials(str(mirror))}
    return {name: value for name, value in found.items() if isinstance(value, str)}


def _toml(path: Path) -> Table:
    try:
        return tomllib.loads(_text(path))
    except tomllib.TOMLDecodeError:  # The project may not use that tool at all.
        return {}


def _text(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace") if os.path.isfile(path) and os.access(path, os.R_OK) else ""


def _npm_index_lines() -> str:
    text = _text(Path(os.environ.get("NPM_CONFIG_USERCONFIG", "~/.npmrc")).expanduser())
    return "".join(os.path.expandvars(line) + "\n" for line in text.splitlines() if _NPM_INDEX_LINE.match(line))


def _local_folders(value: str) -> list[Path]:
    paths = [Path(unquote(word.removeprefix("file://"))) for word in value.split()]
    # A simple index links to files beside it.
    return [path.parent if path.name == "simple" else path for path in paths if path.is_absolute() and path.is_dir()]
