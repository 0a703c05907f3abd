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
from pathlib import Path

from scripted import CTXAGENT, ISSUE, USUAL_STEPS, Script, Server, measured, script, write_repo

SIZE = 8
DELAY_SECONDS = 2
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

    async with Server(script_for, DELAY_SECONDS).running() as server:
        options = ["--base-url", server.url, "--best-of", size, "--judge", "none", "--set", "model.seed=0", "--json"]
        run = await measured([CTXAGENT, "solve", folder, ISSUE, *options])
    result = json.loads(run.output)
    assert result["status"] == "proven", result
    if size > 1:
        assert [(e["fix"], len(e["passes"])) for e in result["best_of"]["entries"]] == [
            (n + 1, size) for n in range(size)
        ]
    return run.seconds


async def measure(folder: Path, lengths: list[int]) -> None:
    (write_repo(folder) / "test_calc.py").write_text(TEST)
    await timed(folder, 1, 4)
    for steps in lengths:
        one, many = await timed(folder, 1, steps), await timed(folder, SIZE, steps)
        times = f"one attempt {one:.1f} s, best of {SIZE} {many:.1f} s, ratio {many / one:.2f}"
        print(f"{steps} steps of {DELAY_SECONDS} s: {times}; load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"CTXAGENT_HOME": f"{name}/state", "CTXAGENT_SANDBOX_KIND": "bubblewrap"}
        asyncio.run(measure(Path(name, "repo"), [*map(int, sys.argv[1:])] or [USUAL_STEPS, 8]))


if __name__ == "__main__":
    main()
