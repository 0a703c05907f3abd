"""Tasks from planted bugs: each is tried against the tests, and kept if they catch it repeatably."""

import posixpath
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ctxagent.agent.proof.paths import is_test
from ctxagent.common.records import updated
from ctxagent.evals.grading.junit import without_parameters
from ctxagent.evals.tasks.making.bugs import Bug, combined
from ctxagent.evals.tasks.making.examples import confirmed
from ctxagent.evals.tasks.making.factory import MadeTask, Rejection, TaskFactory, TaskOrRejection, patch_text
from ctxagent.evals.tasks.making.functions import Function, Module, parse
from ctxagent.evals.tasks.making.inspection import MOST_PROBLEMS, Inspection, by_function, inspect_task
from ctxagent.evals.tasks.making.issue_text import FailedTest, gives_away, names_function, report_of
from ctxagent.evals.tasks.making.suite import Pytest, SuiteRun, Survey, Test, junit_name, run_with
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.task import Task

TRIES_PER_VISIT = 10
TRIES_PER_PART = 2
# Hiding more tests than this would leave the agent too little of the suite.
MOST_HIDDEN_TESTS = 12
# A bug is taken to hang when its tests need this many times their usual time, and some seconds more.
HANG_FACTOR, HANG_SECONDS = 2, 2


@dataclass(frozen=True)
class _Draft:
    """A caught bug's task, which has no issue yet."""

    bug: Bug
    task: Task
    failures: list[FailedTest]


@dataclass(frozen=True)
class BugPlanter:
    factory: TaskFactory
    environment: Environment
    survey: Survey
    pytest: Pytest
    timeout: float
    _parts: dict[str, tuple[Bug, Inspection] | None] = field(default_factory=dict)

    async def visit(self, bugs: Sequence[Bug], wanted: int, *, hide: bool) -> list[TaskOrRejection]:
        """Make tasks of up to `wanted` of these bugs, which are in the same functions."""
        drafts, results = await self._catch(bugs, wanted)
        for draft in drafts:
            if inspection := await self._inspect(draft):
                results.append(self._finished(draft, inspection, hide))
            else:
                results.append(Rejection(draft.task.instance_id, "hangs, or exhausts memory"))
        return results

    async def combine(self, instance_id: str, choices: Sequence[Sequence[Bug]]) -> list[TaskOrRejection]:
        """Make one task of a bug from each list. Its issue has an example of each, so that all can be found."""
        parts = [part for bugs in choices if (part := await self._part(bugs))]
        if len(parts) < 2:
            return [Rejection(instance_id, "too few of its bugs have an example")]
        bug = combined(instance_id, [part for part, _ in parts])
        drafts, rejected = await self._catch([bug], 1)
        if not drafts:
            return rejected
        functions = [function.address for function in bug.functions]
        wanted = [inspection.examples[0] for _, inspection in parts]
        examples = await confirmed(wanted, self.environment, {}, self._broken_files(bug))
        if len({example.call for example in examples}) < len(parts):
            return [Rejection(instance_id, "one bug hides another")]
        # Only the first few failing tests get variants, and each bug needs one among them.
        telling = [test for _, each in parts if each.standard for test, _ in each.standard.telling.most_common(1)]
        task = drafts[0].task
        if not set(telling) <= set(task.FAIL_TO_PASS):
            return [Rejection(instance_id, "one bug hides another")]
        task = updated(task, FAIL_TO_PASS=list(dict.fromkeys([*telling, *task.FAIL_TO_PASS])))
        hidden = sorted({name for _, inspection in parts for name in inspection.definitions})
        is_hidden = len(hidden) <= MOST_HIDDEN_TESTS and not any(names_function(e.code, functions) for e in examples)
        text = report_of(examples, instance_id, unnamed=() if is_hidden else functions)
        if gives_away(text, task.patch):
            return [Rejection(instance_id, "the failure gives the fix away")]
        origin = updated(bug.origin, weak=False)
        task = updated(task, problem_statement=text, origin=origin, hidden_tests=hidden if is_hidden else [])
        return [MadeTask(task, functions)]

    def is_tested_indirectly(self, function: Function) -> bool:
        """Whether some test runs a function without naming it, so that an issue need not name it either."""
        tests = self.survey.covering(function.module.path, function.body_lines)
        return any(not names_function(self._test_sources.get(test.id, ""), [function.address]) for test in tests)

    @cached_property
    def _test_sources(self) -> dict[str, str]:
        modules = (Module(path, self._file(path).data) for path in {test.path for test in self.survey.tests})
        return {f"{m.path}::{f.name.replace('.', '::')}": f.text for m in modules for f in m.functions()}

    async def _part(self, bugs: Sequence[Bug]) -> tuple[Bug, Inspection] | None:
        """Find a function's bug for combining. It is kept for other groups, since finding one takes many test runs."""
        if not bugs:
            return None
        if (function := bugs[0].origin.function) not in self._parts:
            found = None
            for draft in (await self._catch(bugs, TRIES_PER_PART))[0]:
                inspection = await self._inspect(draft)
                if inspection and inspection.examples and not inspection.is_weak(hidden=False):
                    found = draft.bug, inspection
                    break
            self._parts[function] = found
        return self._parts[function]

    async def _inspect(self, draft: _Draft) -> Inspection | None:
        return await inspect_task(draft.task, self.environment, self.timeout)

    def _finished(self, draft: _Draft, found: Inspection, hide: bool) -> TaskOrRejection:
        """Write the issue. Tests are hidden only behind an example that runs without naming the faulty function."""
        task, origin = draft.task, draft.bug.origin
        can_hide = found.has_indirect_example and 0 < len(found.definitions) <= MOST_HIDDEN_TESTS
        is_revert = origin.kind == "revert"
        hide = hide and can_hide and not (is_revert and len(by_function(draft.failures)) > MOST_PROBLEMS)
        issue = (
            found.issue_on_each_test(draft.failures) if hide and is_revert else found.issue(draft.failures, hidden=hide)
        )
        if not issue:
            return Rejection(task.instance_id, "the failure gives the fix away")
        origin = updated(origin, weak=found.is_weak(hidden=hide, problems=issue.problems))
        if hide:
            origin = updated(origin, kind="hidden") if origin.kind == "procedural" else origin
            task = updated(task, hidden_tests=found.definitions)
        else:
            files = {failure.name: failure.test.partition("::")[0] for failure in draft.failures}
            others = set(files.values()) - {files.get(issue.test)}
            task = updated(task, hidden_files=sorted(filter(self._can_hide, others)))
        return MadeTask(
            updated(task, problem_statement=issue.text, origin=origin), found.functions or [origin.function]
        )

    async def _catch(self, bugs: Sequence[Bug], wanted: int) -> tuple[list[_Draft], list[TaskOrRejection]]:
        """Try `bugs` in one sandbox until `wanted` hold. The sound code runs first and last, each kept bug twice."""
        tests = list(dict.fromkeys(test for function in bugs[0].functions for test in self.survey.tests_for(function)))
        command = self.pytest.command(sorted(test.id for test in tests))
        caught: list[tuple[Bug, SuiteRun, set[str]]] = []
        rejected: list[TaskOrRejection] = []
        async with await Workspace.start(self.environment) as workspace:
            first = last = await run_with(workspace, {}, command, self.timeout)
            if not first.passed:
                return [], [Rejection(bug.instance_id, "its tests do not pass alone") for bug in bugs]
            for bug in bugs[:TRIES_PER_VISIT]:
                result = await self._try(workspace, bug, tests, command, first)
                if isinstance(result, str):
                    rejected.append(Rejection(bug.instance_id, result))
                else:
                    caught.append((bug, *result))
                if len(caught) == wanted:
                    break
            if caught:
                last = await run_with(workspace, {}, command, self.timeout)
        passing, drafts = first.passed & last.passed & self.survey.passing, []
        for bug, report, failed in caught:
            if failing := sorted(failed & passing):
                task = await self._task(bug, failing, sorted(report.passed & passing), command)
                drafts.append(_Draft(bug, task, self._failures(report, failing, tests)))
            else:
                rejected.append(Rejection(bug.instance_id, "not repeatable"))
        return drafts, rejected

    async def _try(
        self, workspace: Workspace, bug: Bug, tests: list[Test], command: str, sound: SuiteRun
    ) -> tuple[SuiteRun, set[str]] | str:
        """Return the tests' report on the bug and those that failed twice, or the reason to reject it."""
        broken = self._broken_files(bug)
        if any(parse(file.data) is None for file in broken.values()):
            return "not valid Python"
        covering = {
            test for module, mutation in bug.edits for test in self.survey.covering(module.path, mutation.lines)
        }
        quick = self.pytest.command(sorted(test.id for test in tests if test in covering))
        reports: list[SuiteRun] = []
        for each in (quick, command):
            report = await run_with(workspace, broken, each, sound.seconds * HANG_FACTOR + HANG_SECONDS)
            if report.outcome.limit:
                return "hangs, or exhausts memory"
            if not report.statuses.keys() & sound.passed:
                return "stops the tests from loading"
            if not report.failed & sound.passed:
                return "not repeatable" if reports else "no test notices"
            reports.append(report)
        screened, whole = reports
        if screened.failed & whole.passed or screened.passed & whole.failed:
            return "not repeatable"
        return whole, screened.failed & whole.failed

    async def _task(self, bug: Bug, failing: list[str], passing: list[str], command: str) -> Task:
        broken = sorted(self._broken_files(bug).items())
        return self.factory.task(
            instance_id=bug.instance_id,
            problem_statement="",
            patch=await patch_text([Change(path, file, self._file(path)) for path, file in broken]),
            bug_patch=await patch_text([Change(path, self._file(path), file) for path, file in broken]),
            FAIL_TO_PASS=failing,
            PASS_TO_PASS=passing,
            test_cmd=command,
            origin=bug.origin,
        )

    def _failures(self, report: SuiteRun, failing: Container[str], tests: list[Test]) -> list[FailedTest]:
        """List the failures with the most focused test first, since it makes the clearest issue."""
        reported = [(name, said) for name, said in report.failures().items() if name in failing]
        modules = {test.path: Module(test.path, self._file(test.path).data) for test in tests}
        return [
            FailedTest(test.id, *said, modules[test.path], name)
            for test in sorted(tests, key=lambda test: (test.reach, test.id))
            for name, said in reported
            if without_parameters(name) == junit_name(test.id)
        ]

    def _can_hide(self, path: str) -> bool:
        """Whether a test file can be hidden from the agent: not if another test might import it."""
        snapshot, name = self.environment.snapshot, posixpath.basename(path).removesuffix(".py")
        others = (other for other in snapshot.paths if other != path and other.endswith(".py") and is_test(other))
        return is_test(path) and path in snapshot and not any(name in snapshot.text(other) for other in others)

    def _broken_files(self, bug: Bug) -> dict[str, File]:
        return {path: File(data, self._file(path).mode) for path, data in bug.files().items()}

    def _file(self, path: str) -> File:
        return self.environment.snapshot.read(path) or File(b"")
