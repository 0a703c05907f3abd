"""Tasks from bugs put into a function that the tests cover."""

import posixpath
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass

from ctxagent.agent.proof.paths import is_test
from ctxagent.common.digests import digest_of_value
from ctxagent.evals.tasks.making.factory import Rejection, TaskFactory, TaskOrRejection, patch_text
from ctxagent.evals.tasks.making.functions import Function, Module, parse
from ctxagent.evals.tasks.making.issue_text import FailedTest, describe
from ctxagent.evals.tasks.making.mutations import Mutation, mutations_of
from ctxagent.evals.tasks.making.repository import identifier
from ctxagent.evals.tasks.making.suite import Pytest, SuiteRun, Survey, Test, junit_name, run_with, without_parameters
from ctxagent.evals.tasks.splits import split_of
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.files import SYMLINK, Change, File
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.task import Origin

TRIES_PER_VISIT = 10
# A bug is taken to hang when its tests need this many times their usual time, and some seconds more.
HANG_FACTOR, HANG_SECONDS = 2, 2


@dataclass(frozen=True)
class Bug:
    instance_id: str
    function: Function
    mutation: Mutation


@dataclass(frozen=True)
class _Caught:
    bug: Bug
    broken: File
    report: SuiteRun
    failing: set[str]


def covered_functions(snapshot: Snapshot, survey: Survey) -> Iterator[Function]:
    test_files = {test.path for test in survey.tests}
    for path in sorted(survey.lines):
        file = snapshot.read(path)
        if file and file.mode != SYMLINK and path.endswith(".py") and not is_test(path) and path not in test_files:
            functions = Module(path, file.data).functions()
            yield from (function for function in functions if survey.covering(path, function.body_lines))


def bugs_in(function: Function, survey: Survey, repo: str, seed: int) -> list[Bug]:
    """List a function's bugs in the order to try them: shuffled, then one of each kind before a second of any.

    An id depends on the function's text alone, so it outlives commits that change other code.
    """
    module, bugs = function.module, {}
    start, end = module.start(function.node), module.end(function.node)
    for mutation in mutations_of(function):
        if survey.covering(module.path, mutation.lines):
            broken = module.data[start : mutation.start], mutation.replacement.encode(), module.data[mutation.end : end]
            digest = digest_of_value((function.address, module.data[start:end], b"".join(broken)), 10)
            bugs[digest] = Bug(f"{repo}.{identifier(function.name)}.{mutation.kind}-{digest}", function, mutation)
    seen: Counter[str] = Counter()
    ranked: list[tuple[int, int, Bug]] = []
    for bug in sorted(bugs.values(), key=lambda bug: digest_of_value((seed, bug.instance_id))):
        seen[bug.mutation.kind] += 1
        ranked.append((seen[bug.mutation.kind], len(ranked), bug))
    return [bug for _, _, bug in sorted(ranked)]


def in_visiting_order(functions: list[Function], made: Counter[str], seed: int, per_visit: int) -> list[Function]:
    """Put functions with the fewest tasks first, so that a later run covers new ones before old ones."""
    return sorted(functions, key=lambda f: (made[f.address] // per_visit, digest_of_value((seed, f.address))))


@dataclass(frozen=True)
class BugInjector:
    factory: TaskFactory
    environment: Environment
    survey: Survey
    pytest: Pytest
    timeout: float

    async def visit(self, function: Function, bugs: list[Bug], wanted: int) -> list[TaskOrRejection]:
        """Try `bugs` in one sandbox until `wanted` hold. The sound code runs first and last, each kept bug twice."""
        tests = self.survey.tests_for(function)
        command = self.pytest.command(sorted(test.id for test in tests))
        caught: list[_Caught] = []
        rejected: list[TaskOrRejection] = []
        async with await Workspace.start(self.environment) as workspace:
            first = last = await run_with(workspace, {}, command, self.timeout)
            if not first.passed:
                return [Rejection(bug.instance_id, "its tests do not pass alone") for bug in bugs]
            for bug in bugs[:TRIES_PER_VISIT]:
                result = await self._try(workspace, bug, tests, command, first)
                if isinstance(result, str):
                    rejected.append(Rejection(bug.instance_id, result))
                else:
                    caught.append(result)
                if len(caught) == wanted:
                    break
            if caught:
                last = await run_with(workspace, {}, command, self.timeout)
        passing = first.passed & last.passed & self.survey.passing
        return rejected + [await self._task(each, tests, command, passing) for each in caught]

    async def _try(
        self, workspace: Workspace, bug: Bug, tests: list[Test], command: str, sound: SuiteRun
    ) -> _Caught | str:
        module = bug.function.module
        broken = File(bug.mutation.applied_to(module.data), self._file(module.path).mode)
        if parse(broken.data) is None:
            return "not valid Python"
        covering = set(self.survey.covering(module.path, bug.mutation.lines))
        quick = self.pytest.command(sorted(test.id for test in tests if test in covering))
        reports: list[SuiteRun] = []
        for each in (quick, command):
            report = await run_with(workspace, {module.path: broken}, each, sound.seconds * HANG_FACTOR + HANG_SECONDS)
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
        return _Caught(bug, broken, whole, screened.failed & whole.failed)

    async def _task(self, caught: _Caught, tests: list[Test], command: str, passing: set[str]) -> TaskOrRejection:
        bug, path = caught.bug, caught.bug.function.module.path
        if not (failing := sorted(caught.failing & passing)):
            return Rejection(bug.instance_id, "not repeatable")
        patch = await patch_text([Change(path, caught.broken, self._file(path))])
        failures = self._failures(caught.report, failing, tests)
        if not (told := describe(failures, patch)):
            return Rejection(bug.instance_id, "the failure gives the fix away")
        shown, text = told
        address = bug.function.address
        other_files = {failure.test.partition("::")[0] for failure in failures} - {shown.test.partition("::")[0]}
        return self.factory.task(
            instance_id=bug.instance_id,
            problem_statement=text,
            patch=patch,
            bug_patch=await patch_text([Change(path, self._file(path), caught.broken)]),
            hidden_files=[file for file in sorted(other_files) if self._can_hide(file)],
            FAIL_TO_PASS=failing,
            PASS_TO_PASS=sorted(caught.report.passed & passing),
            test_cmd=command,
            origin=Origin(kind="procedural", function=address, change=bug.mutation.kind, split=split_of(address)),
        )

    def _failures(self, report: SuiteRun, failing: Container[str], tests: list[Test]) -> list[FailedTest]:
        """List the failures with the most focused test first, since it makes the clearest issue."""
        reported = [(name, said) for name, said in report.failures().items() if name in failing]
        modules = {test.path: Module(test.path, self._file(test.path).data) for test in tests}
        return [
            FailedTest(test.id + name.removeprefix(junit_name(test.id)), *said, modules[test.path])
            for test in sorted(tests, key=lambda test: (test.reach, test.id))
            for name, said in reported
            if without_parameters(name) == junit_name(test.id)
        ]

    def _can_hide(self, path: str) -> bool:
        """Whether a test file can be hidden from the agent: not if another test might import it."""
        snapshot, name = self.environment.snapshot, posixpath.basename(path).removesuffix(".py")
        others = (other for other in snapshot.paths if other != path and other.endswith(".py") and is_test(other))
        return is_test(path) and path in snapshot and not any(name in snapshot.text(other) for other in others)

    def _file(self, path: str) -> File:
        return self.environment.snapshot.read(path) or File(b"")
