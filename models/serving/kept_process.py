"""A long-lived program that never outlives this process, however this process ends."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

# Runs the program as its child, and stops the whole process group once its input closes, as it does when we die.
_KEEPER = 'exec 3<&0; "$@" </dev/null & (read -r _ <&3; trap "" TERM; kill 0; sleep 20; kill -KILL 0) & wait %1'


@contextlib.asynccontextmanager
async def kept_process(
    command: Sequence[str], log: Path, env: Mapping[str, str]
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Run a program until the block ends, and append its output to `log`."""
    with log.open("ab") as output:
        process = await asyncio.create_subprocess_exec(
            *("bash", "-c", _KEEPER, "keeper", *command),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        await _stop(process)


async def _stop(process: asyncio.subprocess.Process) -> None:
    """Ask the program's processes to end, and kill those that are left after a while."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        try:
            for _ in range(150 if process.returncode is None else 5):
                await asyncio.sleep(0.1)
                os.killpg(process.pid, 0)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    await process.communicate()
