"""Runs that follow the reference fix. They go through the real loop, gate and proof, like any other."""

import asyncio
import contextlib
import itertools
import json
import random
import re
from pathlib import Path
from typing import Any

from ctxagent.agent.events import Listener
from ctxagent.agent.history import History
from ctxagent.agent.issues.issue import Issue
from ctxagent.agent.policies import tool_form
from ctxagent.agent.policies.base import PolicyQuit
from ctxagent.agent.run import Resources, Run, new_start
from ctxagent.agent.run_folder import PATCH_NAME, claimed
from ctxagent.common.diffs import read_hunks
from ctxagent.common.errors import CtxagentError
from ctxagent.common.events import Notice, ignore
from ctxagent.common.files import make_private_folder, write_atomically
from ctxagent.common.leases import temporary_folder
from ctxagent.common.pool import run_pool
from ctxagent.common.text import code_block
from ctxagent.evals.tasks.workbench import Workbench
from ctxagent.sandbox.backends import open_backend
from ctxagent.store.config import AgentConfig, Config, Prices
from ctxagent.store.task import Task
from ctxagent.store.training import Chosen, write_chosen
from ctxagent.store.trajectory import ToolCall, Turn
from ctxagent.store.trajectory_file import TRAJECTORY_NAME
from ctxagent.training.practice.tasks import changed_line

STEPS = 5
# The last two steps are alike in every run, so most runs end with the edit and spend the training on that.
SHARE_TO_THE_END = 0.2

# It prints no duration, so the rollouts of a group stay the same, and share their work, up to the edit.
_TEST = ("bash", {"command": "pytest -qq --tb=no"})
_WORKERS = 2


class Demonstrator:
    kind = "demonstration"
    model = "reference fix"
    sees_images = False
    backend = None

    def __init__(self, tasks: list[Task], share_to_the_end: float = SHARE_TO_THE_END) -> None:
        self._tasks = tasks
        self._share_to_the_end = share_to_the_end
        self.window: int | None = None
        self.prices: Prices | None = None

    async def act(self, history: History) -> Turn:
        task = next(task for task in self._tasks if f"\n{task.problem_statement}\n" in history.task)
        if len(history.steps) == 3 and random.Random(task.instance_id).random() >= self._share_to_the_end:
            raise PolicyQuit
        name, arguments = _action(task, [step.replies[0].shown_output for step in history.steps])
        calls = tool_form.with_ids([ToolCall(id="", name=name, arguments=json.dumps(arguments))], history)
        return Turn(text=_rewrite(task) if name == "edit" else "", calls=calls)


def _action(task: Task, outputs: list[str]) -> tuple[str, dict[str, Any]]:
    assert task.origin
    path, _, function = task.origin.function.partition("::")
    if len(outputs) in (0, 3):
        return _TEST
    if len(outputs) == 1:
        return "view", {"path": path}
    if len(outputs) == 2:
        failures = re.findall(r"FAILED \S+", outputs[0])
        failure = next(each for each in failures if each.endswith(f"::test_{function}"))
        broken, sound = changed_line(task)
        evidence = [{"source": "o1", "quote": failure}, {"source": "o2", "quote": broken.strip()}]
        before = "" if outputs[1].count(broken.strip()) == 1 else _line_above(task)
        old, new = ((before + line).strip() for line in (broken, sound))
        return "edit", {"path": path, "old": old, "new": new, "evidence": evidence}
    return "submit", {"summary": f"Fix {function}.", "proof": "o4"}


def _rewrite(task: Task) -> str:
    """Write the function out as it should be, down to the line that changes.

    A tiny model can seldom point at a faulty line, but as it copies code it often writes the right token in its place.
    """
    assert task.origin and task.path
    path, _, function = task.origin.function.partition("::")
    (hunk,) = read_hunks(task.patch)
    last = hunk.new_start + next(number for number, line in enumerate(hunk.lines) if line.startswith("-"))
    lines = Path(task.path, path).read_text("utf-8").split("\n")[:last]
    first = next(number for number, line in enumerate(lines) if line.startswith(f"def {function}("))
    return "The code should read:\n" + code_block("\n".join(lines[first:]), "python")


def _line_above(task: Task) -> str:
    return task.patch.partition(f"\n-{changed_line(task)[0]}\n")[0].rpartition("\n")[2][1:] + "\n"


async def demonstrate(tasks: list[Task], out: Path, config: Config, listener: Listener) -> None:
    """Write a run for each task into `out`, or resume, and choose those for `sft` whose patch is the reference fix."""
    settings = Config(sandbox=config.sandbox, agent=AgentConfig(prompt="bare", max_steps=STEPS))
    policy, left = Demonstrator(tasks), [task for task in tasks if not (out / task.instance_id / PATCH_NAME).exists()]
    done = itertools.count(len(tasks) - len(left) + 1)
    with claimed(out), contextlib.closing(await asyncio.to_thread(open_backend, config.sandbox)) as backend:
        bench = Workbench(backend, settings.environment, lambda text: listener(Notice(text, transient=True)))

        async def run(task: Task) -> None:
            with temporary_folder() as work:
                async with bench.stage(task) as stage:
                    environment = await bench.for_agent(task, stage)
                    start = new_start(task.repo, None, environment.snapshot, Issue(task.problem_statement, None))
                    resources = Resources(policy, environment, backend.name, only_proof=True)
                    result = await Run(start, environment.snapshot, settings, work, ignore).execute(resources)
                if result.error:
                    raise CtxagentError(result.error)
                for name in (TRAJECTORY_NAME, PATCH_NAME):
                    write_atomically(make_private_folder(out / task.instance_id) / name, (work / name).read_bytes())
            listener(Notice(f"Demonstrations: {next(done)} of {len(tasks)}", transient=True))

        await run_pool(left, run, _WORKERS)
        fixed = (task for task in tasks if (out / task.instance_id / PATCH_NAME).read_text() == task.patch)
        write_chosen(out, (Chosen(run=task.instance_id, by=policy.model, task=task.instance_id) for task in fixed))
