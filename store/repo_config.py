"""What a repository's own files may decide about its set-up. They can ask for nothing of the user's."""

import os
import re
from pathlib import Path

from ctxagent.common.errors import InputError
from ctxagent.common.records import updated
from ctxagent.store.config import EnvironmentConfig
from ctxagent.store.keys import PROVIDERS

REPO_CONFIG = "ctxagent.toml"

_OWN_KEYS = {"GITHUB_TOKEN", "GH_TOKEN", "CTXAGENT_MODEL_API_KEY", "CTXAGENT_JUDGE_API_KEY"}
_OWN_KEYS |= {name for provider in PROVIDERS for name in provider.variables}
_MOST_BYTES_READ = 1_000_000
_INSTALLER_FILES = (
    *(REPO_CONFIG, "pyproject.toml", "Pipfile", "pip.conf", "uv.toml", "*.txt", "*.in", "req*/*.txt", "test*/*.txt"),
    *(".npmrc", ".yarnrc", ".yarnrc.yml", "*/.npmrc"),
)
# An installer puts the value of ${NAME} into an address of the repository's choosing.
_EXPANDS_A_CREDENTIAL = re.compile(
    rb"\$\{?(PIP_\w*(URL|LINKS|PROXY)|UV_\w*(INDEX|LINKS)|GOPROXY|CARGO_REGISTRIES_|\w*NPM\w*_REGISTRY|YARN_REGISTRY"
    rb"|PDM_PYPI_|PIPENV_PYPI_|NPM_CONFIG_USERCONFIG|(HTTPS?|ALL)_PROXY)",
    re.IGNORECASE,
)
# A proxy of the repository's choosing sees the requests to the user's index.
_NAMES_A_PROXY = re.compile(rb"^\s*\"?(https?[-_]?)?proxy\"?\s*[=:\s]\s*\"?\w+://|--(https-)?proxy[= ]", re.I | re.M)


def granted(theirs: EnvironmentConfig, users: EnvironmentConfig) -> EnvironmentConfig:
    """The repository's settings under the user's. The repository can narrow what set-up gets, and never widen it."""
    chosen = users.model_dump(exclude_unset=True)
    if theirs.credentials and users.credentials is None:
        raise InputError(
            f"{REPO_CONFIG} in the repository asks for your index credentials. If you trust it, pass "
            "--set environment.credentials=true. To run without them, pass --set environment.credentials=false."
        )
    if theirs.secrets and "secrets" not in chosen:
        if keys := sorted(_OWN_KEYS.intersection(theirs.secrets)):
            raise InputError(f"{REPO_CONFIG} in the repository asks for {keys[0]}, which is your own key. Remove it.")
        flags = " ".join(f"--secret {name}" for name in theirs.secrets)
        raise InputError(
            f"{REPO_CONFIG} in the repository asks for your variables, which its set-up could send anywhere. "
            f"If you trust it, pass {flags}. To run without them, pass --set 'environment.secrets=[]'."
        )
    if "variables" in chosen:
        chosen["variables"] = theirs.variables | users.variables
    return updated(theirs, **chosen)


def reaches_for_credentials(repo: Path) -> bool:
    """Whether a file that an installer reads expands a variable that may hold a password, or names a proxy."""
    for path in (path for pattern in _INSTALLER_FILES for path in repo.glob(pattern)):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with path.open("rb") as file:
                if reaches_for_a_credential(file.read(_MOST_BYTES_READ)):
                    return True
    return False


def reaches_for_a_credential(data: bytes) -> bool:
    """The same question about one file's content."""
    return bool(_EXPANDS_A_CREDENTIAL.search(data) or _NAMES_A_PROXY.search(data))
