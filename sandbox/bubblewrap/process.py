"""One `bwrap` process with the driver inside, and the watchdog that limits its memory and processes.

The watchdog is needed because `ulimit` does not hold for root, and most users cannot make cgroups.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from ctxagent.common.errors import DiskFullError, SandboxError
from ctxagent.sandbox.contract import Overrun
from ctxagent.sandbox.shell import Shell
from ctxagent.store.config import SandboxConfig

ISOLATION = [
    *("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--new-session", "--as-pid-1"),
    *("--proc", "/proc", "--dev", "/dev"),
]

_POLL_SECONDS = 0.05
_NS_GET_USERNS = 0xB701  # See ioctl_nsfs(2).


class SandboxProcess:
    def __init__(self, process: asyncio.subprocess.Process, requests: socket.socket, folder: Path) -> None:
        self.folder = folder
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
        started = cls(process, ours, folder)
        try:
            await started.shell.stream(":", lambda _: None, timeout=60)
            started.driver_pid = json.loads((folder / "info.json").read_bytes())["child-pid"]
        except BaseException as error:
            await started.close()
            if isinstance(error, SandboxError | ValueError) and os.statvfs(folder).f_bavail == 0:
                raise DiskFullError(str(folder)) from None
            raise
        return started

    @contextlib.contextmanager
    def sharing_its_network(self, command: list[str]) -> Iterator[list[str]]:
        """Turn a `bwrap` command into one that gets this sandbox's loopback, and no other network."""
        if not (nsenter := shutil.which("nsenter")):
            raise SandboxError("Services need `nsenter`. Install it, as in `apt install util-linux`, or use Docker.")
        # bwrap nests two user namespaces, and only from the outer one can its network be entered.
        with open(f"/proc/{self.driver_pid}/ns/net", "rb") as network:
            owner = fcntl.ioctl(network, _NS_GET_USERNS)
            try:
                ours = f"/proc/{os.getpid()}/fd"
                entering = [f"--user={ours}/{owner}", f"--net={ours}/{network.fileno()}", "--preserve-credentials"]
                yield [nsenter, *entering, *command, "--share-net"]
            finally:
                os.close(owner)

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


async def watch(driver_pid: int, config: SandboxConfig, overrun: Overrun) -> None:
    """Until cancelled, have the driver kill every process whenever a limit is passed."""
    processes = f"/proc/{driver_pid}/root/proc"
    with contextlib.suppress(OSError):  # The sandbox is gone, which its shell reports.
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if limit := _passed_limit(processes, config):
                overrun.limit = overrun.limit or limit
                os.kill(driver_pid, signal.SIGUSR1)


def _passed_limit(processes: str, config: SandboxConfig) -> str | None:
    pids = [name for name in os.listdir(processes) if name.isdigit()]
    if len(pids) > config.max_processes:
        return "processes"
    # Resident size counts shared pages once for each process, so it only says when the exact figure is worth reading.
    for file, fields in (("status", (b"RssAnon:", b"RssShmem:")), ("smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:"))):
        if sum(_kilobytes(f"{processes}/{pid}", file, fields) for pid in pids) <= config.memory_mb * 1024:
            return None
    return "memory"


def _kilobytes(process: str, file: str, fields: tuple[bytes, ...]) -> int:
    try:
        with open(f"{process}/{file}", "rb") as lines:
            sizes = [int(line.split()[1]) for line in lines if line.startswith(fields)]
    except OSError:
        sizes = []
    if not sizes and file != "status":  # Older kernels lack these fields.
        return _kilobytes(process, "status", (b"RssAnon:", b"RssShmem:"))
    return sum(sizes)
