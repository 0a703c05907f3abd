"""Tasks from real fixes: a commit that makes a small change to code and its tests, replayed on its parent."""

import asyncio
import contextlib
import os
import re
from collections.abc import Container
from dataclasses import dataclass, field
from datetime import UTC, datetime

from ctxagent.agent.proof.paths import is_test
from ctxagent.common.errors import SandboxError
from ctxagent.common.records import updated
from ctxagent.evals.grading.junit import function_of, without_parameters
from ctxagent.evals.tasks.making.factory import (
    MadeTask,
    Rejection,
    TaskFactory,
    TaskOrRejection,
    patch_text,
    snapshot_at,
)
from ctxagent.evals.tasks.making.functions import Function, Module, functions_changed
from ctxagent.evals.tasks.making.inspection import MOST_PROBLEMS, by_function, inspect_task
from ctxagent.evals.tasks.making.issue_text import FailedTest
from ctxagent.evals.tasks.making.repository import SourceRepo
from ctxagent.evals.tasks.making.suite import Pytest, SuiteRun, junit_name, run_with
from ctxagent.evals.tasks.splits import SPLITS, most_held_out, split_of
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.git import GitError, user_git
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.task import Origin

MAX_CODE_FILES = 5
MAX_CODE_LINES = 200
MAX_FILES = 30

_PROSE = re.compile(r"(^|/)(docs?|changelog\.d|\.github)/|\.(md|rst|txt)$|(^|/)(CHANGE|NEWS|AUTHORS|HISTORY)[A-Z]*$")
_TOOLING = re.compile(r"(^|/)(\.[^/]*|tox\.ini|noxfile\.py|setup\.(cfg|py)|pyproject\.toml|Makefile|[^/]*\.lock)$")
_MOCKS = re.compile(r"\b(mock|mocker|monkeypatch|patch)\b")
_SUBMODULE = 0o160000


@dataclass(frozen=True)
class Commit:
    repo: str
    id: str
    parent: str
    at: datetime
    code: list[str]

    @property
    def instance_id(self) -> str:
        return f"{self.repo}.commit-{self.id[:12]}"

    @property
    def revert_id(self) -> str:
        return f"{self.repo}.revert-{self.id[:12]}"


def find_commits(source: SourceRepo, depth: int) -> list[Commit]:
    """Find those of the last `depth` commits that could be fixes, the newest first."""
    options = ["--no-merges", "--no-renames", "--no-show-signature", "--no-textconv", "--numstat", "-z"]
    log = user_git(
        source.folder, "log", *options, f"--max-count={depth}", "--format=%x00%x01%ct %H %P", source.commit, "--"
    )
    found = []
    for entry in os.fsdecode(log).split("\0\x01")[1:]:
        heading, *rows = entry.split("\0")
        time, commit, *parents = heading.split()
        counts = [row.lstrip("\n").split("\t", 2) for row in rows if row.strip()]
        sizes = {path: sum(int(count) for count in lines if count.isdigit()) for *lines, path in counts}
        code = [path for path in sizes if not is_test(path) and not _PROSE.search(path)]
        is_small = len(code) <= MAX_CODE_FILES and sum(sizes[path] for path in code) <= MAX_CODE_LINES
        changes_behaviour = not all(map(_TOOLING.search, code))
        if parents and changes_behaviour and is_small and len(sizes) <= MAX_FILES and any(map(is_test, sizes)):
            found.append(Commit(source.name, commit, parents[0], datetime.fromtimestamp(int(time), UTC), code))
    return found


def changes_of(source: SourceRepo, commit: Commit) -> list[Change]:
    def file(mode: bytes, blob: bytes) -> File | None:
        if int(mode, 8) in (0, _SUBMODULE):
            return None
        return File(user_git(source.folder, "cat-file", "blob", blob.decode()), int(mode, 8))

    fields = user_git(source.folder, "diff-tree", "-r", "-z", "--no-renames", commit.parent, commit.id).split(b"\0")
    changes = []
    for row, path in zip(fields[::2], fields[1::2], strict=False):
        old_mode, new_mode, old, new, _ = row.removeprefix(b":").split()
        changes.append(Change(os.fsdecode(path), file(old_mode, old), file(new_mode, new)))
    return [change for change in changes if change.before != change.after]


# The old code is taken to hang when it needs this many times the fixed code's time, and some seconds more.
HANG_FACTOR, HANG_SECONDS = 3, 10


@dataclass(frozen=True)
class _CommitTests:
    before: SuiteRun
    failing: set[str]
    passing: set[str]


@dataclass(frozen=True)
class CommitMiner:
    """Turns commits into tasks. `runner` is pytest, given the changed test files, or a command to run whole."""

    factory: TaskFactory
    runner: Pytest | str
    copied: Container[str]
    timeout: float
    splits: Container[str] = SPLITS
    _changes: dict[str, list[Change]] = field(default_factory=dict)

    async def visit(self, commit: Commit) -> list[TaskOrRejection]:
        try:
            result = await self._task(commit)
        except UnicodeDecodeError:
            result = "the change is not UTF-8"
        except GitError:
            result = "git cannot read the commit"
        return [Rejection(commit.instance_id, result) if isinstance(result, str) else result] if result else []

    def is_in_splits(self, commit: Commit) -> bool:
        """Whether a visit may give a task or a rejection. A commit of another split gives neither."""
        with contextlib.suppress(GitError):
            changes = changes_of(self.factory.source, commit)
            if (functions := _functions(commit, changes)) and split_of(most_held_out(functions)) not in self.splits:
                return False
            self._changes[commit.id] = changes
        return True

    async def _task(self, commit: Commit) -> MadeTask | str | None:
        """Make a commit's task, or say why not. None for a commit of another split, which a later run may want."""
        if any(path in self.copied for path in commit.code):
            return "the environment holds a copy of the fix"
        changes = self._changes.pop(commit.id, None) or await asyncio.to_thread(changes_of, self.factory.source, commit)
        tests = [change for change in changes if is_test(change.path)]
        fix = [change for change in changes if not is_test(change.path)]
        functions = _functions(commit, changes)
        if not functions or not (command := self._command(tests)):
            return "no test changed with the code"
        if split_of(function := most_held_out(functions)) not in self.splits:
            return None
        origin = Origin(
            kind="history", function=function, change=commit.id, split=split_of(function), committed_at=commit.at
        )
        fields = {"patch": await patch_text(fix), "test_patch": await patch_text(tests), "test_cmd": command}
        async with snapshot_at(self.factory.source, commit.parent) as snapshot:
            if any(snapshot.read(change.path) != change.before for change in changes):
                return "git converts its files on checkout"
            factory = self.factory.at(snapshot)
            async with contextlib.AsyncExitStack() as stack:
                try:
                    environment = await stack.enter_async_context(factory.environment(snapshot))
                except SandboxError:
                    return "set-up fails at that commit"
                if isinstance(checked := await self._check(environment, tests, fix, command), str):
                    return checked
                failures, written = self._failures(checked, tests), _written_by(tests)
                new = [failure for failure in failures if function_of(failure.name) in written]
                if len(by_function(new)) > MOST_PROBLEMS:
                    return "its tests ask for too much for one issue"
                task = factory.task(
                    instance_id=commit.instance_id,
                    base_commit=commit.parent,
                    problem_statement="",
                    FAIL_TO_PASS=sorted(checked.failing),
                    PASS_TO_PASS=without_new_mocks(sorted(checked.passing), tests),
                    origin=origin,
                    **fields,
                )
                if not (inspection := await inspect_task(task, environment, self.timeout)):
                    return "hangs, or exhausts memory"
        if not (issue := inspection.issue_on_each_test(new) if new else inspection.issue(failures, hidden=True)):
            return "the failure gives the fix away"
        origin = updated(origin, weak=inspection.is_weak(hidden=True, problems=issue.problems))
        return MadeTask(updated(task, problem_statement=issue.text, origin=origin), functions)

    def _command(self, tests: list[Change]) -> str | None:
        if isinstance(self.runner, str):
            return self.runner
        files = [path for path, module in _modules(tests).items() if _has_tests(module)]
        return self.runner.command(files) if files else None

    async def _check(
        self, environment: Environment, tests: list[Change], fix: list[Change], command: str
    ) -> _CommitTests | str:
        """Run the tests twice on each side, each time in a new sandbox so that nothing compiled is shared."""

        async def run(changes: list[Change], timeout: float) -> SuiteRun:
            async with await Workspace.start(environment) as workspace:
                return await run_with(workspace, {change.path: change.after for change in changes}, command, timeout)

        after = await run(tests + fix, self.timeout)
        if not after.passed:
            return "no test passes at that commit"
        patience = after.seconds * HANG_FACTOR + HANG_SECONDS
        before = await run(tests, patience)
        if before.outcome.limit:
            return "hangs, or exhausts memory"
        # Tests that cannot even load without the commit need names that no issue could tell.
        if not before.failed & after.passed:
            return "no test fails before the commit"
        before_again, after_again = await run(tests, patience), await run(tests + fix, self.timeout)
        passing = after.passed & after_again.passed
        if not (failing := before.failed & before_again.failed & passing):
            return "not repeatable"
        return _CommitTests(before, failing, before.passed & before_again.passed & passing)

    def _failures(self, checked: _CommitTests, tests: list[Change]) -> list[FailedTest]:
        modules = _modules(tests).values() if isinstance(self.runner, Pytest) else ()
        ids = [(f"{m.path}::{f.name.replace('.', '::')}", m) for m in modules for f in m.functions()]
        known = {junit_name(test): (test, module) for test, module in ids}
        changed = {name for change in tests for name in functions_changed(change)}
        helpers = [f for m in modules for f in m.functions() if f.address in changed and not _is_a_test(f)]
        failures = []
        for name, said in checked.before.failures().items():
            if name in checked.failing:
                test, module = known.get(without_parameters(name), (name, None))
                failures.append(FailedTest(test, *said, module, name, new_helpers=helpers))
        return failures


def without_new_mocks(passing: list[str], tests: list[Change]) -> list[str]:
    """Leave out a commit's own tests that mock something. Unseen, they would demand the reference fix's very calls."""
    mocking = {name for name, function in _written_by(tests).items() if _MOCKS.search(function.text)}
    return [test for test in passing if function_of(test) not in mocking]


def _written_by(tests: list[Change]) -> dict[str, Function]:
    """Find the functions that a commit adds to its tests or changes there, by their bare names."""
    changed = {name for change in tests for name in functions_changed(change)}
    return {f.node.name: f for module in _modules(tests).values() for f in module.functions() if f.address in changed}


def _functions(commit: Commit, changes: list[Change]) -> list[str]:
    return [name for change in changes if change.path in commit.code for name in functions_changed(change)]


def _modules(changes: list[Change]) -> dict[str, Module]:
    return {c.path: Module(c.path, c.after.data) for c in changes if c.after and c.path.endswith(".py")}


def _has_tests(module: Module) -> bool:
    return any(map(_is_a_test, module.functions()))


def _is_a_test(function: Function) -> bool:
    return function.node.name.startswith("test")
