"""Running tests in a sandbox, and reading their report."""

import posixpath
import re
import shlex
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from xml.etree import ElementTree

from ctxagent.evals.grading.junit import parse_junit
from ctxagent.sandbox.files import ROOT, Files
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.sandbox.workspace import Outcome, Workspace
from ctxagent.store.task import JUNIT_REPORT

MAX_REPORT_BYTES = 64 << 20

_PLAIN_PYTEST = re.compile(r"\s*(?:python3? -m )?pytest((?: [^;&|<>$`\n*]*)?)")
_TAKES_A_VALUE = {"-c", "-k", "-m", "-p", "--ignore", "--deselect", "--confcutdir", "--cov", "--import-mode"}
# These plugins would hide tests from the tracer, or change their order from run to run.
_TAMED = {"pytest-xdist": ["-n0"], "pytest-cov": ["--no-cov"], "pytest-randomly": ["-p", "no:randomly"]}


@dataclass(frozen=True)
class Report:
    outcome: Outcome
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
            f"{case.get('classname', '')}::{case.get('name', '')}": (problem.get("message", ""), problem.text or "")
            for case in ElementTree.fromstring(self.xml).iter("testcase")
            for problem in case
            if problem.tag in ("failure", "error")
        }


async def run_tests(workspace: Workspace, command: str, timeout: float) -> Report:
    began = time.monotonic()
    outcome = await workspace.run(f"rm -f {JUNIT_REPORT}\n{command}", timeout=timeout)
    seconds = time.monotonic() - began
    xml = b"" if outcome.limit else (await workspace.open(JUNIT_REPORT, MAX_REPORT_BYTES)).data
    return Report(outcome, seconds, xml, parse_junit(xml))


async def run_with(workspace: Workspace, files: Files, command: str, timeout: float) -> Report:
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
        return f"PYTHONHASHSEED=0 python -m pytest {shlex.join(words)}"


def as_pytest(test_cmd: str | None, snapshot: Snapshot, packages: Collection[str]) -> Pytest | None:
    """None if the user's command is more than a call of pytest, and so has to be run whole."""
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
        is_path = previous not in _TAKES_A_VALUE and (path == "." or path in snapshot or path in snapshot.folders)
        (paths if is_path else options).append(word)
    return Pytest(options + [word for name, tame in _TAMED.items() if name in packages for word in tame], paths)


def junit_name(test: str) -> str:
    """`tests/test_a.py::Case::test_b` is reported as `tests.test_a.Case::test_b`."""
    path, *names = test.split("::")
    *outer, name = [path.removesuffix(".py").replace("/", "."), *names]
    return f"{'.'.join(outer)}::{name}"


def without_parameters(name: str) -> str:
    return name.partition("[")[0]
