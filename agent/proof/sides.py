"""Running one test command on the base and on versions of the patch, and finding the tests that really differ."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ctxagent.agent.proof.base_results import cached
from ctxagent.agent.proof.forks import Forks
from ctxagent.agent.proof.runners import CaseResult, Suite, SuiteRun
from ctxagent.sandbox.files import Files

Tests = dict[str, CaseResult]

# Past the budget, a failure still gets this long to be confirmed. Else it could be neither blamed nor excused.
_LEAST_SECONDS = 20
_HUNG = CaseResult("failed", None)
_MOST_ROUNDS, _SECONDS_FOR_MORE_ROUNDS = 4, 4


@dataclass(frozen=True)
class Scope:
    """A part of a suite: the tests in `files`, or else all of them, beginning with those in `first`."""

    files: Sequence[str] | None = None
    first: Sequence[str] = ()


@dataclass
class Comparison:
    """One side of the patch beside the base.

    `known` holds the base's results, and `broken` those of them that passed and repeatably do not on this side.
    """

    run: SuiteRun
    base: SuiteRun | None
    known: Tests = field(default_factory=dict)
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
        """Run a part of the suite on the base, unless its result is cached."""

        async def run_twice() -> SuiteRun:
            # One unlucky failure would be cached, and excuse that test for every later patch.
            first = await self.run({}, part, timeout)
            failed = _with_status(first, "failed")
            recovered = _with_status(await self.run({}, failed, timeout), "passed") if failed else {}
            return replace(first, results=first.results | {t: r for t, r in recovered.items() if t in failed})

        chosen = ("files", part.files and sorted(part.files)) if isinstance(part, Scope) else ("tests", sorted(part))
        return await cached(self._forks.base, (self.suite.command, chosen), SuiteRun, run_twice, _has_ended)

    async def compare(self, files: Files, scope: Scope, timeout: float, *, whole_base: bool) -> Comparison:
        """Run `scope` with `files`, and blame them only for what the base and further runs bear out.

        With `whole_base` the base runs all of `scope` too if there is time, which also shows the tests that vanished.
        """
        run, base = await self.run(files, scope, timeout), None
        if run.runner is None:
            return Comparison(run, None)
        if run.complete and whole_base and run.seconds < self.patience:
            base = await self.on_base(scope)
        elif not run.complete and (whole_base or run.limit != "time" or not run.results):
            base = await self.on_base(scope, self.patience / 2)
            run = await self._past_a_stall(files, run, base)
        before = await self._base_results(run, base)
        found = Comparison(run, base if base and base.complete else None, before.results)
        await self._sort_failures(found, files, scope, before)
        passing = {test: result for test, result in before.results.items() if result.status == "passed"}
        suspects = {test: result for test, result in passing.items() if has_stopped_passing(run, test, result)}
        found.broken = await self._confirmed(files, suspects, None, run.unfinished)
        # A test may pass alone, and fail after another test whose traces the patch no longer clears away.
        if cleared := {t: r for t, r in suspects.items() if t not in found.broken and t not in run.unfinished}:
            found.broken |= await self._confirmed(files, cleared, self._context(cleared, run, scope))
        found.flaky += [test for test in cleared if test not in found.broken]
        return found

    async def _past_a_stall(self, files: Files, run: SuiteRun, base: SuiteRun) -> SuiteRun:
        """If a run died or hung where the base gets on, add the results of the tests that it never reached."""
        is_far_slower = base.complete and run.seconds > 2 * base.seconds + 1
        has_stalled = run.limit != "time" or is_far_slower or not (run.results or run.unfinished)
        passing = _with_status(base, "passed")
        unreached = {t: r for t, r in passing.items() if t not in run.results and t not in run.unfinished}
        if not has_stalled or not unreached or "" in run.unloadable:
            return run
        rest = await self.run(files, unreached, min(self.patience, 5 + 5 * base.seconds))
        unloadable = run.unloadable | rest.unloadable
        if not (rest.results or rest.unfinished or rest.complete):
            unloadable[""] = "The tests hang before the first one runs." if rest.limit else rest.output
        unfinished = list(dict.fromkeys([*run.unfinished, *rest.unfinished]))
        return replace(run, results=rest.results | run.results, unloadable=unloadable, unfinished=unfinished)

    async def _sort_failures(self, found: Comparison, files: Files, scope: Scope, before: "_BaseResults") -> None:
        """Tell the failures that the base has too from those of tests that it lacks or skips."""
        run, new = found.run, {}
        for test, result in (_with_status(run, "failed") | dict.fromkeys(run.unfinished, _HUNG)).items():
            status = before.results[test].status if test in before.results else None
            if status == "failed":
                found.old_failures.append(test)
            elif status == "skipped" or (status is None and test not in before.unreached):
                new[test] = result
            elif status is None and test not in run.unfinished:
                found.undecided.append(test)
        for file in filter(None, run.unloadable):
            if file in before.unloadable:
                found.old_failures.append(file)
            elif not any(_lies_in(result.file, file) for result in before.results.values()):
                found.new_failures.append(file)
        if new:
            if failed := {test: result for test, result in new.items() if test not in run.unfinished}:
                recovered = _with_status(await self.run(files, self._context(failed, run, scope) or failed), "passed")
                found.flaky += [test for test in failed if test in recovered]
                found.new_failures += [test for test in failed if test not in recovered]
            # A test that was running when the time ran out may be sound, so it gets time of its own.
            if cut_off := {test: result for test, result in new.items() if test in run.unfinished}:
                alone = await self.run(files, cut_off)
                found.new_failures += [test for test, result in cut_off.items() if failure_of(alone, test, result)]

    def _context(self, tests: Tests, run: SuiteRun, scope: Scope) -> Scope | None:
        """As much of what ran around these tests as there is time to run again."""
        if run.complete and 2 * run.seconds < self.patience:
            return scope
        files = [result.file for result in tests.values() if result.file]
        return Scope(sorted(set(files))) if len(files) == len(tests) else None

    async def _base_results(self, run: SuiteRun, whole: SuiteRun | None) -> "_BaseResults":
        """How the base does on each test that did not pass in `run`."""
        runs = [whole] if whole else []
        if not (whole and whole.complete):
            if troubled := {test: result for test, result in run.results.items() if result.status != "passed"}:
                runs.append(await self.on_base(troubled))
            if run.unloadable and not (whole and "" in run.unloadable):
                runs.append(await self.on_base(Scope(None if "" in run.unloadable else sorted(run.unloadable))))
        results = {test: result for each in runs for test, result in each.results.items()}
        unreached = set() if all(each.complete for each in runs if each is not whole) else set(run.results)
        # Those that may hang come last and alone, so that they hold up no other.
        if hanging := {test: _HUNG for test in run.unfinished if test not in results}:
            alone = await self.on_base(hanging, self.patience / 3)
            results |= dict.fromkeys(alone.unfinished, _HUNG) | alone.results
            if not alone.complete and not (whole and whole.complete):
                unreached.update(hanging)
        return _BaseResults(results, {file for each in runs for file in each.unloadable}, unreached)

    async def _confirmed(
        self, files: Files, suspects: Tests, scope: Scope | None, cut_off: Sequence[str] = ()
    ) -> Tests:
        """Keep the suspects that go on failing with `files` and passing on the base. Quick ones get more rounds.

        Those in `cut_off` have not failed yet, so they count only if they get far more time than the base took.
        """
        began = time.monotonic()
        for _ in range(_MOST_ROUNDS):
            if not suspects:
                break
            base = await self.run({}, scope or suspects)
            suspects = {t: r for t, r in suspects.items() if not has_stopped_passing(base, t, r)}
            suspects = {t: r for t, r in suspects.items() if t in base.results or t not in cut_off}
            if suspects:
                limit = max(min(self.patience, 5 + 5 * base.seconds), 2 * base.seconds)
                again = await self.run(files, scope or suspects, limit)
                passed = _with_status(again, "passed")
                suspects = {test: result for test, result in suspects.items() if test not in passed}
            if time.monotonic() - began > _SECONDS_FOR_MORE_ROUNDS:
                break
        return suspects


@dataclass(frozen=True)
class _BaseResults:
    """Time ran out before the tests in `unreached`, so they may exist even if they have no result."""

    results: Tests
    unloadable: set[str]
    unreached: set[str]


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


def _with_status(run: SuiteRun, status: str) -> Tests:
    return {test: result for test, result in run.results.items() if result.status == status}


def _lies_in(file: str | None, place: str) -> bool:
    return file is None or f"{file}/".startswith(f"{place.rstrip('/')}/")


def _has_ended(run: SuiteRun) -> bool:
    return run.limit is None
