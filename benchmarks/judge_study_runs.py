"""Runs for the judge study, graded by their tasks' tests. `judge_study.py` calls this.

python benchmarks/judge_study_runs.py TRAIN_TASKS TEST_TASKS STARTER_BATCH OUT
"""

import asyncio
import random
import re
import shutil
import sys
from pathlib import Path

from ctxagent.agent.events import ignore
from ctxagent.evals.attempt import Job
from ctxagent.evals.batch import Batch
from ctxagent.evals.batch_folder import BatchFolder
from ctxagent.evals.predictions import Predictions
from ctxagent.evals.tasks.source import TaskSet
from ctxagent.store import load_config
from ctxagent.store.task import Task
from ctxagent.training.practice.build import ALL_FUNCTIONS, Practice
from ctxagent.training.practice.demonstrations import Demonstrator
from ctxagent.training.practice.tasks import changed_line

MISTAKES = 64
SLIPS = [(r" \+ ", " * "), (" - ", " + "), (r" \* ", " + "), (" //? ", " * "), (" <=? ", " > "), (" >=? ", " < ")]
SLIPS += [(" == ", " >= "), (" and ", " or "), (r"\b\d+\b", "7"), ("return ", "return not ")]


def with_wrong_fix(task: Task) -> Task | None:
    """Its patch changes the broken line in another way."""
    broken, sound = changed_line(task) or ("", "")
    lines = sorted({re.sub(old, new, broken, count=1) for old, new in SLIPS} - {broken, sound})
    wrong = random.Random(task.instance_id).choice(lines) if lines else None
    return wrong and task.model_copy(update={"patch": task.patch.replace(f"+{sound}\n", f"+{wrong}\n")})


def run_batch(tasks: list[Task], out: Path, policy: Demonstrator | None, predictions: Predictions | None) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (file := out.with_suffix(".jsonl")).write_text("".join(task.model_dump_json() + "\n" for task in tasks))
    config = load_config(overrides={"agent": {"prompt": "bare", "max_steps": 4}})
    job = Job(config, "ctxagent" if policy else "predictions", 60, grading_network=False, out=out)
    asyncio.run(Batch(job, TaskSet(str(file)), 1, 1, predictions, None, ignore, ignore, ignore, policy).run())


def mistakes(tasks: str, out: Path) -> None:
    """Like the practice demonstrations, with a wrong edit."""
    spoiled = [(task, wrong) for task in TaskSet(tasks) if (wrong := with_wrong_fix(task))][:MISTAKES]
    run_batch([task for task, _ in spoiled], out, Demonstrator([wrong for _, wrong in spoiled]), None)


def earlier_tries(tasks: str, starter: BatchFolder, out: Path) -> None:
    """For each task that the starter policy resolved in the end, its first try that left a patch."""
    tries = {}
    for outcome in starter.outcomes():
        patches = sorted(starter.attempt(outcome.instance_id, 1).glob("earlier-*/patch.diff"))
        if outcome.status == "resolved" and (patch := next((each for each in patches if each.stat().st_size), None)):
            tries[outcome.instance_id] = patch
    predictions = Predictions(patches={name: patch.read_text() for name, patch in tries.items()})
    run_batch([task for task in TaskSet(tasks) if task.instance_id in tries], out, None, predictions)
    for name, patch in tries.items():
        shutil.copy(patch.with_name("trajectory.jsonl"), BatchFolder(out).attempt(name, 1))


if __name__ == "__main__":
    train, test, batch, folder = sys.argv[1:]
    asyncio.run(Practice(ALL_FUNCTIONS, load_config(), ignore).demonstrations("train"))
    earlier_tries(test, BatchFolder(Path(batch)), Path(folder, "earlier-tries"))
    mistakes(train, Path(folder, "mistakes"))
