"""Running a recipe's script in a sandbox that has the network, and leaving no secret behind."""

import logging
import os
import shlex

from ctxagent.common.errors import DiskFullError, SandboxError
from ctxagent.common.text import SHORTEST_SECRET, redact
from ctxagent.sandbox.contract import Progress
from ctxagent.sandbox.environments.grants import PRIVATE, Grants
from ctxagent.sandbox.environments.python import WARNING_MARK
from ctxagent.sandbox.environments.recipe import ENV
from ctxagent.sandbox.files import ROOT, File, pack
from ctxagent.sandbox.output import BoundedOutput
from ctxagent.sandbox.shell import Shell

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

_debug_log = logging.getLogger(__name__)


async def run_setup(
    shell: Shell, script: str, grants: Grants, *, kept: list[str], timeout: float, progress: Progress
) -> list[str]:
    """Run the set-up script, and return warnings for the user. `kept` are the folders that go into the cache."""
    secrets = sorted((secret for secret in grants.secrets if len(secret) >= SHORTEST_SECRET), key=len, reverse=True)
    # Values travel in a file, since any user of the host can read a command line.
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in grants.variables.items())
    private = grants.files | {f"{PRIVATE}/variables": os.fsencode(exports)}
    private[f"{PRIVATE}/secrets"] = os.fsencode("\n".join(secrets))
    # The pause is longer than a tick of the clock that stamps files.
    unpack = f"tar -xPm --no-same-owner -f - && touch {PRIVATE}/began && sleep 0.02"
    await shell.housekeep(unpack, pack({path: File(data) for path, data in private.items()}))

    log = _Log(secrets, progress)
    command = f". {PRIVATE}/variables && cd {ROOT} && exec bash -c {shlex.quote(script)}"
    code = await shell.stream(command, log.add, timeout=timeout)
    log.add(b"\n")
    if code != 0:
        if "No space left" in log.tail():
            raise DiskFullError("during set-up")
        problem = f"ran past {timeout:g} s (`sandbox.setup_timeout`)" if code is None else f"exited with {code}"
        raise SandboxError(
            f"Set-up {problem}. Pass a command that works with --setup (`--setup true` installs nothing), "
            f"or a ready image with --image. {_held_back(grants)}Its output ended:\n{log.tail()}"
        )
    # The cache serves later trees too, and must not hold this one's code.
    await shell.housekeep(f"find {ROOT} -name __pycache__ -type d -prune -exec rm -rf {{}} +; :")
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
