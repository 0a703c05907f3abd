"""A batch's wall time beside the ideal, and its memory, against a server that takes a fixed time to answer.

    python benchmarks/batch_speed.py [TASKS [STEPS]]

128 episodes run at once. Each views a file, runs commands, fixes a bug with evidence, proves it and is graded.
The ideal is the server's delays alone. The time is that of the whole command, on a warm environment cache.
"""

import asyncio
import json
import math
import os
import sys
import tempfile
from pathlib import Path

from scripted import CTXAGENT, USUAL_STEPS, Server, measured, script, write_tasks

WORKERS = 128
DELAY_SECONDS = 2


async def measure(folder: Path, tasks: int, steps: int) -> None:
    common = ["--tasks", write_tasks(folder, tasks), "--sandbox", "bubblewrap"]
    await measured([CTXAGENT, "tasks", "prepare", *common, "--limit", 1])
    async with Server(lambda _: script(steps), DELAY_SECONDS).running() as server:
        options = [*common, "--base-url", server.url, "--workers", WORKERS, "--out", folder / "out", "--json"]
        batch = await measured([CTXAGENT, "eval", "swebench", *options], sample_every=5)
    summary, ideal = json.loads(batch.output), math.ceil(tasks / WORKERS) * steps * DELAY_SECONDS
    assert len(summary["resolved_ids"]) == summary["agent"]["proven"] == tasks
    episode = summary["agent"]["mean_seconds"] / (steps * DELAY_SECONDS)
    print(f"{tasks} tasks of {steps} steps: {batch.seconds:.1f} s against {ideal} s, ratio {batch.seconds / ideal:.3f}")
    print(f"mean episode against its ideal: {episode:.3f}; peak memory {batch.peak_mb:.0f} MB")


def main() -> None:
    tasks, steps = [*map(int, sys.argv[1:]), *(WORKERS, USUAL_STEPS)[len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as name:
        os.environ["CTXAGENT_HOME"] = f"{name}/state"
        asyncio.run(measure(Path(name), tasks, steps))


if __name__ == "__main__":
    main()
