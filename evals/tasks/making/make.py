"""`ctxagent tasks make`: try real commits and planted bugs, and keep as tasks those that the tests catch."""

import asyncio
import contextlib
import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ctxagent.agent.events import Listener
from ctxagent.common.errors import InputError, explained_os_errors
from ctxagent.common.events import Notice, ignore
from ctxagent.evals.tasks.making.factory import (
    TaskFactory,
    pinned,
    snapshot_at,
)
from ctxagent.evals.tasks.making.history import Commit, find_commits
from ctxagent.evals.tasks.making.issue_writer import open_issue_writer
from ctxagent.evals.tasks.making.repository import SourceRepo, open_source
from ctxagent.evals.tasks.making.search import MakeOptions, Rejections, Search
from ctxagent.evals.tasks.making.suite import as_pytest
from ctxagent.evals.tasks.making.task_file import TaskFile, open_task_file
from ctxagent.evals.tasks.splits import SPLITS
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.environments.python import looks_like_python
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import Config
from ctxagent.store.config_sources import with_repo_config
from ctxagent.store.task import JUNIT_REPORT


class NoCommitsError(InputError):
    """Tasks could only have come from history, and that has no fix."""


@dataclass(frozen=True)
class MakeSummary:
    """The result. `made` and `rejected` are of this run, and the rest of the repository's tasks in the file."""

    status: Literal["done", "used_up"]
    out: str
    repo: str
    commit: str
    made: int
    total: int
    functions: int
    weak: int
    kinds: dict[str, int]
    splits: dict[str, int]
    rejected: dict[str, int]
    seconds: float


async def make_tasks(
    repo: str | os.PathLike[str], out: Path, options: MakeOptions, config: Config, listener: Listener = ignore
) -> MakeSummary:
    """Append tasks to `out` until it has enough, or the repository has no more. If cancelled, those written stay."""
    began, out = time.monotonic(), out.expanduser().resolve()
    with explained_os_errors(), open_task_file(out) as file:
        source = await asyncio.to_thread(open_source, repo, out, listener)
        earlier = len(file.origins(source.name))
        rejected = await _fill(file, source, options, config, listener) if earlier < options.count else Counter()
        origins = file.origins(source.name)
    return MakeSummary(
        status="done" if len(origins) >= options.count else "used_up",
        out=str(out),
        repo=source.name,
        commit=source.commit,
        made=len(origins) - earlier,
        total=len(origins),
        functions=len({origin.function for origin in origins}),
        weak=sum(bool(origin.weak) for origin in origins),
        kinds=dict(Counter(origin.kind for origin in origins)),
        splits={split: sum(origin.split == split for origin in origins) for split in SPLITS},
        rejected=dict(rejected.most_common()),
        seconds=round(time.monotonic() - began, 1),
    )


async def _fill(
    file: TaskFile, source: SourceRepo, options: MakeOptions, config: Config, listener: Listener
) -> Counter[str]:
    async with contextlib.AsyncExitStack() as stack:
        writer = None
        if options.model_writes_issues:
            writer = await stack.enter_async_context(open_issue_writer(config.model, listener))
        listener(Notice("Copying the repository", transient=True))
        snapshot = await stack.enter_async_context(snapshot_at(source, source.commit))
        config = with_repo_config(config, snapshot.root, trusted=source.trusted)
        uses_commits = {"history", "revert"} & options.shares.keys()
        commits = await asyncio.to_thread(find_commits, source, options.commits) if uses_commits else []
        commits = [commit for commit in commits if commit.at >= (options.since or commit.at)]
        _check_supported(source, snapshot, options, commits)
        if ".gitmodules" in snapshot:
            listener(Notice("Tasks do not include submodules, so tests that need one are left out."))

        backend = await asyncio.to_thread(open_backend, config.sandbox, config.environment.image)
        stack.callback(backend.close)
        factory = await pinned(TaskFactory(source, backend, listener, config.environment), snapshot)
        environment = await stack.enter_async_context(factory.environment(snapshot))
        settings = backend.name, factory.config, factory.pip, options.test_cmd, options.test_timeout
        search = Search(factory, environment, options, file, Rejections(settings, snapshot), writer)
        await search.run(commits)
        return search.rejected


def _check_supported(source: SourceRepo, snapshot: Snapshot, options: MakeOptions, commits: list[Commit]) -> None:
    if options.test_cmd is None and not looks_like_python(snapshot):
        raise InputError(
            f"{source.name} is not a Python project, so tasks can only come from its git history. For that, give "
            f"--test-cmd a command that runs its tests and writes JUnit XML to {JUNIT_REPORT}."
        )
    is_pytest = as_pytest(options.test_cmd, snapshot, ()) is not None
    if "history" not in options.shares and not is_pytest:
        raise InputError("Planted bugs need pytest. Drop --test-cmd, or make it a plain `pytest ...` command.")
    if not commits and (options.shares.keys() <= {"history", "revert"} or not is_pytest):
        raise NoCommitsError(
            f"None of the last {options.commits} commits of {source.name} makes a small change to code together with "
            "its tests, so its history has no tasks. Give the root of a full clone, or raise --commits. "
            "Planted bugs need no history, but only work with pytest."
        )
