"""Runs for the judge study, graded by their tasks' tests."""

import asyncio
import random
import re
from pathlib import Path

from ctxagent.common.events import ignore
from ctxagent.common.records import updated
from ctxagent.evals.batch.attempt import Job
from ctxagent.evals.batch.run import Batch
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.store import load_config
from ctxagent.store.records import write_lines
from ctxagent.store.task import Task
from ctxagent.training.practice.build import Practice
from ctxagent.training.practice.demonstrations import STEPS, Demonstrator
from ctxagent.training.practice.tasks import changed_line

FUNCTIONS = 28
SLIPS = [(r" \+ ", " * "), (" - ", " + "), (r" \* ", " + "), (" //? ", " * "), (" <=? ", " > "), (" >=? ", " < ")]
SLIPS += [(" == ", " >= "), (" and ", " or "), (r"\b\d+\b", "7"), ("return ", "return not ")]


def with_wrong_fix(task: Task) -> Task | None:
    """Its patch changes the broken line in another way."""
    broken, sound = changed_line(task)
    lines = sorted({re.sub(old, new, broken, count=1) for old, new in SLIPS} - {broken, sound})
    wrong = random.Random(task.instance_id).choice(lines) if lines else None
    return wrong and updated(task, patch=task.patch.replace(f"+{sound}\n", f"+{wrong}\n"))


def graded_runs(tasks: list[Task], followed: list[Task], out: Path) -> None:
    """Run the practice demonstrations to their end, with the patches of `followed`, and grade them."""
    write_lines(file := out.with_suffix(".jsonl"), tasks)
    out.mkdir(parents=True, exist_ok=True)
    config = load_config(overrides={"agent": {"prompt": "bare", "max_steps": STEPS}})
    job = Job(config, "ctxagent", 60, grading_network=False, out=out)
    policy = Demonstrator(followed, share_to_the_end=1)
    asyncio.run(Batch(job, TaskSet(str(file)), 1, 1, None, None, ignore, ignore, ignore, policy).run())


def write_runs(out: Path) -> tuple[Path, list[Path]]:
    """The file of tasks, and the folders of right and of wrong runs."""
    file = asyncio.run(Practice(FUNCTIONS, load_config(), ignore).tasks("train"))
    tasks, right = list(TaskSet(str(file)))[:FUNCTIONS], out.with_name(f"{out.name}-right")
    spoiled = [(task, wrong) for task in tasks if (wrong := with_wrong_fix(task))]
    graded_runs(tasks, tasks, right)
    graded_runs([task for task, _ in spoiled], [wrong for _, wrong in spoiled], out)
    return file, [right, out]
