"""Making tonight's tasks. Held-out ones have a file of their own, which training never reads."""

import asyncio
import functools
import hashlib
import math
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ctxagent.agent.events import Event
from ctxagent.common.errors import InputError, SandboxError
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.common.text import without_credentials
from ctxagent.evals.tasks.loading import Selection, TaskSet
from ctxagent.evals.tasks.making.make import MakeOptions, make_tasks
from ctxagent.evals.tasks.making.task_file import open_task_file
from ctxagent.sandbox.git import GitError, user_git
from ctxagent.store.night import nightly_root
from ctxagent.store.pair import Split
from ctxagent.store.records import write_lines
from ctxagent.store.task import Task
from ctxagent.training.nightly.context import Skip, Tonight
from ctxagent.training.nightly.folder import task_file
from ctxagent.training.nightly.settings import repo_name
from ctxagent.training.practice.build import Practice


async def make_new_tasks(tonight: Tonight) -> None:
    """The held-out set is filled once, and training tasks are added each night."""
    settings, held_out = tonight.settings, list[Split](tonight.settings.gate.splits)
    for splits in (held_out, list[Split](["train"])):
        await asyncio.to_thread(_follow_repositories, tonight, splits)
    repos = settings.nightly.repos
    tried = {name for night in tonight.folder.earlier() for name in night.memo().solved}
    old = Counter(task.repo for task in training_tasks(tonight) if task.instance_id in tried)
    orders = [
        (repo, MakeOptions(math.ceil(settings.gate.tasks / len(repos)), per_function=1, splits=held_out))
        for repo in repos
    ]
    for repo in [] if tonight.given else repos:
        count = old[repo_name(repo)] + math.ceil(settings.nightly.tasks / len(repos))
        orders.append((repo, MakeOptions(count, per_function=settings.nightly.per_function, splits=["train"])))
    problems = await _make_all(tonight, orders)
    tasks = training_tasks(tonight)
    if not tasks and not tonight.given:
        if broken := next((error for error in problems if isinstance(error, SandboxError)), None):
            raise broken
        raise Skip(f"No training task could be made. {problems[0] if problems else 'It takes tested functions.'}")
    await general_tasks(tonight)  # A wrong name is found before training.
    functions = {(task.repo, task.origin.function) for task in held_out_tasks(tonight) if task.origin}
    tonight.count(new_tasks=sum(task.instance_id not in tried for task in tasks), held_out_functions=len(functions))
    if len(functions) < (needed := settings.gate.least_functions):
        tonight.note(
            f"No candidate can be promoted yet: that takes {needed} held-out functions, and there are "
            f"{len(functions)}. About one tested function in seven is held out, so add tests or repositories, "
            "or raise `gate.tasks`."
        )


def training_tasks(tonight: Tonight) -> list[Task]:
    return _read(tonight, ["train"])


def held_out_tasks(tonight: Tonight) -> list[Task]:
    return _read(tonight, [*tonight.settings.gate.splits])


async def _make_all(tonight: Tonight, orders: list[tuple[str, MakeOptions]]) -> list[Exception]:
    """Each gets its part of the time, and one broken repository does not cost the others their night."""
    problems: list[Exception] = []
    for done, (repo, wanted) in enumerate(orders):
        what = f"making {' and '.join(wanted.splits)} tasks of {repo_name(repo)}"

        def show(event: Event, what: str = what) -> None:
            if isinstance(event, Notice):
                tonight.status(f"{what.capitalize()}: {event.text}")

        wanted = replace(wanted, test_cmd=tonight.settings.nightly.test_cmd)
        try:
            async with tonight.in_time("tasks", what, parts=len(orders) - done):
                await make_tasks(repo, task_file([*wanted.splits]), wanted, tonight.settings, show)
        except (InputError, SandboxError) as error:
            problems.append(error)
            tonight.note(f"No new tasks from {without_credentials(repo)}: {error}")
    return problems


def _follow_repositories(tonight: Tonight, splits: list[Split]) -> None:
    """Tasks follow a checkout that has moved. Those whose commit is gone, as after a forced push, are made anew."""
    places = {repo_name(repo): repo for repo in tonight.settings.nightly.repos}
    has_commit = functools.cache(_has_commit)

    def followed(task: Task) -> Task | None:
        if task.repo not in places:
            return task
        found = (place for place in (task.path, places[task.repo]) if place and has_commit(place, task.base_commit))
        return updated(task, path=path) if (path := next(found, None)) else None

    if own := _read(tonight, splits):
        lines = task_file(splits).read_text(encoding="utf-8").split("\n")
        tasks = [Task.model_validate_json(line) for line in lines if line.strip()]
        if (kept := list(filter(None, map(followed, tasks)))) != tasks:
            write_lines(task_file(splits), kept)
        if gone := len(tasks) - len(kept):
            tonight.note(f"{gone} of {len(own)} {' and '.join(splits)} tasks were dropped, since their commit is gone.")


def _has_commit(place: str, commit: str) -> bool:
    try:
        return Path(place).is_dir() and not user_git(Path(place), "cat-file", "-e", f"{commit}^{{commit}}")
    except GitError:
        return False


def _read(tonight: Tonight, splits: list[Split]) -> list[Task]:
    with open_task_file(path := task_file(splits)) as file:  # It drops a last line that a kill cut short.
        repos = set(map(repo_name, tonight.settings.nightly.repos))
        return [task for task in TaskSet(str(path)) if task.repo in repos] if file.ids else []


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
