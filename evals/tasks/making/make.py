"""Keeping what a run finds: tasks in their file, and rejections where the next run will see them."""

import asyncio
import contextlib
import hashlib
import os
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from ctxagent.agent.events import Listener
from ctxagent.common.errors import InputError, explained_os_errors
from ctxagent.common.events import Notice, ignore
from ctxagent.common.home import state_dir
from ctxagent.evals.tasks.making.factory import (
    Inventory,
    Rejection,
    TaskFactory,
    TaskOrRejection,
    pinned,
    snapshot_at,
    take_inventory,
)
from ctxagent.evals.tasks.making.functions import Function
from ctxagent.evals.tasks.making.history import Commit, CommitMiner, find_commits
from ctxagent.evals.tasks.making.issue_writer import IssueWriter, open_issue_writer
from ctxagent.evals.tasks.making.procedural import BugInjector, bugs_in, covered_functions, in_visiting_order
from ctxagent.evals.tasks.making.repository import SourceRepo, open_source
from ctxagent.evals.tasks.making.suite import as_pytest, check_suite, run_tests, take_survey
from ctxagent.evals.tasks.making.task_file import TaskFile, open_task_file
from ctxagent.evals.tasks.splits import SPLITS, split_of
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.environments import python as python_project
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.config import Config
from ctxagent.store.config_sources import with_repo_config
from ctxagent.store.pair import Split
from ctxagent.store.task import JUNIT_REPORT


@dataclass
class TaskCollector:
    """`memo` lists the ids that were rejected on this tree, in this environment."""

    file: TaskFile
    repo: str
    count: int
    memo: Path
    writer: IssueWriter | None
    listener: Listener
    made: int = 0
    rejected: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._earlier = len(self.file.origins(self.repo))
        self._tried = set(self.memo.read_text().split()) if self.memo.exists() else set()

    @property
    def is_full(self) -> bool:
        return self._earlier + self.made >= self.count

    def is_new(self, instance_id: str) -> bool:
        return instance_id not in self.file.ids and instance_id not in self._tried

    async def add(self, verdict: TaskOrRejection) -> None:
        if isinstance(verdict, Rejection):
            self.rejected[verdict.reason] += 1
            self._tried.add(verdict.instance_id)
            self.memo.parent.mkdir(parents=True, exist_ok=True)
            with self.memo.open("a") as memo:
                memo.write(verdict.instance_id + "\n")
        elif self.is_new(verdict.instance_id) and not self.is_full:
            self.file.append(await self.writer.rewritten(verdict) if self.writer else verdict)
            self.made += 1
        progress = f"{self._earlier + self.made} of {self.count} tasks, {self.rejected.total()} candidates rejected"
        self.listener(Notice(progress, transient=True))


TaskKind = Literal["all", "procedural", "history"]
Visit = Callable[[], Awaitable[list[TaskOrRejection]]]

# Commits are slow to check, so only one for this many tasks goes ahead of the procedural bugs.
TASKS_PER_EARLY_COMMIT = 10


@dataclass(frozen=True)
class MakeOptions:
    """`count` includes the repository's tasks that the file already holds."""

    count: int = 200
    kind: TaskKind = "all"
    seed: int = 0
    test_cmd: str | None = None
    test_timeout: float = 900
    commits: int = 1000
    jobs: int = min(os.cpu_count() or 1, 8)
    model_writes_issues: bool = False
    per_function: int = 4
    splits: Collection[Split] = SPLITS


@dataclass(frozen=True)
class MakeSummary:
    """`made` and `rejected` are of this run. The other counts are of the repository's tasks in the file."""

    status: Literal["done", "used_up"]
    out: str
    repo: str
    commit: str
    made: int
    total: int
    functions: int
    kinds: dict[str, int]
    splits: dict[str, int]
    rejected: dict[str, int]
    seconds: float


async def make_tasks(
    repo: str | os.PathLike[str], out: Path, wanted: MakeOptions, config: Config, listener: Listener = ignore
) -> MakeSummary:
    """Append tasks to `out` until it has enough, or the repository has no more. If cancelled, those written stay."""
    began, out = time.monotonic(), out.expanduser().resolve()
    with explained_os_errors(), open_task_file(out) as file:
        source = await asyncio.to_thread(open_source, repo, out, listener)
        earlier = len(file.origins(source.name))
        rejected = await _fill(file, source, wanted, config, listener) if earlier < wanted.count else Counter()
        origins = file.origins(source.name)
    return MakeSummary(
        status="done" if len(origins) >= wanted.count else "used_up",
        out=str(out),
        repo=source.name,
        commit=source.commit,
        made=len(origins) - earlier,
        total=len(origins),
        functions=len({origin.function for origin in origins}),
        kinds=dict(Counter(origin.kind for origin in origins)),
        splits={split: sum(origin.split == split for origin in origins) for split in SPLITS},
        rejected=dict(rejected.most_common()),
        seconds=round(time.monotonic() - began, 1),
    )


async def _fill(
    file: TaskFile, source: SourceRepo, wanted: MakeOptions, config: Config, listener: Listener
) -> Counter[str]:
    async with contextlib.AsyncExitStack() as stack:
        writer = None
        if wanted.model_writes_issues:
            writer = await stack.enter_async_context(open_issue_writer(config.model, listener))
        listener(Notice("Copying the repository", transient=True))
        snapshot = await stack.enter_async_context(snapshot_at(source, source.commit))
        config = with_repo_config(config, snapshot.root, trusted=source.trusted)
        commits = [] if wanted.kind == "procedural" else await asyncio.to_thread(find_commits, source, wanted.commits)
        _check_supported(source, snapshot, wanted, commits)
        if ".gitmodules" in snapshot:
            listener(Notice("Tasks do not include submodules, so tests that need one are left out."))

        backend = await asyncio.to_thread(open_backend, config.sandbox, config.environment.image)
        stack.callback(backend.close)
        bench = await pinned(TaskFactory(source, backend, listener, config.environment), snapshot)
        environment = await stack.enter_async_context(bench.environment(snapshot))
        identity = ascii((snapshot.digest, backend.name, bench.config, bench.pip, wanted.test_cmd, wanted.test_timeout))
        memo = state_dir("cache", "rejections", hashlib.sha256(identity.encode()).hexdigest()[:24]) / "ids"
        tally = TaskCollector(file, source.name, wanted.count, memo, writer, listener)
        await _search(bench, environment, commits, wanted, tally)
        return tally.rejected


async def _search(
    bench: TaskFactory, environment: Environment, commits: list[Commit], wanted: MakeOptions, tally: TaskCollector
) -> None:
    inventory = await take_inventory(environment)
    pytest = as_pytest(wanted.test_cmd, environment.snapshot, inventory.pins)
    historian = CommitMiner(
        bench, pytest or wanted.test_cmd or "", inventory.copies, wanted.test_timeout, wanted.splits
    )

    async def replay(some: list[Commit]) -> None:
        await _visit_all((partial(historian.visit, c) for c in some if tally.is_new(c.instance_id)), wanted.jobs, tally)

    bench.listener(Notice("Running the tests, to see which pass and what they cover", transient=True))
    if pytest and wanted.kind != "history":
        survey = await take_survey(environment, pytest, wanted.test_timeout)
        functions = _breakable(list(covered_functions(environment.snapshot, survey)), inventory, bench.listener)
        bench.listener(Notice(f"{len(survey.passing)} tests pass, and cover {len(functions)} functions."))
        await replay(commits[: wanted.count // TASKS_PER_EARLY_COMMIT])
        await _break_all(BugInjector(bench, environment, survey, pytest, wanted.test_timeout), functions, wanted, tally)
    else:
        command = pytest.command(pytest.paths) if pytest else wanted.test_cmd or ""
        async with await Workspace.start(environment) as workspace:
            check_suite(await run_tests(workspace, command, wanted.test_timeout), wanted.test_timeout)
        bench.listener(Notice(f"Making tasks from history alone. Commits that could be fixes: {len(commits)}."))
    await replay(commits)


async def _break_all(
    breaker: BugInjector, functions: list[Function], wanted: MakeOptions, tally: TaskCollector
) -> None:
    """Round after round, each function in turn gets a few more bugs."""
    made = Counter(origin.function for origin in tally.file.origins(tally.repo))
    functions = [function for function in functions if split_of(function.address) in wanted.splits]
    functions = in_visiting_order(functions, made, wanted.seed, wanted.per_function)

    def visits() -> Iterable[Visit]:
        for function in functions:
            bugs = bugs_in(function, breaker.survey, tally.repo, wanted.seed)
            if untried := [bug for bug in bugs if tally.is_new(bug.instance_id)]:
                yield partial(breaker.visit, function, untried, wanted.per_function)

    while await _visit_all(visits(), wanted.jobs, tally):
        pass


async def _visit_all(visits: Iterable[Visit], jobs: int, tally: TaskCollector) -> bool:
    """Whether any was made. Results are taken in order, so that the file does not depend on `jobs`."""
    slots, waiting, visited = asyncio.Semaphore(jobs), iter(visits), False
    begun: deque[asyncio.Task[list[TaskOrRejection]]] = deque()

    async def in_turn(visit: Visit) -> list[TaskOrRejection]:
        async with slots:
            return await visit()

    try:
        while not tally.is_full:
            while len(begun) < 4 * jobs and (visit := next(waiting, None)):
                begun.append(asyncio.create_task(in_turn(visit)))
            if not begun:
                break
            for verdict in await asyncio.shield(begun[0]):
                await tally.add(verdict)
            begun.popleft()
            visited = True
    finally:
        for task in begun:
            task.cancel()
        await asyncio.gather(*begun, return_exceptions=True)
    return visited


def _check_supported(source: SourceRepo, snapshot: Snapshot, wanted: MakeOptions, commits: list[Commit]) -> None:
    if wanted.test_cmd is None and not python_project.looks_like_python(snapshot):
        raise InputError(
            f"{source.name} is not a Python project, so tasks can only come from its git history. For that, give "
            f"--test-cmd a command that runs its tests and writes JUnit XML to {JUNIT_REPORT}."
        )
    is_pytest = as_pytest(wanted.test_cmd, snapshot, ()) is not None
    if wanted.kind == "procedural" and not is_pytest:
        raise InputError("Procedural bugs need pytest. Drop --test-cmd, or make it a plain `pytest ...` command.")
    if not commits and (wanted.kind == "history" or not is_pytest):
        raise InputError(
            f"None of the last {wanted.commits} commits of {source.name} makes a small change to code together with "
            "its tests, so its history has no tasks. Give the root of a full clone, or raise --commits. "
            "Procedural bugs need no history, but only work with pytest."
        )


def _breakable(functions: list[Function], inventory: Inventory, listener: Listener) -> list[Function]:
    copied = sorted({function.module.path for function in functions} & inventory.copies.keys())
    left = [function for function in functions if function.module.path not in inventory.copies]
    if copied:
        example = f"The sandbox holds a second copy of {copied[0]} at {inventory.copies[copied[0]]}"
        if not left:
            raise InputError(
                f"{example}, which would give every fix away. Have --setup install the project with "
                "`pip install -e .`, or not at all."
            )
        listener(Notice(f"{example}. Files with such a copy get no bugs: {len(copied)} in all."))
    return left
