"""Running a project's tests in a sandbox, and surveying which of them pass and which lines each one runs."""

import json
import posixpath
import re
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from ctxagent.agent.proof.runners.pytest import TAKE_A_VALUE
from ctxagent.common.errors import InputError
from ctxagent.common.terminal import plain_text
from ctxagent.evals.grading.junit import cases_in, statuses_of, without_parameters
from ctxagent.evals.tasks.making.functions import Function
from ctxagent.evals.tasks.making.inside import trace_plugin
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.files import ROOT, File, Files
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.sandbox.workspace import CommandResult, Workspace
from ctxagent.store.task import JUNIT_REPORT, PYTEST

MAX_REPORT_BYTES = 64 << 20

_PLAIN_PYTEST = re.compile(r"\s*(?:python3? -m )?pytest((?: [^;&|<>$`\n*]*)?)")
# These plugins would hide tests from the tracer, change their order from run to run, or repeat them for seconds.
_TAMED = {
    "pytest-benchmark": ["--benchmark-disable"],
    "pytest-xdist": ["-n0"],
    "pytest-cov": ["--no-cov"],
    "pytest-randomly": ["-p", "no:randomly"],
}


@dataclass(frozen=True)
class SuiteRun:
    outcome: CommandResult
    seconds: float
    xml: bytes
    statuses: dict[str, str]

    @property
    def passed(self) -> set[str]:
        return {name for name, status in self.statuses.items() if status == "PASSED"}

    @property
    def failed(self) -> set[str]:
        return {name for name, status in self.statuses.items() if status in ("FAILED", "ERROR")}

    @property
    def tail(self) -> str:
        return "\n".join(self.outcome.output.strip().splitlines()[-15:])

    def failures(self) -> dict[str, tuple[str, str]]:
        """The message and the details of each test that failed."""
        return {
            name: (_plain(problem.get("message")), _plain(problem.text))
            for name, case in cases_in(self.xml)
            for problem in case
            if problem.tag in ("failure", "error")
        }


def _plain(reported: str | None) -> str:
    """XML cannot hold the escape that begins a colour, so pytest writes its code."""
    return plain_text((reported or "").replace("#x1B", "\x1b"))


async def run_tests(workspace: Workspace, command: str, timeout: float) -> SuiteRun:
    began = time.monotonic()
    outcome = await workspace.run(f"rm -f {JUNIT_REPORT}\n{command}", timeout=timeout)
    seconds = time.monotonic() - began
    xml = b"" if outcome.limit else (await workspace.open(JUNIT_REPORT, MAX_REPORT_BYTES)).data
    return SuiteRun(outcome, seconds, xml, statuses_of(cases_in(xml)))


async def run_with(workspace: Workspace, files: Files, command: str, timeout: float) -> SuiteRun:
    """Run the tests with `files` in place, and then put everything back, since broken code may write anywhere."""
    before = {path: workspace.file(path) for path in files}
    await workspace.write(files)
    report = await run_tests(workspace, command, timeout)
    await workspace.undo(await workspace.changes())
    await workspace.write(before)
    return report


@dataclass(frozen=True)
class Pytest:
    """Commands that run chosen tests. `paths` are those that the user's own command named."""

    options: list[str]
    paths: list[str]

    def command(self, tests: Iterable[str]) -> str:
        # pytest's own tracebacks parse every file that they pass through, which can take longer than the tests.
        fixed = ["-q", "--tb=native", "--maxfail=0", "--continue-on-collection-errors", f"--rootdir={ROOT}"]
        chosen = [f"./{test}" if test.startswith(("-", "@")) else test for test in tests]
        words = [*self.options, *fixed, f"--junitxml={JUNIT_REPORT}", *chosen]
        return PYTEST + shlex.join(words)


def as_pytest(test_cmd: str | None, snapshot: Snapshot, packages: Collection[str]) -> Pytest | None:
    """Parse the user's test command. None if it is more than a call of pytest, and so has to be run whole."""
    plain = _PLAIN_PYTEST.fullmatch(test_cmd or "pytest")
    try:
        words = shlex.split(plain[1]) if plain else None
    except ValueError:
        words = None
    if words is None:
        return None
    options: list[str] = []
    paths: list[str] = []
    for previous, word in zip(["", *words], words, strict=False):
        path = posixpath.normpath(word.partition("::")[0])
        is_path = previous not in TAKE_A_VALUE and (path == "." or path in snapshot or path in snapshot.folders)
        (paths if is_path else options).append(word)
    return Pytest(options + [word for name, tame in _TAMED.items() if name in packages for word in tame], paths)


def junit_name(test: str) -> str:
    """Convert a pytest id to JUnit's: `unit/test_a.py::Case::test_b` is `unit.test_a.Case::test_b`."""
    path, *names = test.split("::")
    *outer, name = [path.removesuffix(".py").replace("/", "."), *names]
    return f"{'.'.join(outer)}::{name}"


MAX_TRACE_BYTES = 512 << 20
TESTS_PER_LINE = 2
COVERING_CASES = 60
NEIGHBOURING_CASES = 20
SLOW_SECONDS = 1


@dataclass(frozen=True)
class Test:
    """A test function, with all its parameters. `reach` counts the lines that it runs."""

    id: str
    cases: int
    reach: int
    slow: bool

    @property
    def path(self) -> str:
        return self.id.partition("::")[0]


@dataclass(frozen=True)
class Survey:
    tests: list[Test]
    """The most focused first."""
    passing: set[str]
    lines: dict[str, dict[int, list[int]]]
    """From a file and a line to positions in `tests`."""

    def covering(self, path: str, lines: Iterable[int]) -> list[Test]:
        covered = self.lines.get(path, {})
        return [self.tests[index] for index in sorted({index for line in lines for index in covered.get(line, ())})]

    def tests_for(self, function: Function) -> list[Test]:
        """Tests of each line, more tests of the function, and some neighbours to catch a fix that does harm."""
        path, lines = function.module.path, function.body_lines
        chosen: dict[Test, None] = {}
        for line in lines:
            tests = self.covering(path, [line])
            chosen |= dict.fromkeys([test for test in tests if not test.slow][:TESTS_PER_LINE] or tests[:1])
        _fill(chosen, self.covering(path, lines), COVERING_CASES)
        files = {test.path for test in chosen}
        _fill(chosen, (test for test in self.tests if test.path in files), NEIGHBOURING_CASES)
        return list(chosen)


def _fill(chosen: dict[Test, None], tests: Iterable[Test], room: int) -> None:
    for test in tests:
        if test not in chosen and not test.slow and test.cases <= room:
            chosen[test] = None
            room -= test.cases


async def take_survey(environment: Environment, pytest: Pytest, timeout: float) -> Survey:
    """Run the whole suite twice, the first time traced."""
    command = pytest.command(pytest.paths)
    plugin = {"/tmp/ctxagent/ctxagent_trace.py": File(Path(trace_plugin.__file__).read_bytes())}
    async with await Workspace.start(environment, plugin) as workspace:
        loading = "export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}/tmp/ctxagent PYTEST_PLUGINS=ctxagent_trace"
        first = await run_tests(workspace, f"{loading}\n{command}", timeout)
        check_suite(first, timeout)
        traced = json.loads((await workspace.open(trace_plugin.RESULT, MAX_TRACE_BYTES)).data or b"{}")
        second = await run_tests(workspace, command, timeout)
        check_suite(second, timeout)
    passing = first.passed & second.passed
    cases = Counter(map(without_parameters, passing))
    tests = [
        Test(name, cases[junit_name(name)], sum(map(len, seen["lines"].values())), seen["seconds"] > SLOW_SECONDS)
        for name, seen in traced.items()
        if cases[junit_name(name)] and name.partition("::")[0] in environment.snapshot
    ]
    tests.sort(key=lambda test: (test.reach, test.id))
    lines: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, test in enumerate(tests):
        for path, numbers in traced[test.id]["lines"].items():
            for number in numbers:
                lines[path][number].append(index)
    return Survey(tests, passing, lines)


def check_suite(report: SuiteRun, timeout: float) -> None:
    if report.outcome.limit == "time":
        raise InputError(
            f"The tests ran past {timeout:g} s. Raise --test-timeout, or choose fewer, as in "
            f"--test-cmd 'pytest tests/unit'. Their output ended:\n{report.tail}"
        )
    if not report.passed:
        problem = "No test passes" if report.statuses else "The test command reported no tests"
        limit = f" (it reached the sandbox's limit on {report.outcome.limit})" if report.outcome.limit else ""
        raise InputError(
            f"{problem}{limit}, so no task can be checked. Install what the tests need with --setup, or give a "
            f"--test-cmd that writes JUnit XML to /tmp/junit.xml. The output ended:\n{report.tail}"
        )
