"""Running a recipe's script in a sandbox that has the network, and leaving no secret behind."""

import logging
import os
import shlex
from collections.abc import Sequence

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import DiskFullError, SandboxError
from ctxagent.common.text import SHORTEST_SECRET, redact
from ctxagent.sandbox.contract import Progress
from ctxagent.sandbox.environments.ecosystem import ENV, SetupStep
from ctxagent.sandbox.environments.grants import PRIVATE, Grants, collect_grants
from ctxagent.sandbox.environments.recipe import EnvironmentRecipe
from ctxagent.sandbox.files import FOLDER, ROOT, File, absolute, pack
from ctxagent.sandbox.output import BoundedOutput
from ctxagent.sandbox.shell import Shell, for_each
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import EnvironmentConfig

WARNING_MARK = "ctxagent-warning: "
SETUP_VARIABLES = {
    "PATH": f"{ENV}/bin:$PATH",
    "LANG": "${LANG:-C.UTF-8}",
    "DEBIAN_FRONTEND": "noninteractive",
    "PIP_NO_CACHE_DIR": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "UV_NO_CACHE": "1",
    "UV_PROJECT_ENVIRONMENT": ENV,
    "NPM_CONFIG_CACHE": "/tmp/npm",
    "NPM_CONFIG_PREFIX": ENV,
    "NPM_CONFIG_UPDATE_NOTIFIER": "false",
}

# Corepack would put its links beside Node, where nothing can be written.
_COREPACK = f"""
    corepack() {{
      mkdir -p {ENV}/bin
      [[ $1 != enable || $* = *--install-directory* ]] || set -- "$@" --install-directory {ENV}/bin
      command corepack "$@"
    }}
    export -f corepack"""
_SOURCES = f"{ENV}/.sources"
_RECORD_SOURCES = f"""
    cd {ROOT} && mkdir -p {ENV} && find . \\( -name .git -o -name node_modules \\) -prune -o -type f -regextype egrep \\
      -regex '.*\\.(c|cc|cpp|cxx|h|hh|hpp|rs|pyx|pxd|java|kt|scala|cs|swift|zig|f90|s|S|ts|tsx|proto)' -print0 |
      xargs -0r sha256sum > {_SOURCES}; :"""
TOUCH_CHANGED_SOURCES = f"""
    cd {ROOT} && [ -s {_SOURCES} ] || exit 0
    sha256sum --check --quiet {_SOURCES} 2>/dev/null | sed -n 's/: FAILED$//p' | xargs -d '\\n' -r touch -c --; :"""
"""Makes each source that differs from the one that set-up saw newer than what set-up built from it."""

_debug_log = logging.getLogger(__name__)


class SetupError(SandboxError):
    """A set-up script failed. `reason` is the short of it."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


def may_outlive_its_sources(recipe: EnvironmentRecipe) -> bool:
    """Whether what a user's own set-up compiled can be reused for a tree with other sources."""
    return bool(recipe.script) and not recipe.request.installs and recipe.config.setup_inputs is not None


def first_step(recipe: EnvironmentRecipe, interpreter: str) -> SetupStep:
    """The step that builds a recipe's environment. `interpreter` is the command that starts Python."""
    script = recipe.setup_script(interpreter)
    if may_outlive_its_sources(recipe):
        script = f"({_RECORD_SOURCES})\n{script}"
    return SetupStep(script, recipe.files, has_network=True)


def extended_key(key: str, steps: Sequence[SetupStep], snapshot: Snapshot) -> str:
    """The cache key of an environment with more steps. What they build from a patch depends on the tree below it."""
    has_patch = any(not path.startswith("/") for step in steps for path in step.files)
    return digest_of_value((key, [step.key for step in steps], has_patch and snapshot.digest), 24)


def grants_for(step: SetupStep, config: EnvironmentConfig) -> Grants:
    return collect_grants(config) if step.has_network else Grants()


async def run_setup(
    shell: Shell, step: SetupStep, grants: Grants, *, kept: list[str], timeout: float, progress: Progress
) -> list[str]:
    """Run a set-up script, and return warnings for the user. `kept` are the folders that go into the cache."""
    replaced = for_each((absolute(p) for p, file in step.files.items() if p[0] != "/" and file != FOLDER), "rm -rf")
    if step.files:
        present = {path: file for path, file in step.files.items() if file}
        await shell.housekeep(f"{replaced}\ntar -xPp --no-same-owner --warning=no-timestamp -f -", pack(present))
    secrets = sorted((secret for secret in grants.secrets if len(secret) >= SHORTEST_SECRET), key=len, reverse=True)
    # Values travel in a file, since any user of the host can read a command line.
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in grants.variables.items())
    private = grants.files | {f"{PRIVATE}/variables": os.fsencode(exports)}
    private[f"{PRIVATE}/secrets"] = os.fsencode("\n".join(secrets))
    # The pause is longer than a tick of the clock that stamps files.
    unpack = f"tar -xPm --no-same-owner -f - && touch {PRIVATE}/began && sleep 0.02"
    await shell.housekeep(unpack, pack({path: File(data) for path, data in private.items()}))

    log = _Log(secrets, progress)
    command = f"{_COREPACK}\n. {PRIVATE}/variables && cd {ROOT} && exec bash -c {shlex.quote(step.script)}"
    code = await shell.stream(command, log.add, timeout=timeout)
    log.add(b"\n")
    if code != 0:
        if "No space left" in log.tail():
            raise DiskFullError("during set-up")
        problem = f"ran past {timeout:g} s (`sandbox.setup_timeout`)" if code is None else f"exited with {code}"
        raise SetupError(
            f"Set-up {problem}. Give a command that works with --setup (`--setup true` installs nothing), or a ready "
            f"image with --image. In ctxagent.toml, they are `setup` and `image` under `[environment]`. "
            f"{_held_back(grants)}Its output ended:\n{log.tail()}",
            log.warnings[-1] if log.warnings else f"the installer {problem}, after {log.tail()[-200:]}",
        )
    # The cache serves later trees too, and must not hold this one's code.
    await shell.housekeep(f"{replaced}\nfind {ROOT} -name __pycache__ -type d -prune -exec rm -rf {{}} +; :")
    return log.warnings + (await _scrub(shell, secrets, kept) if secrets else [])


def _held_back(grants: Grants) -> str:
    if not grants.held_back:
        return ""
    return (
        f"It ran without your credentials from {', '.join(grants.held_back)}. If it needs them and you trust the "
        "repository, pass --set environment.credentials=true. "
    )


async def _scrub(shell: Shell, secrets: list[str], folders: list[str]) -> list[str]:
    """Overwrite each secret wherever set-up wrote it, keeping the length so that binary files stay whole."""
    written = f"find {shlex.join(folders)} -xdev -type f -cnewer {PRIVATE}/began -print0"
    found = await shell.housekeep(f"{written} 2>/dev/null | xargs -0r grep -lZaF -f {PRIVATE}/secrets 2>/dev/null; :")
    paths = [os.fsdecode(path) for path in found.split(b"\0") if path]
    for path in paths:
        data = await shell.housekeep(f"cat -- {shlex.quote(path)}")
        for secret in map(os.fsencode, secrets):
            data = data.replace(secret, b"*" * len(secret))
        await shell.housekeep(f"chmod u+w -- {shlex.quote(path)}; cat > {shlex.quote(path)}", data)
    return [f"Set-up wrote a secret into {path}. It is blanked out in the cache." for path in paths]


class _Log:
    def __init__(self, secrets: list[str], progress: Progress) -> None:
        self._secrets = secrets
        self._progress = progress
        self._partial = b""
        self._output = BoundedOutput(8000)
        self.warnings: list[str] = []

    def add(self, chunk: bytes) -> None:
        *lines, self._partial = (self._partial[-100_000:] + chunk).replace(b"\r", b"\n").split(b"\n")
        for raw in filter(bytes.strip, lines):
            line = redact(raw.decode(errors="replace"), self._secrets)
            _debug_log.debug("%s", line)
            self._output.add(line.encode() + b"\n")
            if line.startswith(WARNING_MARK):
                self.warnings.append(line.removeprefix(WARNING_MARK))
            self._progress(f"Setting up: {line.strip()}")

    def tail(self) -> str:
        return "\n".join(self._output.text().splitlines()[-15:])
