"""`ctxagent tasks make`: try real commits and planted bugs, and keep as tasks those that the tests catch."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from ctxagent.agent.events import Listener
from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError, explained_os_errors
from ctxagent.common.events import Notice, ignore
from ctxagent.common.files import AppendLog, make_private_folder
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
from ctxagent.sandbox.environments.python import looks_like_python
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.config import Config
from ctxagent.store.config_sources import with_repo_config
from ctxagent.store.pair import Split
from ctxagent.store.task import JUNIT_REPORT

TaskKind = Literal["all", "procedural", "history"]
Visit = Callable[[], Awaitable[list[TaskOrRejection]]]

# Commits are slow to check, so only one for this many tasks goes ahead of the procedural bugs.
TASKS_PER_EARLY_COMMIT = 10


@dataclass(frozen=True)
class MakeOptions:
    """The options of `tasks make`. `count` includes the repository's tasks that the file already holds."""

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
    """The result. `made` and `rejected` are of this run, and the rest of the repository's tasks in the file."""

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
        commits = [] if options.kind == "procedural" else await asyncio.to_thread(find_commits, source, options.commits)
        _check_supported(source, snapshot, options, commits)
        if ".gitmodules" in snapshot:
            listener(Notice("Tasks do not include submodules, so tests that need one are left out."))

        backend = await asyncio.to_thread(open_backend, config.sandbox, config.environment.image)
        stack.callback(backend.close)
        factory = await pinned(TaskFactory(source, backend, listener, config.environment), snapshot)
        environment = await stack.enter_async_context(factory.environment(snapshot))
        identity = snapshot.digest, backend.name, factory.config, factory.pip, options.test_cmd, options.test_timeout
        memo = state_dir("cache", "rejections", digest_of_value(identity, 24)) / "ids.jsonl"
        search = _Search(factory, environment, options, file, memo, writer)
        await search.run(commits)
        return search.rejected


class _Search:
    """Tries commits and bugs until the file has enough tasks. `memo` lists the ids that this tree has rejected."""

    def __init__(
        self,
        factory: TaskFactory,
        environment: Environment,
        options: MakeOptions,
        file: TaskFile,
        memo: Path,
        writer: IssueWriter | None,
    ) -> None:
        self._factory, self._environment, self._options = factory, environment, options
        self._file, self._memo, self._writer = file, AppendLog(memo), writer
        self._repo, self._listener = factory.source.name, factory.listener
        self._total = len(file.origins(self._repo))
        self._tried = {instance_id for _, instance_id in self._memo.read()}
        self.rejected: Counter[str] = Counter()

    async def run(self, commits: list[Commit]) -> None:
        factory, environment, options = self._factory, self._environment, self._options
        inventory, timeout = await take_inventory(environment), options.test_timeout
        pytest = as_pytest(options.test_cmd, environment.snapshot, inventory.pins)
        miner = CommitMiner(factory, pytest or options.test_cmd or "", inventory.copies, timeout, options.splits)
        self._listener(Notice("Running the tests, to see which pass and what they cover", transient=True))
        if pytest and options.kind != "history":
            survey = await take_survey(environment, pytest, timeout)
            functions = _breakable(list(covered_functions(environment.snapshot, survey)), inventory, self._listener)
            self._listener(Notice(f"{len(survey.passing)} tests pass, and cover {len(functions)} functions."))
            await self._replay(miner, commits[: options.count // TASKS_PER_EARLY_COMMIT])
            await self._inject_bugs(BugInjector(factory, environment, survey, pytest, timeout), functions)
        else:
            command = pytest.command(pytest.paths) if pytest else options.test_cmd or ""
            async with await Workspace.start(environment) as workspace:
                check_suite(await run_tests(workspace, command, timeout), timeout)
            self._listener(Notice(f"Making tasks from history alone. Commits that could be fixes: {len(commits)}."))
        await self._replay(miner, commits)

    async def _replay(self, miner: CommitMiner, commits: list[Commit]) -> None:
        await self._visit_all(partial(miner.visit, commit) for commit in commits if self._is_new(commit.instance_id))

    async def _inject_bugs(self, injector: BugInjector, functions: list[Function]) -> None:
        """Give each function a few more bugs in turn, round after round."""
        options, made = self._options, Counter(origin.function for origin in self._file.origins(self._repo))
        functions = [function for function in functions if split_of(function.address) in options.splits]
        functions = in_visiting_order(functions, made, options.seed, options.per_function)

        def visits() -> Iterable[Visit]:
            for function in functions:
                bugs = bugs_in(function, injector.survey, self._repo, options.seed)
                if untried := [bug for bug in bugs if self._is_new(bug.instance_id)]:
                    yield partial(injector.visit, function, untried, options.per_function)

        while await self._visit_all(visits()):
            pass

    async def _visit_all(self, visits: Iterable[Visit]) -> bool:
        """Run visits, and say whether any ran. Results are taken in order, so the file does not depend on --jobs."""
        slots, waiting, visited = asyncio.Semaphore(self._options.jobs), iter(visits), False
        begun: deque[asyncio.Task[list[TaskOrRejection]]] = deque()

        async def in_turn(visit: Visit) -> list[TaskOrRejection]:
            async with slots:
                return await visit()

        try:
            while self._total < self._options.count:
                while len(begun) < 4 * self._options.jobs and (visit := next(waiting, None)):
                    begun.append(asyncio.create_task(in_turn(visit)))
                if not begun:
                    break
                for result in await asyncio.shield(begun[0]):
                    await self._keep(result)
                begun.popleft()
                visited = True
        finally:
            for task in begun:
                task.cancel()
            await asyncio.gather(*begun, return_exceptions=True)
        return visited

    async def _keep(self, result: TaskOrRejection) -> None:
        if isinstance(result, Rejection):
            logging.getLogger(__name__).debug("Rejected %s: %s", result.instance_id, result.reason)
            self.rejected[result.reason] += 1
            self._tried.add(result.instance_id)
            make_private_folder(self._memo.path.parent)  # `ctxagent clean` may have removed it meanwhile.
            self._memo.append(json.dumps(result.instance_id))
        elif self._is_new(result.instance_id) and self._total < self._options.count:
            self._file.append(await self._writer.rewritten(result) if self._writer else result)
            self._total += 1
        progress = f"{self._total} of {self._options.count} tasks, {self.rejected.total()} candidates rejected"
        self._listener(Notice(progress, transient=True))

    def _is_new(self, instance_id: str) -> bool:
        return instance_id not in self._file.ids and instance_id not in self._tried


def _check_supported(source: SourceRepo, snapshot: Snapshot, options: MakeOptions, commits: list[Commit]) -> None:
    if options.test_cmd is None and not looks_like_python(snapshot):
        raise InputError(
            f"{source.name} is not a Python project, so tasks can only come from its git history. For that, give "
            f"--test-cmd a command that runs its tests and writes JUnit XML to {JUNIT_REPORT}."
        )
    is_pytest = as_pytest(options.test_cmd, snapshot, ()) is not None
    if options.kind == "procedural" and not is_pytest:
        raise InputError("Procedural bugs need pytest. Drop --test-cmd, or make it a plain `pytest ...` command.")
    if not commits and (options.kind == "history" or not is_pytest):
        raise InputError(
            f"None of the last {options.commits} commits of {source.name} makes a small change to code together with "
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
