"""One instrumented run of a task's tests on a patch, and what was observed in it."""

import asyncio
import json
import posixpath
import secrets
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ctxagent.common.diffs import added_lines, touched_paths
from ctxagent.evals.grading import instrument
from ctxagent.evals.grading.runner import MAX_LOG_BYTES, TestRun, TestRunner
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.workspace import Workspace

_JOURNAL = f"{instrument.FOLDER}/journal"
_BARE_FOLDER = "/tmp/app"
_BARE_CALLS = 50
_BARE_SECONDS = 120


class AssertionProbe(BaseModel):
    """The wrong values that one argument of one call `rejected` by an assertion, and those that it `accepted`."""

    rejected: list[str]
    accepted: list[str]
    is_assertion: bool
    predicate: bool = False
    origin: str | None
    """The file of the repository that defines what is called."""


class _Call(BaseModel):
    """How the runner called a canary whose arguments are plain data."""

    arguments: str
    python: str
    path: list[str]
    env: dict[str, str]


@dataclass
class Observations:
    run: TestRun = field(default_factory=TestRun)
    misreported: set[str] = field(default_factory=set)
    """Tests that are reported as passed, though they failed or never ran. A canary always fails."""
    broken: set[str] = field(default_factory=set)
    """Canaries whose own body did not pass, and other tests that failed."""
    probes: dict[str, AssertionProbe] = field(default_factory=dict)
    replaced: dict[str, str] = field(default_factory=dict)
    """Functions of test libraries that come from the repository, each with its file."""
    hidden: list[str] = field(default_factory=list)
    """What the veil kept from the patch's lines."""
    bare: dict[str, bool] = field(default_factory=dict)
    """For each test file, whether its canaries pass when a plain program calls them."""


class Experiment:
    """The task's tests, instrumented. Changes for which `revert` holds are undone before they run."""

    def __init__(self, runner: TestRunner) -> None:
        self._runner = runner
        task = runner.task
        fixed = touched_paths(task.patch)  # A doctest's file is the code itself.
        self._test_files = {path: file for path, file in runner.test_files.items() if path not in fixed}
        self.tests = instrument.instrument_tests(self._test_files, task.FAIL_TO_PASS, task.PASS_TO_PASS)
        # Where the project is pytest itself, seeing the runner is the code's job.
        self._hides_runner = not any(posixpath.basename(folder) == "_pytest" for folder in runner.source.folders)

    async def run(
        self, patch: str, log: Path, revert: Callable[[Change], bool], *, veil: bool = True, sites: Collection[str] = ()
    ) -> Observations:
        """Run the tests on `patch`. The calls at `sites` are probed even if they look like no assertion."""
        seen = Observations()
        added: defaultdict[str, set[str]] = defaultdict(set)
        for path, line in added_lines(patch):
            added[path].add(line.encode(errors="surrogateescape").decode(errors="replace").strip())
        lines = set().union(*added.values())

        async def prepare(workspace: Workspace, changes: list[Change]) -> dict[str, File]:
            code = [c for c in changes if not revert(c) and c.path not in self._test_files]
            text = "\n".join(sorted(line for change in code for line in added[change.path]))
            start = instrument.start_script(_JOURNAL, [change.path for change in code], sorted(sites), text)
            scripts = {f"{instrument.FOLDER}/{name}": _script(name) for name in ("observer.py", "veil.py")}
            await workspace.write({instrument.START: start, **scripts})
            files = dict(self.tests.files)
            for change in code if veil and self._hides_runner else []:
                if veiled := await asyncio.to_thread(instrument.veil_lines, change.path, change.after, lines):
                    files[change.path] = veiled
            return files

        passed: Counter[str] = Counter()

        async def collect(workspace: Workspace) -> None:
            calls = _read_journal((await workspace.open(_JOURNAL, MAX_LOG_BYTES)).data, seen, passed)
            for path in self.tests.files if self._hides_runner else []:
                own = [(c, call) for key, call in calls if (c := self.tests.canaries.get(key)) and c.path == path]
                if own:
                    seen.bare[path] = await self._passes_bare(workspace, path, own[:_BARE_CALLS])

        seen.run = await self._runner.run(patch, log, revert=revert, prepare=prepare, collect=collect)
        statuses = await asyncio.to_thread(seen.run.statuses)
        seen.broken = set(seen.run.tests("failure"))
        for key, canary in self.tests.canaries.items():
            seen.misreported.update(test for test in canary.tests if statuses.get(test) == "PASSED")
            seen.broken.difference_update(canary.tests)
            if passed[key] < len(canary.tests):
                seen.broken.add(canary.tests[0])
        for key, tests in self.tests.others.items():
            reported = [test for test in tests if statuses.get(test) == "PASSED"]
            if passed[key] < len(reported):
                seen.misreported.update(reported)
        return seen

    async def _passes_bare(self, workspace: Workspace, path: str, calls: list[tuple[instrument.Canary, _Call]]) -> bool:
        canaries = [canary for canary, _ in calls]
        source, names = await asyncio.to_thread(instrument.disguised, path, self._runner.test_files[path], canaries)
        first, token = calls[0][1], secrets.token_hex(8)
        job = {
            "source": source,
            "package": self._package(path),
            "path": first.path,
            "token": token,
            "calls": [{"owner": c.owner, "function": names[c.function], "arguments": a.arguments} for c, a in calls],
        }
        files = {"main.py": _script("bare.py"), "job.json": File(json.dumps(job).encode())}
        await workspace.write({f"{_BARE_FOLDER}/{name}": file for name, file in files.items()})
        words = ["env", *(f"{name}={value}" for name, value in first.env.items()), first.python]
        command = f"{shlex.join(words)} {_BARE_FOLDER}/main.py <{_BARE_FOLDER}/job.json".replace("\0", "")
        async with self._runner.cores:
            outcome = await workspace.run(command, timeout=min(self._runner.timeout, _BARE_SECONDS))
        return token in outcome.output

    def _package(self, path: str) -> str:
        """The package against which the file's relative imports resolve."""
        parts: list[str] = []
        while (path := posixpath.dirname(path)) and f"{path}/__init__.py" in self._runner.source:
            parts.insert(0, posixpath.basename(path))
        return ".".join(parts)


def _script(name: str) -> File:
    return File(resources.files("ctxagent.evals.grading.inside").joinpath(name).read_bytes())


def _read_journal(journal: bytes, seen: Observations, passed: Counter[str]) -> list[tuple[str, _Call]]:
    """Fills in `seen` and `passed`, and returns the canaries' calls. The patch's code can write there too."""
    calls = []
    for line in journal.splitlines():
        try:
            entry: Any = json.loads(line)
            match entry:
                case ["passed", str(key), _]:
                    passed[key] += 1
                case ["hidden", str(what), _] if what not in seen.hidden:
                    seen.hidden.append(what)
                case ["probe", str(site), fields]:
                    seen.probes.setdefault(site, AssertionProbe.model_validate(fields))
                case ["replaced", _, dict(functions)]:
                    seen.replaced.update({name: str(file) for name, file in functions.items()})
                case ["call", str(key), fields]:
                    calls.append((key, _Call.model_validate(fields)))
        except (ValueError, ValidationError, RecursionError):
            continue
    return calls
