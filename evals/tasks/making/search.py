"""Which commits and bugs are tried, and in what order, until there are enough tasks of each kind."""

import asyncio
import json
import logging
import math
import os
import re
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Literal

from ctxagent.agent.events import Listener
from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.files import AppendLog, make_private_folder
from ctxagent.common.home import state_dir
from ctxagent.evals.tasks.making.bugs import (
    covered_functions,
    groups_of,
    in_visiting_order,
    removed_body,
    reverted_fix,
    small_bugs,
)
from ctxagent.evals.tasks.making.factory import (
    Inventory,
    MadeTask,
    Rejection,
    TaskFactory,
    TaskOrRejection,
    take_inventory,
)
from ctxagent.evals.tasks.making.functions import Function
from ctxagent.evals.tasks.making.history import Commit, CommitMiner
from ctxagent.evals.tasks.making.issue_text import names_function
from ctxagent.evals.tasks.making.issue_writer import IssueWriter
from ctxagent.evals.tasks.making.planting import BugPlanter
from ctxagent.evals.tasks.making.suite import as_pytest, check_suite, run_tests, take_survey
from ctxagent.evals.tasks.making.task_file import TaskFile
from ctxagent.evals.tasks.splits import SPLITS, split_of
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.git import GitError
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.pair import Split
from ctxagent.store.task import Task, TaskKind

KindOption = Literal["all", TaskKind]
Visit = Callable[[], Awaitable[list[TaskOrRejection]]]

# The kinds in the order in which they are made, each with its share of the tasks.
MIX: Mapping[TaskKind, float] = {
    "history": 0.25,
    "revert": 0.15,
    "combined": 0.15,
    "removal": 0.15,
    "hidden": 0.15,
    "procedural": 0.15,
}
# Commits are slow to check, so only this many for each task of their share are tried ahead of the planted bugs.
COMMITS_PER_TASK = 4
# So are groups of functions, and where the tests rest on mocks or files, nearly none gives a combined task.
GROUPS_PER_TASK = 2
# An issue that names the faulty function leaves nothing to find, so only one in so many may.
TASKS_PER_NAMING = 3
# That limit is lifted while so many functions or commits in a row have given only tasks to set aside.
PATIENCE = 20


@dataclass(frozen=True)
class MakeOptions:
    """The options of `tasks make`. `count` includes the repository's tasks that the file already holds.

    The fields from `splits` on are for nights. `since` leaves older commits out.
    """

    count: int = 200
    kind: KindOption = "all"
    seed: int = 0
    test_cmd: str | None = None
    test_timeout: float = 900
    commits: int = 1000
    jobs: int = min(os.cpu_count() or 1, 8)
    model_writes_issues: bool = False
    per_function: int = 4
    splits: Collection[Split] = SPLITS
    mix: Mapping[TaskKind, float] = field(default_factory=lambda: MIX)
    since: datetime | None = None

    @property
    def shares(self) -> dict[TaskKind, float]:
        return {kind: self.mix[kind] for kind in MIX if self.mix.get(kind)} if self.kind == "all" else {self.kind: 1}


class Rejections:
    """The ids that were rejected before. A commit's task does not depend on today's tree, and any other does."""

    def __init__(self, settings: object, snapshot: Snapshot) -> None:
        folders = (digest_of_value(key, 24) for key in (settings, (settings, snapshot.digest)))
        self._of_commits, self._of_tree = (
            AppendLog(state_dir("cache", "rejections", f) / "ids.jsonl") for f in folders
        )
        self.ids = {name for log in (self._of_commits, self._of_tree) for _, name in log.read()}

    def add(self, instance_id: str) -> None:
        log = self._of_commits if re.search(r"\.commit-\w+$", instance_id) else self._of_tree
        make_private_folder(log.path.parent)  # `ctxagent clean` may have removed it meanwhile.
        log.append(json.dumps(instance_id))
        self.ids.add(instance_id)


class Search:
    """Tries commits and bugs until the file has enough tasks.

    Weak tasks are set aside until there are no others. Those whose issues name a faulty function are set aside once
    they have had their share, for as long as others turn up.
    """

    def __init__(
        self,
        factory: TaskFactory,
        environment: Environment,
        options: MakeOptions,
        file: TaskFile,
        rejections: Rejections,
        writer: IssueWriter | None,
    ) -> None:
        self._factory, self._environment, self._options = factory, environment, options
        self._file, self._rejections, self._writer = file, rejections, writer
        self._repo, self._listener = factory.source.name, factory.listener
        self._total = len(file.origins(self._repo))
        self._namings_left = options.count // TASKS_PER_NAMING - file.count_naming(self._repo)
        self._set_aside: dict[str, Task] = {}
        self._fruitless_visits = 0
        self.rejected: Counter[str] = Counter()

    async def run(self, commits: list[Commit]) -> None:
        factory, environment, options = self._factory, self._environment, self._options
        inventory, timeout = await take_inventory(environment), options.test_timeout
        pytest = as_pytest(options.test_cmd, environment.snapshot, inventory.pins)
        miner = CommitMiner(factory, pytest or options.test_cmd or "", inventory.copies, timeout, options.splits)
        self._listener(Notice("Running the tests, to see which pass and what they cover", transient=True))
        if pytest and options.shares.keys() != {"history"}:
            survey = await take_survey(environment, pytest, timeout)
            functions = _breakable(list(covered_functions(environment.snapshot, survey)), inventory, self._listener)
            self._listener(Notice(f"{len(survey.passing)} tests pass, and cover {len(functions)} functions."))
            planter = BugPlanter(factory, environment, survey, pytest, timeout)
            await self._mix(partial(self._visits, miner, planter, functions, commits))
        else:
            command = pytest.command(pytest.paths) if pytest else options.test_cmd or ""
            async with await Workspace.start(environment) as workspace:
                check_suite(await run_tests(workspace, command, timeout), timeout)
            self._listener(Notice(f"Making tasks from history alone. Commits that could be fixes: {len(commits)}."))
        if "history" in options.shares:
            await self._visit_all((partial(miner.visit, each) for each in self._unused(commits)), options.count)
        self._take_spares(sorted(self._set_aside.values(), key=_is_weak))

    async def _mix(self, visits_for: Callable[[TaskKind, int], Iterator[Visit]]) -> None:
        """Give each kind its share of the room that is left, round after round. Only the first round has history."""
        shares = self._options.shares
        while shares and self._total < self._options.count:
            exhausted: set[TaskKind] = {"history"}
            for place, (kind, share) in enumerate(shares.items()):
                wanted = math.ceil((self._options.count - self._total) * share / sum([*shares.values()][place:]))
                if not await self._visit_all(visits_for(kind, wanted), self._total + wanted):
                    exhausted.add(kind)
            shares = {kind: share for kind, share in shares.items() if kind not in exhausted}

    def _visits(
        self,
        miner: CommitMiner,
        planter: BugPlanter,
        tested: list[Function],
        commits: list[Commit],
        kind: TaskKind,
        wanted: int,
    ) -> Iterator[Visit]:
        """Yield a visit for each commit, function or group of functions that has something untried of this kind."""
        options, repo, survey = self._options, self._repo, planter.survey
        functions = [function for function in tested if split_of(function.address) in options.splits]
        if kind == "history":
            newest = islice(filter(miner.is_in_splits, self._unused(commits)), COMMITS_PER_TASK * wanted)
            yield from (partial(miner.visit, commit) for commit in newest)
        elif kind == "revert":
            for commit in (commit for commit in commits if commit.instance_id not in self._file.ids):
                if self._is_new(commit.revert_id):
                    yield partial(self._revert, planter, commit, tested)
        elif kind == "combined":
            groups = ((name, group) for name, group in groups_of(functions, repo).items() if self._is_new(name))
            for name, group in islice(groups, GROUPS_PER_TASK * wanted):
                yield partial(planter.combine, name, [small_bugs(f, survey, repo, kind) for f in group])
        else:
            made = Counter(origin.function for origin in self._file.origins(repo))
            functions = list(filter(planter.is_tested_indirectly, functions)) if kind == "hidden" else functions
            for function in in_visiting_order(functions, made, options.seed, options.per_function):
                bugs = (
                    removed_body(function, repo)
                    if kind == "removal"
                    else small_bugs(function, survey, repo, options.seed)
                )
                if untried := [bug for bug in bugs if self._is_new(bug.instance_id)]:
                    yield partial(planter.visit, untried, min(options.per_function, wanted), hide=kind == "hidden")

    async def _revert(self, planter: BugPlanter, commit: Commit, tested: list[Function]) -> list[TaskOrRejection]:
        try:
            bug = await asyncio.to_thread(reverted_fix, self._factory.source, commit, tested)
        except GitError:
            bug = "git cannot read the commit"
        if isinstance(bug, str):
            return [Rejection(commit.revert_id, bug)]
        return await planter.visit([bug], 1, hide=True) if bug.origin.split in self._options.splits else []

    def _unused(self, commits: list[Commit]) -> list[Commit]:
        """List the commits that have not been tried. One commit gives either a `history` or a `revert` task."""
        return [each for each in commits if self._is_new(each.instance_id) and each.revert_id not in self._file.ids]

    async def _visit_all(self, visits: Iterable[Visit], until: int) -> bool:
        """Run visits until there are `until` tasks, and say whether any gave a result.

        Results are taken in order, so the file does not depend on --jobs.
        """
        slots, waiting, has_results = asyncio.Semaphore(self._options.jobs), iter(visits), False
        begun: deque[asyncio.Task[tuple[list[TaskOrRejection], int]]] = deque()
        in_hand = 0

        async def in_turn(visit: Visit) -> tuple[list[TaskOrRejection], int]:
            nonlocal in_hand
            async with slots:
                if self._total + in_hand >= until:  # Earlier visits have enough, and wait for a slow one before them.
                    return [], 0
                results = await visit()
                in_hand += (certain := sum(map(self._is_certain, results)))
            # A model's answers need no sandbox's slot.
            return await asyncio.gather(*map(self._reworded, results)), certain

        try:
            while self._total < until:
                while len(begun) < 4 * self._options.jobs and (visit := await asyncio.to_thread(next, waiting, None)):
                    begun.append(asyncio.create_task(in_turn(visit)))
                if not begun:
                    break
                results, certain = await asyncio.shield(begun[0])
                self._keep_all(results)
                has_results |= bool(results)
                in_hand -= certain
                begun.popleft()
        finally:
            for task in begun:
                task.cancel()
            await asyncio.gather(*begun, return_exceptions=True)
        return has_results

    def _keep_all(self, results: list[TaskOrRejection]) -> None:
        """Take one visit's results. If every issue names its function, settle for that before all bugs are tried."""
        written, spares = self._total, len(self._set_aside)
        for result in results:
            self._keep(result)
        if self._total > written:
            self._fruitless_visits = 0
        elif len(self._set_aside) > spares:
            self._fruitless_visits += 1
            if self._fruitless_visits >= PATIENCE:
                self._take_spares([task for task in self._set_aside.values() if not _is_weak(task)])

    def _take_spares(self, spares: list[Task]) -> None:
        for task in spares[: self._options.count - self._total]:
            self._append(self._set_aside.pop(task.instance_id))

    def _keep(self, result: TaskOrRejection) -> None:
        if isinstance(result, Rejection):
            logging.getLogger(__name__).debug("Rejected %s: %s", result.instance_id, result.reason)
            self.rejected[result.reason] += 1
            self._rejections.add(result.instance_id)
        elif _is_weak(result.task) or (self._is_naming(result) and self._namings_left <= 0):
            self._set_aside[result.task.instance_id] = result.task
        elif self._is_new(result.task.instance_id) and self._total < self._options.count:
            self._namings_left -= self._is_naming(result)
            self._append(result.task)
        progress = f"{self._total} of {self._options.count} tasks, {self.rejected.total()} candidates rejected"
        spare = f", {len(self._set_aside)} set aside" if self._set_aside else ""
        self._listener(Notice(progress + spare, transient=True))

    def _is_certain(self, result: TaskOrRejection) -> bool:
        """Whether a result will be written, whatever the visits before it find."""
        return isinstance(result, MadeTask) and not _is_weak(result.task) and not self._is_naming(result)

    def _is_naming(self, made: MadeTask) -> bool:
        return names_function(made.task.problem_statement, made.functions)

    async def _reworded(self, result: TaskOrRejection) -> TaskOrRejection:
        if not self._writer or isinstance(result, Rejection):
            return result
        return replace(result, task=await self._writer.rewritten(result.task, result.functions))

    def _append(self, task: Task) -> None:
        self._file.append(task)
        self._total += 1

    def _is_new(self, instance_id: str) -> bool:
        return not any(instance_id in known for known in (self._file.ids, self._rejections.ids, self._set_aside))


def _is_weak(task: Task) -> bool:
    return bool(task.origin and task.origin.weak)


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
