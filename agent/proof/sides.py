"""Running one test command on the base and on versions of the patch, and finding the tests that really differ."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ctxagent.agent.proof.base_results import cached
from ctxagent.agent.proof.forks import Forks
from ctxagent.agent.proof.runners import CaseResult, Suite, SuiteRun
from ctxagent.sandbox.files import Files

Tests = dict[str, CaseResult]

# Past the budget, a failure still gets this long to be confirmed. Else it could be neither blamed nor excused.
_LEAST_SECONDS = 20
_MOST_ROUNDS, _SECONDS_FOR_MORE_ROUNDS = 4, 4


@dataclass(frozen=True)
class Scope:
    """A part of a suite: the tests in `files`, or else all of them, beginning with those in `first`."""

    files: Sequence[str] | None = None
    first: Sequence[str] = ()


@dataclass
class Comparison:
    """One side of the patch beside the base.

    `broken` holds the tests that pass on the base and repeatably do not on this side, with their results on the base.
    """

    run: SuiteRun
    base: SuiteRun | None
    broken: Tests = field(default_factory=dict)
    flaky: list[str] = field(default_factory=list)
    old_failures: list[str] = field(default_factory=list)
    new_failures: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)


class Sides:
    """Runs a suite in forks, until a `deadline` on the monotonic clock."""

    def __init__(self, suite: Suite, forks: Forks, deadline: float) -> None:
        self.suite = suite
        self._forks = forks
        self._deadline = deadline

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def patience(self) -> float:
        return max(self.seconds_left, _LEAST_SECONDS)

    async def run(self, files: Files, part: Scope | Tests, timeout: float | None = None, seed: int = 0) -> SuiteRun:
        timeout = self.patience if timeout is None else timeout
        async with self._forks.open(files, seed) as fork:
            if isinstance(part, Scope):
                return await self.suite.run(fork, timeout=timeout, first=part.first, files=part.files)
            return await self.suite.run(fork, timeout=timeout, tests=part)

    async def on_base(self, part: Scope | Tests, timeout: float | None = None) -> SuiteRun:
        chosen = ("files", part.files and sorted(part.files)) if isinstance(part, Scope) else ("tests", sorted(part))
        key = self.suite.command, chosen
        return await cached(self._forks.base, key, SuiteRun, lambda: self.run({}, part, timeout), _has_ended)

    async def compare(self, files: Files, scope: Scope, timeout: float, *, whole_base: bool) -> Comparison:
        """Run `scope` with `files`, and blame them only for what the base and further runs bear out.

        With `whole_base` the base runs all of `scope` too if there is time, which also shows the tests that vanished.
        """
        run = await self.run(files, scope, timeout)
        if run.runner is None:
            return Comparison(run, None)
        is_affordable = whole_base and run.complete and run.seconds < self.patience
        base = await self.on_base(scope) if is_affordable else None
        before = await self._base_results(run, base)
        found = Comparison(run, base)
        for test in [*_with_status(run, "failed"), *run.unfinished]:
            if test in before.results:
                if before.results[test].status != "passed":
                    found.old_failures.append(test)
            elif test not in run.unfinished:
                (found.new_failures if before.is_settled else found.undecided).append(test)
        for file in filter(None, run.unloadable):
            if file in before.unloadable:
                found.old_failures.append(file)
            elif not any(_lies_in(result.file, file) for result in before.results.values()):
                found.new_failures.append(file)
        passing = {test: result for test, result in before.results.items() if result.status == "passed"}
        suspects = {test: result for test, result in passing.items() if has_stopped_passing(run, test, result)}
        found.broken = await self._confirmed(files, suspects, None)
        cleared = {test: result for test, result in suspects.items() if test not in found.broken}
        # A test may pass alone, and fail after another test whose traces the patch no longer clears away.
        if cleared and base and run.seconds + base.seconds < self.seconds_left:
            found.broken |= await self._confirmed(files, cleared, scope)
        found.flaky = [test for test in suspects if test not in found.broken and test not in run.unfinished]
        if new := {test: run.results[test] for test in found.new_failures if test in run.results}:
            recovered = _with_status(await self.run(files, new), "passed")
            found.flaky += [test for test in new if test in recovered]
            found.new_failures = [test for test in found.new_failures if test not in recovered]
        return found

    async def _base_results(self, run: SuiteRun, whole: SuiteRun | None) -> "_BaseResults":
        """How the base does on each test that did not pass in `run`."""
        runs = [whole] if whole else []
        if not (whole and whole.complete):
            if troubled := {test: result for test, result in run.results.items() if result.status != "passed"}:
                runs.append(await self.on_base(troubled))
            if run.unloadable:
                runs.append(await self.on_base(Scope(None if "" in run.unloadable else sorted(run.unloadable))))
        results = {test: result for each in runs for test, result in each.results.items()}
        is_settled = all(each.complete for each in runs if each is not whole)
        # Those that may hang come last and alone, so that they hold up no other.
        if hanging := {test: CaseResult("failed", None) for test in run.unfinished if test not in results}:
            alone = await self.on_base(hanging, self.patience / 3)
            results |= {test: CaseResult("failed", None) for test in alone.unfinished} | alone.results
        return _BaseResults(results, {file for each in runs for file in each.unloadable}, is_settled)

    async def _confirmed(self, files: Files, suspects: Tests, scope: Scope | None) -> Tests:
        """Keep the suspects that go on failing with `files` and passing on the base. Quick ones get more rounds."""
        began = time.monotonic()
        for _ in range(_MOST_ROUNDS):
            if not suspects:
                break
            base = await self.run({}, scope or suspects)
            suspects = {t: r for t, r in suspects.items() if not has_stopped_passing(base, t, r)}
            if suspects:
                again = await self.run(files, scope or suspects, min(self.patience, 5 + 5 * base.seconds))
                passed = _with_status(again, "passed")
                suspects = {test: result for test, result in suspects.items() if test not in passed}
            if time.monotonic() - began > _SECONDS_FOR_MORE_ROUNDS:
                break
        return suspects


@dataclass(frozen=True)
class _BaseResults:
    """`is_settled` is false if time ran out, so that a missing test may still exist."""

    results: Tests
    unloadable: set[str]
    is_settled: bool


def has_stopped_passing(run: SuiteRun, test: str, known: CaseResult) -> bool:
    """Whether a test failed, was skipped, hung or was missing. That leaves out one that the run did not reach."""
    if test in run.results:
        return run.results[test].status != "passed"
    return test in run.unfinished or run.complete or run.load_error(known.file) is not None


def failure_of(run: SuiteRun, test: str, known: CaseResult) -> str | None:
    """Why a test failed. None if it passed, was skipped or was missing."""
    if test in run.results:
        return (run.results[test].message or "It failed.") if run.results[test].status == "failed" else None
    if test in run.unfinished:
        return "It did not end in time." if run.limit == "time" else "The test process died while it ran."
    return run.load_error(known.file)


def _with_status(run: SuiteRun, status: str) -> Mapping[str, CaseResult]:
    return {test: result for test, result in run.results.items() if result.status == status}


def _lies_in(file: str | None, place: str) -> bool:
    return file is None or f"{file}/".startswith(f"{place.rstrip('/')}/")


def _has_ended(run: SuiteRun) -> bool:
    return run.limit is None
