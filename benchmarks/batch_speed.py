"""A batch's wall time beside the ideal, and its memory, against a server that takes a fixed time to answer.

    python benchmarks/batch_speed.py [TASKS [STEPS]]

128 episodes run at once. Each views a file, runs commands, fixes a bug with evidence, proves it and is graded.
The ideal is the server's delays alone. The time is that of the whole command, on a warm environment cache.
"""

import asyncio
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

WORKERS = 128
DELAY_SECONDS = 2
CHECK = "python -S -c 'import calc; assert calc.add(2, 3) == 5'"
TEST = "import calc\ndef test_add(): assert calc.add(2, 3) == 5\n"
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


async def answer(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, script_for: Callable[[bytes], Script]
) -> None:
    while not reader.at_eof():
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
        except (asyncio.IncompleteReadError, ConnectionError):
            break
        reply: dict[str, Any] = {"data": [{"id": "fixed-delay"}]}
        if head.startswith(b"post"):
            body = await reader.readexactly(int(head.split(b"content-length: ")[1].split(b"\r")[0]))
            await asyncio.sleep(DELAY_SECONDS)
            name, arguments = script_for(body)[body.count(b'"assistant"')]
            call = {"id": "call", "function": {"name": name, "arguments": json.dumps(arguments)}}
            reply = {"choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]}
        data = json.dumps(reply).encode()
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data))
    writer.close()


def memory_mb(pid: int) -> float:
    """The proportional set size of a process and all below it."""
    try:
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        children = [
            child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
        ]
        return int(rollup.split("Pss:")[1].split()[0]) / 1024 + sum(memory_mb(int(child)) for child in children)
    except (OSError, IndexError):
        return 0


async def measure(folder: Path, tasks: int, steps: int) -> None:
    (folder / "repo").mkdir()
    (folder / "repo/calc.py").write_text("def add(a, b):\n    return a - b\n")
    (folder / "repo/test_calc.py").write_text(TEST)
    row = {"problem_statement": "add is wrong.", "path": "repo", "pip": [], "test_cmd": RUN_TEST}
    row["FAIL_TO_PASS"] = ["test_calc.py::test_add"]
    rows = (json.dumps(row | {"instance_id": f"task-{number}"}) + "\n" for number in range(tasks))
    (folder / "tasks.jsonl").write_text("".join(rows))
    program, common = Path(sys.executable).with_name("ctxagent"), ["--tasks", "tasks.jsonl", "--sandbox", "bubblewrap"]
    subprocess.run([program, "tasks", "prepare", *common, "--limit", "1"], cwd=folder, check=True, capture_output=True)

    server = await asyncio.start_server(
        lambda *streams: answer(*streams, lambda _: script(steps)), "127.0.0.1", backlog=1024
    )
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
    options = [*common, "--base-url", url, "--workers", str(WORKERS), "--out", "out"]
    began, peak = time.monotonic(), 0.0
    with subprocess.Popen(
        [program, "eval", "swebench", *options], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as batch:
        for tick in range(1 << 30):
            if batch.poll() is not None:
                break
            peak = max(peak, await asyncio.to_thread(memory_mb, batch.pid)) if tick % 50 == 0 else peak
            await asyncio.sleep(0.1)
    seconds, ideal = time.monotonic() - began, math.ceil(tasks / WORKERS) * steps * DELAY_SECONDS
    summary = json.loads((folder / "out/summary.json").read_text())
    assert len(summary["resolved_ids"]) == summary["agent"]["proven"] == tasks
    episode = summary["agent"]["mean_seconds"] / (steps * DELAY_SECONDS)
    print(f"{tasks} tasks of {steps} steps: {seconds:.1f} s against {ideal} s, ratio {seconds / ideal:.3f}")
    print(f"mean episode against its ideal: {episode:.3f}; peak memory {peak:.0f} MB")


def main() -> None:
    tasks, steps = [*map(int, sys.argv[1:]), *(WORKERS, 37)[len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as name:
        os.environ["CTXAGENT_HOME"] = f"{name}/state"
        asyncio.run(measure(Path(name), tasks, steps))


if __name__ == "__main__":
    main()
