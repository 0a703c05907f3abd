"""Making tonight's tasks. Held-out ones have a file of their own, which training never reads."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ctxagent.agent.events import Event, Notice
from ctxagent.evals.making.make import Wanted, make_tasks
from ctxagent.evals.making.splits import Split
from ctxagent.evals.making.task_file import open_task_file
from ctxagent.evals.tasks.source import TaskSet
from ctxagent.store.errors import InputError, SandboxError
from ctxagent.store.home import replacing
from ctxagent.store.task import Task
from ctxagent.store.text import without_credentials
from ctxagent.store.trajectory import Record
from ctxagent.training.nightly.folder import task_file
from ctxagent.training.nightly.real_runs import repo_name
from ctxagent.training.nightly.tonight import Skip, Tonight


async def make_new_tasks(tonight: Tonight) -> None:
    """Each repository gets an equal share. The held-out set is filled once, and training tasks are added each night."""
    settings, problems = tonight.settings, list[Exception]()
    repos = settings.nightly.repos
    tried = {name for night in tonight.folder.earlier() for name in night.memo().solved}
    old = Counter(task.repo for task in training_tasks(tonight) if task.instance_id in tried)
    async with tonight.in_time("tasks", "making tasks"):
        for repo in repos:
            try:
                if not tonight.given:
                    count = old[repo_name(repo)] + math.ceil(settings.nightly.tasks / len(repos))
                    await _make(tonight, repo, ["train"], count, settings.nightly.per_function)
                await _make(tonight, repo, [*settings.gate.splits], math.ceil(settings.gate.tasks / len(repos)), 1)
            except (InputError, SandboxError) as error:  # One broken repository must not cost the others their night.
                problems.append(error)
                tonight.note(f"No new tasks from {without_credentials(repo)}: {error}")
    tasks = training_tasks(tonight)
    new = sum(task.instance_id not in tried for task in tasks)
    tonight.count(new_tasks=new, held_out_tasks=len(held_out_tasks(tonight)))
    if not tasks and not tonight.given:
        if broken := next((error for error in problems if isinstance(error, SandboxError)), None):
            raise broken
        raise Skip(f"No training task could be made. {problems[0] if problems else 'It takes tested functions.'}")


def training_tasks(tonight: Tonight) -> list[Task]:
    return _read(tonight, ["train"])


def held_out_tasks(tonight: Tonight) -> list[Task]:
    return _read(tonight, [*tonight.settings.gate.splits])


def forget_tasks(splits: list[Split], names: set[str]) -> None:
    """For tasks whose tree is gone, as after a forced push. Later nights make others in their place."""
    if names:
        lines = (path := task_file(splits)).read_text(encoding="utf-8").split("\n")
        tasks = [Task.model_validate_json(line) for line in lines if line.strip()]
        write_lines(path, [task for task in tasks if task.instance_id not in names])


def write_lines(path: Path, records: Iterable[Record]) -> Path:
    with replacing(path) as file:
        file.writelines(record.model_dump_json() + "\n" for record in records)
    return path


def _read(tonight: Tonight, splits: list[Split]) -> list[Task]:
    with open_task_file(path := task_file(splits)) as file:  # It drops a last line that a kill cut short.
        repos = set(map(repo_name, tonight.settings.nightly.repos))
        return [task for task in TaskSet(str(path)) if task.repo in repos] if file.ids else []


async def _make(tonight: Tonight, repo: str, splits: list[Split], count: int, per_function: int) -> None:
    def show(event: Event) -> None:
        if isinstance(event, Notice):
            tonight.status(f"Making {' and '.join(splits)} tasks of {repo_name(repo)}: {event.text}")

    settings = tonight.settings
    wanted = Wanted(count, test_cmd=settings.nightly.test_cmd, per_function=per_function, splits=splits)
    await make_tasks(repo, task_file(splits), wanted, settings, show)
