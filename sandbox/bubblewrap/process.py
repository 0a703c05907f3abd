"""One `bwrap` process with the driver inside."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from pathlib import Path
from typing import Self

from ctxagent.sandbox.shell import Shell
from ctxagent.store.errors import DiskFullError, SandboxError

ISOLATION = [
    *("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--new-session", "--as-pid-1"),
    *("--proc", "/proc", "--dev", "/dev"),
]


class SandboxProcess:
    def __init__(self, process: asyncio.subprocess.Process, requests: socket.socket) -> None:
        self._process = process
        self._requests = requests
        self.shell = Shell(self)
        self.driver_pid = 0

    @classmethod
    async def start(cls, command: list[str], driver: str, variables: dict[str, str], folder: Path) -> Self:
        # Killed while it starts, bwrap can leave a child that holds the output open, and closing would wait for ever.
        starting = asyncio.ensure_future(cls._start(command, driver, variables, folder))
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            with contextlib.suppress(SandboxError):
                await (await starting).close()
            raise

    @classmethod
    async def _start(cls, command: list[str], driver: str, variables: dict[str, str], folder: Path) -> Self:
        # A socket, because commands could write into a pipe through /proc/1/fd.
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        with theirs, (folder / "info.json").open("wb") as info:
            process = await asyncio.create_subprocess_exec(
                *(*command, "--info-fd", str(info.fileno()), "--remount-ro", "/", "--chdir", "/"),
                *("bash", "--norc", "-c", driver, "sandbox"),
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                pass_fds=[info.fileno()],
                env=variables,
                start_new_session=True,
            )
        started = cls(process, ours)
        try:
            await started.shell.stream(":", lambda _: None, timeout=60)
            started.driver_pid = json.loads((folder / "info.json").read_bytes())["child-pid"]
        except BaseException as error:
            await started.close()
            if isinstance(error, SandboxError | ValueError) and os.statvfs(folder).f_bavail == 0:
                raise DiskFullError(str(folder)) from None
            raise
        return started

    async def send(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` then brings bwrap's last words.
            await asyncio.get_running_loop().sock_sendall(self._requests, data)

    async def receive(self) -> bytes:
        assert self._process.stdout
        return await self._process.stdout.read(1 << 18)

    async def close(self) -> None:
        self._requests.close()
        if self._process.returncode is None:
            # The kernel ends a PID namespace with its first process, and bwrap waits for that.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.driver_pid or self._process.pid, signal.SIGKILL)
        while await self.receive():
            pass
        await self._process.wait()
