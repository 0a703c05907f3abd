"""One run of a task's tests on a patch, in a fresh sandbox."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ctxagent.common.diffs import patch_bytes, touched_paths
from ctxagent.evals.grading import official
from ctxagent.evals.grading.junit import cases_in, failure_messages, statuses_of
from ctxagent.evals.tasks.trees import patched_files
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.files import FOLDER, ROOT, Change, File, Files
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.task import JUNIT, JUNIT_REPORT, Task

MAX_LOG_BYTES = 64 << 20

_FOLDER = "/tmp/.grading"
# The official harness's attempts, less those that can leave a patch half applied.
_APPLY = ("git apply --verbose", "git apply --verbose --3way", "patch --batch --forward --fuzz=5 -p1 -i")
# It also drops an image's uncommitted changes, which a patch from `git diff` in that image repeats.
_AFTER_RESET = tuple(f"git checkout -- . ; git clean -fd; {command}" for command in _APPLY[1:])
# Limits that the kernel holds show only in what bash says of the process that it lost.
_LOST_PROCESS = re.compile(r"(?m): line \d+: +\d+ (Killed|File size limit exceeded)")


@dataclass
class TestRun:
    """The result of a run: why the patch did not apply (`problem`), or what the tests were killed for (`limit`).

    `statuses` parses the log again, which can be slow. Only a JUnit report gives the `messages` of failures.
    """

    problem: str | None = None
    limit: str | None = None
    seconds: float = 0
    changes: list[Change] = field(default_factory=list)
    statuses: Callable[[], dict[str, str]] = dict
    messages: dict[str, str] = field(default_factory=dict)
    report: dict[str, Any] = field(default_factory=dict)

    def tests(self, result: str) -> list[str]:
        """Those of the task's tests that the grader calls a "success", or a "failure"."""
        return [name for group in self.report.get("tests_status", {}).values() for name in group[result]]

    @property
    def resolved(self) -> bool:
        return bool(self.report.get("resolved"))


class KilledError(Exception):
    """An experiment was killed at a limit, so it shows nothing either way."""

    def __init__(self, run: TestRun) -> None:
        self.run = run


@dataclass
class TestRunner:
    """Runs one task's tests on any patch.

    `source` is the tree without the bug, and `untouched` says that `environment` holds that tree.
    `assets` go into the tree just before the tests run.
    """

    task: Task
    source: Snapshot
    environment: Environment
    untouched: bool
    timeout: float
    cores: asyncio.Semaphore
    assets: Files = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A doctest's file may be the very one with the bug, and putting that back would fix it.
        broken = touched_paths(self.task.bug_patch)
        named = {path: self.source.read(path) for path in _files_named(self.task, self.source) if path not in broken}
        lacking = [*self.task.hidden_files, *(test.partition("::")[0] for test in self.task.hidden_tests)]
        hidden = {path: self.source.read(path) for path in lacking}
        patched = patched_files(self.source, self.task.test_patch, "test_patch")
        self.test_files = named | hidden | patched
        # SWE-smith's convention, for a planted bug: all the task's test files are put back.
        self._restored = self.test_files if self.task.bug_patch else hidden | patched

    async def run(
        self,
        patch: str,
        log: Path,
        *,
        timeout: float | None = None,
        revert: Callable[[Change], bool] | None = None,
        prepare: Callable[[Workspace, list[Change]], Awaitable[Files]] | None = None,
        collect: Callable[[Workspace], Awaitable[None]] | None = None,
    ) -> TestRun:
        """Run the tests on `patch`, which may be empty. Changes for which `revert` holds are undone first.

        The files that `prepare` returns go in last, over the task's own tests. `collect` is called after the tests.
        """
        task = self.task
        bug = patched_files(self.source, task.bug_patch, "bug_patch") if self.untouched else {}
        async with await Workspace.start(self.environment, bug) as workspace:
            run = await apply_prediction(workspace, patch, may_reset=self.untouched and not bug) if patch else TestRun()
            if run.problem:
                log.write_text(run.problem)
                return run
            await workspace.undo(filter(revert, run.changes) if revert else [])
            last = {**self.assets, **(await prepare(workspace, run.changes) if prepare else {})}
            staged = {f"{_FOLDER}/files/{path}": file for path, file in last.items()}
            script = official.eval_script(task, f"cp -r {_FOLDER}/files/. {ROOT}/" if staged else ":")
            tests = {} if task.eval_script else self._restored
            await workspace.write({**tests, **staged, f"{_FOLDER}/eval.sh": File(patch_bytes(script))})
            async with self.cores:
                began, command = time.monotonic(), f"bash {_FOLDER}/eval.sh"
                outcome = await workspace.run(command, timeout=timeout or self.timeout, max_output=MAX_LOG_BYTES)
                run.seconds = time.monotonic() - began
            xml = (await workspace.open(JUNIT_REPORT, MAX_LOG_BYTES)).data if task.log_parser == JUNIT else b""
            if collect:
                await collect(workspace)
        log.write_text(outcome.output, encoding="utf-8")
        run.limit = outcome.limit
        if not run.limit and not collect and (lost := _LOST_PROCESS.search(outcome.output)):
            run.limit = "killed" if lost[1] == "Killed" else "file size"
        if task.log_parser == JUNIT:
            cases = cases_in(xml)
            run.statuses, run.messages = statuses_of(cases).copy, failure_messages(cases)
            run.report = official.report_of_statuses(task, run.statuses())
        else:
            run.statuses = partial(official.statuses_in, task, log)
            run.report = await asyncio.to_thread(official.report_of_log, task, log)
        return run


async def apply_prediction(workspace: Workspace, patch: str, *, may_reset: bool) -> TestRun:
    await workspace.write({f"{_FOLDER}/patch.diff": File(patch_bytes(patch))})
    complaints = []
    for command in _APPLY + _AFTER_RESET if may_reset else _APPLY:
        outcome = await workspace.run(f"{command} {_FOLDER}/patch.diff", timeout=600)
        changes = await workspace.changes(also=lambda path: True)
        changes = [c for c in changes if not c.path.startswith("/") and c.before != c.after and c.after != FOLDER]
        if outcome.exit_code == 0:
            return TestRun(changes=changes)
        complaints.append(outcome.output.strip())
        await workspace.undo(changes)
    return TestRun(problem=complaints[0] or "git could not apply it")


def _files_named(task: Task, source: Snapshot) -> Iterator[str]:
    """The files in ids such as `unit/test_a.py::test_b` and JUnit's `unit.test_a.Case::test_b`."""
    for place in {name.partition("::")[0] for name in task.FAIL_TO_PASS + task.PASS_TO_PASS if "::" in name}:
        parts = place.split(".")
        candidates = [place, *("/".join(parts[:length]) + ".py" for length in range(len(parts), 0, -1))]
        yield from [path for path in candidates if path in source][:1]
