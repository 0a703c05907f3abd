"""The host's end of `driver.sh`."""

import asyncio
import secrets
import shlex
from collections.abc import Callable, Iterable, Mapping
from importlib import resources
from typing import Protocol

from ctxagent.common.errors import DiskFullError, SandboxError

HOUSEKEEPING_SECONDS = 600
# The driver keeps the time limit. This is how long past it the host waits before it gives the sandbox up.
GRACE_SECONDS = 60
_SHORT_ARGUMENTS = 20_000


class FileOperationError(SandboxError):
    """The sandbox itself still works."""


class Channel(Protocol):
    """The standard input and output of the driver."""

    async def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes:
        """The next bytes of output. Empty once the sandbox is gone."""


def driver_script(variables: Mapping[str, str], max_file_mb: int, *, keeps_processes: bool = False) -> str:
    """Write the driver with its variables. The shell expands their values, so that they can extend the image's."""
    exports = "".join(f'export {name}="{value}"\n' for name, value in variables.items())
    limits = f"ulimit -c 0; ulimit -f {max_file_mb * 1024} 2>/dev/null\n"
    limits += "keeps_processes=yes\n" if keeps_processes else "keeps_processes=\n"
    return exports + limits + resources.files(__package__).joinpath("driver.sh").read_text()


def for_each(paths: Iterable[str], command: str) -> str:
    """A script line that gives any number of paths to `command`."""
    quoted = " ".join(map(shlex.quote, paths))
    if len(quoted) < _SHORT_ARGUMENTS:
        return f"{command} {quoted}" if quoted else ":"
    return f"printf '%s\\0' {quoted} | xargs -0 {command}"


class Shell:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._turn = asyncio.Lock()
        self._unread = b""
        self._in_step = True

    async def stream(
        self, script: str, sink: Callable[[bytes], object], *, timeout: float, stdin: bytes = b""
    ) -> int | None:
        """Run `script`, then kill whatever it left running. Returns its exit code, or None if it timed out.

        After a cancelled call the shell is of no further use.
        """
        marker = secrets.token_hex(12)
        header = f"{marker}\0{max(timeout, 0.01):.3f}\0{len(stdin)}\0{script}\0".encode(errors="surrogateescape")
        async with self._turn:
            if not self._in_step:
                raise SandboxError("The sandbox was interrupted and cannot go on. Continue with --resume.")
            self._in_step = False
            stray, code = bytearray(), bytearray()
            try:
                async with asyncio.timeout(timeout + GRACE_SECONDS):
                    await self._channel.send(header + stdin)
                    await self._read_until(f"\0{marker}\0".encode(), stray.extend)
                    await self._read_until(f"\0{marker}\0".encode(), sink)
                    await self._read_until(b"\0", code.extend)
            except TimeoutError:
                raise SandboxError("The sandbox stopped answering. Continue with --resume.") from None
            except (EOFError, OSError):
                said = (bytes(stray) + self._unread).decode(errors="replace").strip()[-500:] or "no message"
                raise SandboxError(f"The sandbox ended unexpectedly ({said}). Run `ctxagent doctor`.") from None
            self._in_step = True
        return int(code) if code.isdigit() else None

    async def housekeep(self, script: str, stdin: bytes = b"") -> bytes:
        """Run a script of ours, with the system's own tools, and return its output. It must succeed."""
        output = bytearray()
        script = f"PATH=/usr/bin:/bin:$PATH; export LC_ALL=C\n{script}"
        if await self.stream(script, output.extend, timeout=HOUSEKEEPING_SECONDS, stdin=stdin) != 0:
            said = output[-500:].decode(errors="replace").strip()
            if "No space left" in said:
                raise DiskFullError("in the sandbox")
            raise FileOperationError(f"A file operation failed in the sandbox: {said}")
        return bytes(output)

    async def _read_until(self, end: bytes, sink: Callable[[bytes], object]) -> None:
        while (found := self._unread.find(end)) < 0:
            # Hold back only what could be the beginning of `end`.
            held = self._unread.find(b"\0", max(0, len(self._unread) - len(end) + 1))
            held = len(self._unread) if held < 0 else held
            sink(self._unread[:held])
            self._unread = self._unread[held:]
            chunk = await self._channel.receive()
            if not chunk:
                raise EOFError
            self._unread += chunk
        sink(self._unread[:found])
        self._unread = self._unread[found + len(end) :]
