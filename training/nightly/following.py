"""Keeping a night's task files in step with the repositories that they were made from."""

import functools
from pathlib import Path

from ctxagent.common.records import updated
from ctxagent.evals.tasks.making.repository import SourceRepo, function_at
from ctxagent.sandbox.git import GitError, user_git
from ctxagent.store.task import Task

# Of a repository's held-out tasks, this share makes room for new functions and fixes whenever it has moved on.
RETIRED_SHARE = 0.05


def relocated(tasks: list[Task], places: dict[str, str]) -> list[Task]:
    """Point tasks at a checkout that has moved, and drop those whose commit is gone, as after a forced push."""
    has_commit = functools.cache(_has_commit)

    def followed(task: Task) -> Task | None:
        if task.repo not in places:
            return task
        for place in (task.path, places[task.repo]):
            if place and has_commit(place, task.base_commit):
                return updated(task, path=place)
        return None

    return list(filter(None, map(followed, tasks)))


def outdated(tasks: list[Task], today: SourceRepo) -> set[str]:
    """Name the planted bugs whose function has changed or gone, and once for each new commit, the oldest few others.

    Tasks of the first release go too, since nobody found out whether they are weak.
    """
    function = functools.cache(function_at)

    def has_changed(task: Task) -> bool:
        assert task.origin and task.path
        then = function(Path(task.path), task.base_commit, task.origin.function)
        now = function(today.folder, today.commit, task.origin.function)
        return (then and then.text) != (now and now.text)

    own = [task for task in tasks if task.repo == today.name]
    old = [task for task in own if task.origin and task.bug_patch and task.base_commit != today.commit]
    is_new_commit = all(task.base_commit != today.commit for task in own)
    oldest = old[: int(RETIRED_SHARE * len(own))] if is_new_commit else []
    unknown = [task for task in own if task.origin and task.origin.weak is None]
    return {task.instance_id for task in [*filter(has_changed, old), *oldest, *unknown]}


def _has_commit(place: str, commit: str) -> bool:
    try:
        return Path(place).is_dir() and not user_git(Path(place), "cat-file", "-e", f"{commit}^{{commit}}")
    except GitError:
        return False
