"""Limits on memory and processes. `ulimit` does not hold for root, and most users cannot make cgroups."""

import asyncio
import contextlib
import os
import signal

from ctxagent.sandbox.contract import Overrun
from ctxagent.store.config import SandboxConfig

_POLL_SECONDS = 0.05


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
