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
from ctxagent.store.task import Task
from ctxagent.training.practice.build import Practice
from ctxagent.training.practice.demonstrations import Demonstrator
from ctxagent.training.practice.tasks import changed_line

FUNCTIONS = 28
SLIPS = [(r" \+ ", " * "), (" - ", " + "), (r" \* ", " + "), (" //? ", " * "), (" <=? ", " > "), (" >=? ", " < ")]
SLIPS += [(" == ", " >= "), (" and ", " or "), (r"\b\d+\b", "7"), ("return ", "return not ")]


def with_wrong_fix(task: Task) -> Task | None:
    """Its patch changes the broken line in another way."""
    broken, sound = changed_line(task) or ("", "")
    lines = sorted({re.sub(old, new, broken, count=1) for old, new in SLIPS} - {broken, sound})
    wrong = random.Random(task.instance_id).choice(lines) if lines else None
    return wrong and updated(task, patch=task.patch.replace(f"+{sound}\n", f"+{wrong}\n"))


def mistakes(tasks: Path, out: Path) -> None:
    """Like the practice demonstrations, with a wrong edit."""
    spoiled = [(task, wrong) for task in TaskSet(str(tasks)) if (wrong := with_wrong_fix(task))]
    out.mkdir(parents=True, exist_ok=True)
    (file := out.with_suffix(".jsonl")).write_text("".join(task.model_dump_json() + "\n" for task, _ in spoiled))
    config = load_config(overrides={"agent": {"prompt": "bare", "max_steps": 4}})
    job = Job(config, "ctxagent", 60, grading_network=False, out=out)
    policy = Demonstrator([wrong for _, wrong in spoiled])
    asyncio.run(Batch(job, TaskSet(str(file)), 1, 1, None, None, ignore, ignore, ignore, policy).run())


def write_runs(out: Path) -> tuple[Path, list[Path]]:
    """The file of tasks, and the folders of right and of wrong runs."""
    practice = Practice(FUNCTIONS, load_config(), ignore)
    tasks, right = asyncio.run(practice.tasks("train")), asyncio.run(practice.demonstrations("train"))
    mistakes(tasks, out)
    return tasks, [right, out]
