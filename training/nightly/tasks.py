"""The `tasks` stage: making tasks from the repositories. Held-out tasks have a file that training never reads."""

import asyncio
import functools
import math
import os
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ctxagent.agent.events import Event
from ctxagent.common.digests import digest_of_value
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
from ctxagent.training.nightly.context import NightContext, SkipNight, StageResult
from ctxagent.training.nightly.settings import NightSettings, repo_name
from ctxagent.training.practice.build import Practice


class TasksResult(StageResult):
    """`new_tasks` counts the training tasks that no earlier night has tried."""

    new_tasks: int
    held_out_functions: int


async def make_night_tasks(context: NightContext) -> TasksResult:
    """Fill the held-out set, if it is not yet full, and add tonight's training tasks."""
    settings = context.settings
    await asyncio.to_thread(_follow_repositories, context, settings.gate.splits)
    await asyncio.to_thread(_follow_repositories, context, ["train"])
    tried = {name for night in context.folder.earlier() for name in night.memo().solved}
    problems = await _make_all(context, _orders(context, tried))
    tasks = training_tasks(settings)
    if not tasks and not context.given:
        if broken := next((error for error in problems if isinstance(error, SandboxError)), None):
            raise broken
        raise SkipNight(f"No training task could be made. {problems[0] if problems else 'It takes tested functions.'}")
    await general_tasks(context)  # So that a wrong name is found before training.
    functions = {(task.repo, task.origin.function) for task in held_out_tasks(settings) if task.origin}
    if len(functions) < (needed := settings.gate.least_functions):
        context.note(
            f"No candidate can be promoted yet: that takes {needed} held-out functions, and there are "
            f"{len(functions)}. About one tested function in seven is held out, so add tests or repositories, "
            "or raise `gate.tasks`."
        )
    return TasksResult(
        new_tasks=sum(task.instance_id not in tried for task in tasks), held_out_functions=len(functions)
    )


def training_tasks(settings: NightSettings) -> list[Task]:
    """Read the training tasks that this night and earlier ones made from these repositories."""
    return _read(settings, ["train"])


def held_out_tasks(settings: NightSettings) -> list[Task]:
    """Read the tasks on which a candidate must be better than the incumbent."""
    return _read(settings, settings.gate.splits)


async def general_tasks(context: NightContext) -> list[Task]:
    """Read the tasks from elsewhere on which a candidate must not be worse. A copy keeps them the same every night."""
    source, count = context.settings.gate.general, context.settings.gate.general_tasks
    name = os.path.abspath(source) if source.endswith((".jsonl", ".json", ".parquet")) else source
    copy = nightly_root() / "tasks" / f"general-{digest_of_value((name, count), 12)}.jsonl"
    if not copy.exists():
        if source == "practice":
            source = str(await Practice(count, context.settings, context.listener).tasks("dev"))
        if not (tasks := list(TaskSet(source, Selection(limit=count)))):
            raise InputError(f"`gate.general` names {source}, which holds no usable task. Name another.")
        write_lines(copy, tasks)
    return list(TaskSet(str(copy)))


def _orders(context: NightContext, tried: set[str]) -> list[tuple[str, MakeOptions]]:
    """Work out how many tasks of each repository the two files should hold. The repositories get equal shares."""
    nightly, gate = context.settings.nightly, context.settings.gate
    share = math.ceil(gate.tasks / len(nightly.repos))
    held_out = MakeOptions(share, per_function=1, splits=[*gate.splits], test_cmd=nightly.test_cmd)
    orders = [(repo, held_out) for repo in nightly.repos]
    if not context.given:
        old = Counter(task.repo for task in training_tasks(context.settings) if task.instance_id in tried)
        for repo in nightly.repos:
            count = old[repo_name(repo)] + math.ceil(nightly.tasks / len(nightly.repos))
            orders.append((repo, replace(held_out, count=count, per_function=nightly.per_function, splits=["train"])))
    return orders


async def _make_all(context: NightContext, orders: list[tuple[str, MakeOptions]]) -> list[Exception]:
    """Give each order its part of the time, and return the errors: one broken repository must not stop the others."""
    problems: list[Exception] = []
    for done, (repo, options) in enumerate(orders):
        what = f"making {' and '.join(options.splits)} tasks of {repo_name(repo)}"

        def show(event: Event, what: str = what) -> None:
            if isinstance(event, Notice):
                context.status(f"{what.capitalize()}: {event.text}")

        try:
            async with context.time_limit("tasks", what, parts=len(orders) - done):
                await make_tasks(repo, _task_file(options.splits), options, context.settings, show)
        except (InputError, SandboxError) as error:
            problems.append(error)
            context.note(f"No new tasks from {without_credentials(repo)}: {error}")
    return problems


def _follow_repositories(context: NightContext, splits: Collection[Split]) -> None:
    """Point tasks at a checkout that has moved, and drop those whose commit is gone, as after a forced push."""
    places = {repo_name(repo): repo for repo in context.settings.nightly.repos}
    has_commit = functools.cache(_has_commit)

    def followed(task: Task) -> Task | None:
        if task.repo not in places:
            return task
        for place in (task.path, places[task.repo]):
            if place and has_commit(place, task.base_commit):
                return updated(task, path=place)
        return None

    if not (own := _read(context.settings, splits)):
        return
    lines = _task_file(splits).read_text(encoding="utf-8").split("\n")
    tasks = [Task.model_validate_json(line) for line in lines if line.strip()]
    if (kept := list(filter(None, map(followed, tasks)))) != tasks:
        write_lines(_task_file(splits), kept)
    if gone := len(tasks) - len(kept):
        context.note(f"{gone} of {len(own)} {' and '.join(splits)} tasks were dropped, since their commit is gone.")


def _has_commit(place: str, commit: str) -> bool:
    try:
        return Path(place).is_dir() and not user_git(Path(place), "cat-file", "-e", f"{commit}^{{commit}}")
    except GitError:
        return False


def _read(settings: NightSettings, splits: Collection[Split]) -> list[Task]:
    with open_task_file(path := _task_file(splits)) as file:  # It drops a last line that a kill cut short.
        repos = set(map(repo_name, settings.nightly.repos))
        return [task for task in TaskSet(str(path)) if task.repo in repos] if file.ids else []


def _task_file(splits: Collection[Split]) -> Path:
    return nightly_root() / "tasks" / f"{'-'.join(sorted(set(splits)))}.jsonl"
