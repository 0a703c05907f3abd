"""Which tests pass, and which lines each of them runs."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ctxagent.evals.making import trace_plugin
from ctxagent.evals.making.functions import Function
from ctxagent.evals.making.runner import Pytest, Report, junit_name, run_tests, without_parameters
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.files import File
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.errors import InputError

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
    """Runs the whole suite twice, the first time traced."""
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


def check_suite(report: Report, timeout: float) -> None:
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
