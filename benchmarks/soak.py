"""A batch under kills, time-outs and server errors, and then a search for what it left behind. Linux only.

    python benchmarks/soak.py [EPISODES]

The command is killed or interrupted at random and run again, until it finishes. Meanwhile sandboxes are killed from
outside, commands hang or kill all that they see, and the server fails in five ways. It exits 1 if anything is amiss.
"""

import asyncio
import contextlib
import ctypes
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from scripted import CTXAGENT, Script, Server, descendants, response, script, write_tasks

from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.store import read_trajectory

STEPS, WORKERS, TIME_LIMIT = 6, 24, 8
SERVER_FAULT_RATE = 0.04
HOSTILE_COMMANDS = {
    0: "setsid sleep 9999 & sleep 9999",
    1: "(setsid nohup sleep 9999 &); kill -9 -1",
    2: "yes | head -c 20000000",
}
PR_SET_CHILD_SUBREAPER = 36

chance = random.Random(0)
faults: Counter[str] = Counter()


def script_for(body: bytes) -> Script:
    actions, number = script(STEPS), int(re.findall(rb"Task (\d+)", body)[0])
    if command := HOSTILE_COMMANDS.get(number % 15):
        actions[1] = "bash", {"command": command}
    return actions


class FailingServer(Server):
    async def complete(self, body: bytes) -> bytes:
        if chance.random() >= SERVER_FAULT_RATE:
            return await super().complete(body)
        faults[f"server: {(fault := chance.choice(['500', '429', 'no JSON', 'hang-up', 'silence']))}"] += 1
        if fault.isdigit():
            return response({"error": {"message": "Try later."}}, int(fault))
        if fault == "no JSON":
            return b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>"
        await asyncio.sleep(TIME_LIMIT + 1 if fault == "silence" else 0)
        raise ConnectionError


def program_of(pid: int) -> str:
    """Empty once the process has ended."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().partition(b"\0")[0].decode()
    return ""


async def run_disturbed(command: list[str], seconds: float) -> int | None:
    """The exit code, or None if the command was stopped."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as batch:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            await asyncio.sleep(3)
            if batch.poll() is not None:
                return batch.returncode
            if boxes := [pid for pid in descendants(batch.pid) if program_of(pid).endswith("bwrap")]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(chance.choice(boxes), signal.SIGKILL)
                    faults["sandbox: SIGKILL"] += 1
        stop = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
        faults[f"command: {stop.name}"] += 1
        batch.send_signal(stop)
        await asyncio.to_thread(batch.wait, 120)
    return None


async def left_running(folder: Path) -> list[str]:
    """Orphans come to this process, so whatever outlived the command is below it."""
    await asyncio.sleep(2)
    found = [f"process {pid}, {name}" for pid in descendants(os.getpid()) if (name := program_of(pid))]
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    for table in Path("/proc").glob("[0-9]*/mountinfo"):
        with contextlib.suppress(OSError):
            found += [f"a mount in {table}"] if str(folder) in table.read_text() else []
    return found


def damage(batch: BatchFolder, count: int) -> Iterator[str]:
    outcomes = {outcome.instance_id: outcome.status for outcome in batch.outcomes()}
    for name in (f"task-{number}" for number in range(count)):
        run = read_trajectory(folder := batch.attempt(name, 1))
        found = outcomes.get(name), run.end and run.end.status, [step.number for step in run.steps]
        if found != ("resolved", "proven", list(range(1, STEPS + 1))):
            yield f"{name}: {found}"
        if b"+    return a + b\n" not in (folder / "patch.diff").read_bytes():
            yield f"{name}: another patch"
        faults["command: timed out"] += sum(reply.exit_code == 124 for step in run.steps for reply in step.replies)


def unreadable(out: Path) -> Iterator[str]:
    for path in out.rglob("*.json*"):
        try:
            list(map(json.loads, path.read_bytes().splitlines() if path.suffix == ".jsonl" else [path.read_bytes()]))
        except ValueError:
            yield f"{path.relative_to(out)} is damaged"


async def soak(folder: Path, count: int) -> list[str]:
    out, problems = folder / "out", []
    async with FailingServer(script_for).running() as server:
        options = ["--tasks", write_tasks(folder, count), "--base-url", server.url, "--workers", WORKERS, "--out", out]
        options += ["--command-timeout", TIME_LIMIT, "--set", f"model.request_timeout={TIME_LIMIT}"]
        command = list(map(str, [CTXAGENT, "eval", "swebench", "--sandbox", "bubblewrap", *options]))
        code = None
        while code in (None, 3):  # 3: an attempt met a fault on each of its tries.
            code = await run_disturbed(command, chance.uniform(15, 60))
            problems += await left_running(folder)
            done = len(list(out.glob("attempts/*/1/outcome.json")))
            print(f"{done} of {count} episodes, exit code {code}, {len(problems)} problems", flush=True)
    problems += [*damage(BatchFolder(out), count), *unreadable(out)] if code == 0 else [f"exit code {code}"]
    return problems + [f"{path} is left" for path in (*out.rglob(".*"), *folder.glob("state/work/*"))]


def main() -> None:
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would pass on ignoring it.
    with tempfile.TemporaryDirectory() as name:
        os.environ["CTXAGENT_HOME"] = f"{name}/state"
        problems = asyncio.run(soak(Path(name), int(sys.argv[1]) if sys.argv[1:] else 1000))
    print(*(f"{count:5} {fault}" for fault, count in sorted(faults.items())), sep="\n")
    print(*problems, f"{len(problems)} problems", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
