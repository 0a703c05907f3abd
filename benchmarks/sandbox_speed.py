"""A step's overhead beside mini-swe-agent's, and a fork's time beside a copy's, on a large repository and a tiny one.

    python benchmarks/sandbox_speed.py LARGE_REPO

Both agents run their real loop in bubblewrap, with a model that answers at once, and write their trajectory at each
step. The command is `true`, so a step is all overhead. The two take turns, so that both meet the same machine.
"""

import asyncio
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from scripted import report

from ctxagent.agent.episode import Episode
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.history import History
from ctxagent.agent.loop import run_loop
from ctxagent.agent.tools.toolbox import Toolbox
from ctxagent.common.events import ignore
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.environments.recipe import choose_recipe
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.config import AgentConfig, EnvironmentConfig, Prices, SandboxConfig
from ctxagent.store.trajectory import ToolCall, Turn
from ctxagent.store.trajectory_file import TrajectoryWriter

ROUNDS = 15
STEPS = 40
COMMANDS = [f"true {number}" for number in range(STEPS + 1)]


class InstantPolicy:
    kind = model = "instant"
    window: int | None = None
    prices: Prices | None = None
    sees_images = False

    def __init__(self) -> None:
        self.times: list[float] = []

    async def act(self, history: History) -> Turn:
        self.times.append(time.perf_counter())
        arguments = json.dumps({"command": COMMANDS[len(history.steps)]})
        return Turn(calls=[ToolCall(id="call", name="bash", arguments=arguments)])


async def our_step(environment: Environment, folder: Path) -> float:
    gate, policy = Gate(environment.snapshot, "issue", "enforce"), InstantPolicy()
    writer = TrajectoryWriter(folder / f"{time.time_ns()}.jsonl", [])
    episode = Episode(gate, AgentConfig(max_steps=len(COMMANDS)), writer.append)
    async with await Workspace.start(environment) as workspace:
        toolbox = Toolbox(workspace, gate, ["bash"], 60, 16_000, Redactor(), lambda: False)
        await run_loop(episode, History("", "", []), policy, toolbox)
    assert all(reply.exit_code == 0 for reply in gate.replies.values())
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(policy.times))


def peer_step(repo: Path, folder: Path) -> float:
    os.environ["MSWEA_SILENT_STARTUP"] = "1"
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments.extra.bubblewrap import BubblewrapEnvironment
    from minisweagent.models.test_models import DeterministicModel, make_output

    times = []

    class TimedModel(DeterministicModel):
        def query(self, *args: object, **kwargs: object) -> dict[str, object]:
            times.append(time.perf_counter())
            return super().query(*args, **kwargs)

    model = TimedModel(outputs=[make_output("", [{"command": command}], cost=0) for command in COMMANDS])
    options = {"system_template": "s", "instance_template": "i", "step_limit": len(COMMANDS), "cost_limit": 0}
    agent = DefaultAgent(model, BubblewrapEnvironment(cwd=str(repo)), output_path=folder / "mini.json", **options)
    agent.run("issue")
    assert sum("<returncode>0" in str(message.get("content")) for message in agent.messages) == len(COMMANDS)
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(times))


async def our_fork(environment: Environment) -> float:
    async with await Workspace.start(environment) as workspace:
        await workspace.run("echo changed >> README.rst", timeout=60)
        await workspace.changes()
        began = time.perf_counter()
        async with await workspace.fork():
            return 1000 * (time.perf_counter() - began)


def plain_copy(repo: Path, folder: Path) -> float:
    began = time.perf_counter()
    subprocess.run(["cp", "-a", "--reflink=never", repo, folder / "copy"], check=True)
    seconds = time.perf_counter() - began
    shutil.rmtree(folder / "copy")
    return 1000 * seconds


async def measure(repo: Path, folder: Path) -> None:
    with contextlib.closing(take_snapshot(repo)) as snapshot:
        recipe = choose_recipe(snapshot, EnvironmentConfig())
        environment = await open_backend(SandboxConfig(kind="bubblewrap")).prepare(snapshot, recipe, ignore)
        size = f"{len(snapshot.paths):,} files"
        steps = [(await our_step(environment, folder), peer_step(repo, folder)) for _ in range(ROUNDS)]
        report(f"step / mini-swe-agent's, {size}", "ms", steps)
        forks = [(await our_fork(environment), plain_copy(repo, folder)) for _ in range(ROUNDS)]
        report(f"fork / cp -a, {size}", "ms", forks)
        environment.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["CTXAGENT_HOME"] = str(folder / "state")
        (folder / "tiny").mkdir()
        (folder / "tiny/README.rst").write_text("One file.\n")
        for repo in (folder / "tiny", Path(sys.argv[1]).resolve()):
            asyncio.run(measure(repo, folder))


if __name__ == "__main__":
    main()
