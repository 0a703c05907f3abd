"""The fixed tasks from elsewhere, on which a policy must not get worse."""

import hashlib
import os

from ctxagent.evals.tasks.source import Selection, TaskSet
from ctxagent.store.errors import InputError
from ctxagent.store.night import nightly_root
from ctxagent.store.records import write_lines
from ctxagent.store.task import Task
from ctxagent.training.nightly.tonight import Tonight
from ctxagent.training.practice.build import Practice


async def general_tasks(tonight: Tonight) -> list[Task]:
    """They are copied when first used, so that they stay the same from night to night."""
    source, count = tonight.settings.gate.general, tonight.settings.gate.general_tasks
    identity = ascii((os.path.abspath(source) if source.endswith((".jsonl", ".json", ".parquet")) else source, count))
    fixed = nightly_root() / "tasks" / f"general-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.jsonl"
    if not fixed.exists():
        if source == "practice":
            source = str(await Practice(count, tonight.settings, tonight.listener).tasks("dev"))
        if not (tasks := list(TaskSet(source, Selection(limit=count)))):
            raise InputError(f"`gate.general` names {source}, which holds no usable task. Name another.")
        write_lines(fixed, tasks)
    return list(TaskSet(str(fixed)))
