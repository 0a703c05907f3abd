"""Best-of-8 beside one attempt, against a server that has room and takes a fixed time to answer. No judge is asked.

    python benchmarks/best_of_speed.py [STEPS...]

It is the worst case: all fixes and all proofs differ, and all attempts end together, so 56 proofs run at the end.
Each time is that of the whole command, on a warm environment cache.
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from batch_speed import DELAY_SECONDS, Script, answer, script

SIZE = 8
TEST = """\
import unittest
from calc import add
class Add(unittest.TestCase):
    def test_add(self): self.assertEqual(add(2, 3), 5)
"""


async def timed(folder: Path, size: int, steps: int) -> float:
    def script_for(body: bytes) -> Script:
        seed = json.loads(body)["seed"]
        return script(steps, f"a + b + {seed} - {seed}", f"PYTHONHASHSEED={seed} python -m unittest test_calc")

    async with await asyncio.start_server(lambda *streams: answer(*streams, script_for), "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        options = ["--base-url", url, "--best-of", str(size), "--judge", "none", "--set", "model.seed=0", "--json"]
        command = [Path(sys.executable).with_name("ctxagent"), "solve", folder, "add is wrong.", *options]
        began = time.monotonic()
        process = await asyncio.create_subprocess_exec(
            *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.DEVNULL
        )
        result = json.loads((await process.communicate())[0])
        seconds = time.monotonic() - began
    assert result["status"] == "proven", result
    if size > 1:
        assert [(e["fix"], len(e["passes"])) for e in result["best_of"]["entries"]] == [
            (n + 1, size) for n in range(size)
        ]
    return seconds


async def measure(folder: Path, lengths: list[int]) -> None:
    folder.mkdir()
    (folder / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    (folder / "test_calc.py").write_text(TEST)
    await timed(folder, 1, 4)
    for steps in lengths:
        one, many = await timed(folder, 1, steps), await timed(folder, SIZE, steps)
        times = f"one attempt {one:.1f} s, best of {SIZE} {many:.1f} s, ratio {many / one:.2f}"
        print(f"{steps} steps of {DELAY_SECONDS} s: {times}; load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"CTXAGENT_HOME": f"{name}/state", "CTXAGENT_SANDBOX_KIND": "bubblewrap"}
        asyncio.run(measure(Path(name, "repo"), [*map(int, sys.argv[1:])] or [37, 8]))


if __name__ == "__main__":
    main()
