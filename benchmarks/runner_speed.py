"""The time of a test run whose results are read, beside the bare command in the same sandbox.

python benchmarks/runner_speed.py [REPO [COMMAND [ROUNDS]]]
"""

import asyncio
import contextlib
import sys
import time
from pathlib import Path

from scripted import report

from ctxagent.agent.proof.runners import Suite
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.environments.recipe import choose_recipe
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.config import EnvironmentConfig, SandboxConfig

EXAMPLE = Path(__file__).parents[1] / "examples/kitchen"


async def measure(repo: str = str(EXAMPLE), command: str = "pytest", rounds: str = "15") -> None:
    with contextlib.ExitStack() as stack:
        backend = stack.enter_context(contextlib.closing(open_backend(SandboxConfig())))
        snapshot = stack.enter_context(contextlib.closing(take_snapshot(Path(repo))))
        environment = await backend.prepare(snapshot, choose_recipe(snapshot, EnvironmentConfig()), print)
        stack.callback(environment.close)
        times = []
        async with await Workspace.start(environment) as workspace:
            for _ in range(int(rounds) + 1):
                began = time.monotonic()
                await workspace.run(command, timeout=600)
                bare = time.monotonic() - began
                run = await Suite(command, snapshot).run(workspace, timeout=600)
                times.append((run.seconds, bare))
        report(f"{command}, {len(run.results)} results", "s", times[1:])  # The first round only warms the caches.


if __name__ == "__main__":
    asyncio.run(measure(*sys.argv[1:]))
