"""What the speed benchmarks share: a one-line bug, a server that fixes it by script, and ways to measure a command."""

import asyncio
import contextlib
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CTXAGENT = Path(sys.executable).with_name("ctxagent")
USUAL_STEPS = 37  # The median of 251 recorded runs on SWE-bench.
ISSUE = "add is wrong."
CHECK = "python3 -S -c 'import calc; assert calc.add(2, 3) == 5'"
FILES = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "test_calc.py": "import calc\ndef test_add(): assert calc.add(2, 3) == 5\n",
}
RUN_TEST = "python -S -c 'import test_calc; test_calc.test_add()' && echo PASSED test_calc.py::test_add"

Script = list[tuple[str, dict[str, Any]]]


def script(steps: int, fixed: str = "a + b", check: str = CHECK) -> Script:
    evidence = [{"source": "o1", "quote": "return a - b"}]
    return [
        ("view", {"path": "calc.py"}),
        *(("bash", {"command": f"grep -n add calc.py # {number}"}) for number in range(steps - 4)),
        ("edit", {"path": "calc.py", "old": "a - b", "new": fixed, "evidence": evidence}),
        ("bash", {"command": check}),
        ("submit", {"summary": "Fixed.", "proof": f"o{steps - 1}"}),
    ]


def write_repo(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


def write_tasks(folder: Path, count: int) -> Path:
    """Each issue ends with its task's number."""
    write_repo(folder / "repo")
    row = {"path": "repo", "pip": [], "test_cmd": RUN_TEST, "FAIL_TO_PASS": ["test_calc.py::test_add"]}
    rows = (row | {"instance_id": f"task-{n}", "problem_statement": f"{ISSUE} Task {n}."} for n in range(count))
    (file := folder / "tasks.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return file


@dataclass
class Server:
    """`times` holds when each completion was asked for."""

    script_for: Callable[[bytes], Script]
    delay: float = 0
    url: str = ""
    times: list[float] = field(default_factory=list)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Server"]:
        async with await asyncio.start_server(self._converse, "127.0.0.1", backlog=1024) as listening:
            self.url = f"http://127.0.0.1:{listening.sockets[0].getsockname()[1]}/v1"
            yield self

    async def complete(self, body: bytes) -> bytes:
        self.times.append(time.monotonic())
        await asyncio.sleep(self.delay)
        name, arguments = self.script_for(body)[body.count(b'"assistant"')]
        call = {"id": "call", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        choice = {"index": 0, "finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": [call]}}
        return response({"choices": [choice]})

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                if head.startswith(b"post"):
                    length = int(head.split(b"content-length: ")[1].split(b"\r")[0])
                    writer.write(await self.complete(await reader.readexactly(length)))
                else:
                    writer.write(response({"data": [{"id": "scripted"}]}))


def response(reply: dict[str, Any], status: int = 200) -> bytes:
    data = json.dumps(reply).encode()
    head = f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


@dataclass
class Measured:
    began: float
    seconds: float
    peak_mb: float
    output: bytes


async def measured(command: Sequence[object], *, sample_every: float | None = None, **options: Any) -> Measured:
    """Run a command that must succeed. Reading its memory slows it, so that happens only if asked for."""
    began, peak = time.monotonic(), 0.0
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*map(str, command), **streams, **options)
    ending = asyncio.ensure_future(process.communicate())
    while not (await asyncio.wait([ending], timeout=sample_every))[0]:
        peak = max(peak, await asyncio.to_thread(memory_mb, process.pid))
    output, errors = ending.result()
    assert process.returncode == 0, (output + errors)[-3000:].decode(errors="replace")
    return Measured(began, time.monotonic() - began, peak, output)


def descendants(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for file in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, file.read_text().split()):
                yield child
                yield from descendants(child)


def memory_mb(pid: int) -> float:
    """The proportional set size of a process and all below it."""
    kilobytes = 0
    for each in (pid, *descendants(pid)):
        with contextlib.suppress(OSError, IndexError):
            kilobytes += int(Path(f"/proc/{each}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return kilobytes / 1024


def report(name: str, unit: str, rounds: Sequence[tuple[float, float]]) -> None:
    """Medians, and a 95% bootstrap interval for the median of the rounds' ratios."""
    ratios = [ours / theirs for ours, theirs in rounds]
    draws = random.Random(0)
    medians = sorted(statistics.median(draws.choices(ratios, k=len(ratios))) for _ in range(2000))
    ours, theirs = (f"{statistics.median(side):8.2f} {unit:<2}" for side in zip(*rounds, strict=True))
    interval = f"{statistics.median(ratios):.3f} [{medians[50]:.3f}, {medians[1949]:.3f}]"
    print(f"{name:<44} {ours} against {theirs}   ratio {interval}, n={len(rounds)}", flush=True)
