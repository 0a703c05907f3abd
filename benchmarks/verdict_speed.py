"""The time of a whole `check`, beside the time that its test commands run.

python benchmarks/verdict_speed.py REPO PATCH [ROUNDS]
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from scripted import report

from ctxagent.agent import check
from ctxagent.agent.proof.forks import Fork
from ctxagent.sandbox.workspace import CommandResult


def covered(spans: list[tuple[float, float]]) -> float:
    """Commands that run at the same time count once."""
    total = reached = 0.0
    for began, ended in sorted(spans):
        total += max(0, ended - max(began, reached))
        reached = max(reached, ended)
    return total


def measure(repo: str, patch: str, rounds: str = "5") -> None:
    spans: list[tuple[float, float]] = []
    run, times = Fork.run, []

    async def timed(fork: Fork, command: str, **options: Any) -> CommandResult:
        began = time.monotonic()
        result = await run(fork, command, **options)
        spans.append((began, time.monotonic()))
        return result

    for _ in range(int(rounds) + 1):
        spans.clear()
        with tempfile.TemporaryDirectory() as out, mock.patch.object(Fork, "run", timed):
            began = time.monotonic()
            result = check(repo, patch=Path(patch).read_bytes(), out=Path(out, "check"))
            times.append((time.monotonic() - began, covered(spans)))
        print(f"{result.status} in {times[-1][0]:.1f} s, with {len(spans)} commands", flush=True)
    report("The verdict, and its commands", "s", times[1:])  # The first round builds the environment.


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    measure(*sys.argv[1:])
