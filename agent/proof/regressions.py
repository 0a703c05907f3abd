"""Whether a patch breaks or silences the project's existing tests.

The tests run with the whole patch. If it changes tests or their settings, the base's own versions of those also run
with the fix, since a test that the patch removes, skips or rewrites cannot object in any other way.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from ctxagent.agent.proof.paths import is_code
from ctxagent.agent.proof.renamed_tests import rewritten, successor
from ctxagent.agent.proof.required import why_it_says_nothing
from ctxagent.agent.proof.runners import CaseResult, SuiteRun
from ctxagent.agent.proof.runners.ranking import is_test_module, likely_affected
from ctxagent.agent.proof.sides import Comparison, Scope, Sides, Tests, failure_of, has_stopped_passing
from ctxagent.agent.proof.split import SplitPatch, text_of
from ctxagent.common.text import counted, shortened, some_of
from ctxagent.sandbox.files import Files
from ctxagent.store.trajectory import Check, CheckResult, CheckRun

_LARGE_SUITE = 150  # Test files.
_STAGES = (8, 40)
_SHARE_FOR_CONFIRMING = 0.15
_FAILURES_QUOTED = 5
_SECONDS_TO_START = 10


@dataclass
class SuiteFindings:
    check: Check
    regressions: list[str] = field(default_factory=list)
    changed_tests: list[str] = field(default_factory=list)


class RegressionSearch:
    """Runs one test command within its budget, in stages if the suite is large."""

    def __init__(self, sides: Sides, patch: SplitPatch, budget: float) -> None:
        self._reserve = sides.seconds_left * _SHARE_FOR_CONFIRMING
        self._sides = sides
        self._patch = patch
        self._budget = budget
        snapshot = patch.snapshot
        self._modules = list(filter(is_test_module, snapshot.paths))
        self._is_large = len(self._modules) > _LARGE_SUITE
        touched = patch.paths("test", "settings")
        # A file that only holds tests cannot change how the others go. A helper, some data or a setting can.
        holders = [p for p in patch.paths("test") if is_test_module(p) or (is_code(p) and _has_inline_tests(p, patch))]
        self._old_holders = [path for path in holders if path in snapshot]
        self._changes_all = any(path not in holders for path in touched)
        self._holders = holders
        self._regressions: dict[str, str] = {}
        self._changed: list[str] = []
        self._dropped: list[str] = []
        self._comparisons: list[Comparison] = []
        self._with_old_tests: list[Comparison] = []

    async def run(self) -> SuiteFindings:
        ranked = await self._ranked()
        stopped = None
        for number, scope in enumerate(self._scopes(ranked)):
            if self._regressions or (number and self._sides.seconds_left < 1.5 * self._reserve):
                stopped = "The search stopped at the first regressions." if self._regressions else self._out_of_time
                break
            await self._stage(scope, is_first=number == 0)
            if self._is_opaque():
                opaque = self._comparisons[-1].run
                return await self._if_no_test_starts(opaque, scope) or await self._by_exit_code(opaque)
        last = self._comparisons[-1].run
        has_no_culprit = last.complete and not last.unloadable and not _count(last.results)["failed"]
        if last.exit_code and has_no_culprit and last.results and not self._regressions and not stopped:
            found = await self._by_exit_code(last)  # A linter in the same script, say, or a bound on coverage.
            if found.check.result == "failed":
                return found
        return SuiteFindings(self._check(stopped), list(self._regressions), self._changed)

    @property
    def _out_of_time(self) -> str:
        return f"The budget of {self._budget:g} s ran out. The tests most likely to be affected ran first."

    async def _ranked(self) -> list[str]:
        if len(self._modules) < 2:
            return []
        ranked = await asyncio.to_thread(likely_affected, self._patch.snapshot, list(self._patch.changes.values()))
        return list(dict.fromkeys([*self._holders, *ranked]))

    def _scopes(self, ranked: list[str]) -> Iterator[Scope]:
        done = 0
        for size in _STAGES if self._is_large else ():
            if files := ranked[done : max(size, len(self._holders))]:
                yield Scope(files, files)
                done += len(files)
        # What has run already comes last.
        others = [path for path in self._modules if path not in ranked[:done]] if done else []
        yield Scope(first=list(dict.fromkeys([*ranked[done:], *others])))

    async def _stage(self, scope: Scope, *, is_first: bool) -> None:
        sides, patch = self._sides, self._patch
        with_old_tests = None
        if self._changes_all:
            timeout = self._time_for_a_run() / 2
            with_old_tests = await sides.compare(patch.only("fix"), scope, timeout, whole_base=not self._is_large)
        elif self._old_holders and is_first:
            timeout = self._time_for_a_run() / 2
            with_old_tests = await sides.compare(patch.only("fix"), Scope(self._old_holders), timeout, whole_base=False)
        patched = await sides.compare(patch.without(), scope, self._time_for_a_run(), whole_base=not self._is_large)
        self._comparisons.append(patched)
        self._with_old_tests += [with_old_tests] if with_old_tests else []
        if not self._is_opaque():
            await self._sort(patched, with_old_tests)

    def _is_opaque(self) -> bool:
        """Whether only an exit code is known. If the patch took the runner away, its tests have vanished."""
        run = self._comparisons[-1].run
        return run.runner is None and (run.exit_code != 0 or not any(old.run.runner for old in self._with_old_tests))

    def _time_for_a_run(self) -> float:
        return max(self._sides.seconds_left - self._reserve, self._reserve / 2, 1)

    async def _sort(self, patched: Comparison, with_old_tests: Comparison | None) -> None:
        """Tell regressions from rewritten tests, and from those that the patch drops although they would pass."""
        run, by_fix = patched.run, with_old_tests.broken if with_old_tests else {}
        unreached = {t: r for t, r in by_fix.items() if t not in run.results and not has_stopped_passing(run, t, r)}
        late = await self._sides.run(self._patch.without(), unreached) if unreached else run
        known = patched.known | (with_old_tests.known | with_old_tests.run.results if with_old_tests else {})
        arrivals = {test: result for test, result in run.results.items() if test not in known}
        uncompiled: Tests = {}
        for test, result in (patched.broken | by_fix).items():
            now = late if test in unreached else run
            old_version = with_old_tests.run if with_old_tests else now
            old_failure = failure_of(old_version, test, result) if test in by_fix else None
            if failure := failure_of(now, test, result):
                if test not in patched.flaky:
                    self._regressions[test] = failure
            elif test in now.results and now.results[test].status == "passed":
                if test in old_version.results and old_failure:
                    self._changed.append(test)
                elif old_failure:
                    uncompiled[test] = result
            elif test not in now.results and (heir := successor(test, result, old_failure, arrivals, self._patch)):
                del arrivals[heir]
                self._changed += [test] if old_failure else []
            elif test not in by_fix and test in old_version.results and old_version is not now:
                self._dropped.append(test)
            else:
                verb = "skips" if test in now.results else "removes or deselects"
                self._regressions[test] = f"The patch {verb} this test. {old_failure or ''}".strip()
        self._changed += rewritten(uncompiled, self._patch)

    async def _if_no_test_starts(self, patched: SuiteRun, scope: Scope) -> SuiteFindings | None:
        """Blame a patch with which the runner never gets to a test, even if the base is red or too slow to finish."""
        if not patched.exit_code:
            return None
        sides = self._sides
        base = await sides.on_base(scope, min(sides.patience, _SECONDS_TO_START + 2 * patched.seconds))
        if not _count(base.results)["passed"]:
            return None
        again = await sides.run(self._patch.without(), scope, 5 + 2 * base.seconds)
        if again.runner or not again.exit_code:
            return None
        return self._of_the_command(base, again, "failed", again.output)

    async def _by_exit_code(self, patched: SuiteRun) -> SuiteFindings:
        """Judge a command whose tests cannot be told apart. The command itself then stands for them."""
        sides, patch = self._sides, self._patch
        base = await sides.on_base(Scope())
        findings = partial(self._of_the_command, base, patched)

        async def breaks(files: Files, first: SuiteRun | None = None) -> SuiteRun | None:
            limit = min(sides.patience, 5 + 5 * base.seconds)
            first = first or await sides.run(files, Scope(), limit)
            if first.exit_code and (await sides.run(files, Scope(), limit)).exit_code:
                return None if (await sides.run({}, Scope())).exit_code else first
            return None

        if patched.exit_code and base.exit_code:
            why = why_it_says_nothing(patched.exit_code, patched.seconds)
            red = "It fails on the base too, and its tests cannot be told apart, so a new failure would not show."
            return findings("unknown", patched.output, why or red)
        if base.exit_code:
            return findings("passed")
        if await breaks(patch.without(), patched):
            return findings("failed", patched.output)
        found = findings("unknown", not_run="It failed once and then passed.") if patched.exit_code else None
        found = found or findings("passed")
        edited = [path for path in patch.paths("test", "settings") if path in patch.snapshot]
        if edited and (failed := await breaks(patch.only("fix"))):
            if patch.paths("settings") or any(not patch.changes[p].after for p in edited) or _only_removes(patch):
                return findings("failed", f"It fails with the tests as the base defines them:\n{failed.output}")
            found.changed_tests = edited
        return found

    def _of_the_command(
        self, base: SuiteRun, patched: SuiteRun, result: CheckResult, output: str = "", not_run: str | None = None
    ) -> SuiteFindings:
        command = self._sides.suite.command
        runs = {"base": CheckRun(exit_code=base.exit_code), "patched": CheckRun(exit_code=patched.exit_code)}
        check = Check(kind="tests", command=command, result=result, output=output, not_run=not_run, **runs)
        return SuiteFindings(check, [command] if result == "failed" else [])

    def _check(self, stopped: str | None) -> Check:
        comparisons, last = self._comparisons, self._comparisons[-1]
        results = {test: result for each in comparisons for test, result in each.run.results.items()}
        counts = _count(results)

        def gathered(name: str) -> list[str]:
            return list(dict.fromkeys(test for each in comparisons for test in getattr(each, name)))

        new_failures, undecided, old_failures = map(gathered, ("new_failures", "undecided", "old_failures"))
        reasons = dict(self._regressions)
        for test in new_failures + undecided:
            run = next(each.run for each in comparisons if test in each.new_failures + each.undecided)
            reasons[test] = failure_of(run, test, CaseResult("failed", test)) or ""
        unloadable = [file for file in old_failures if any(file in each.run.unloadable for each in comparisons)]
        gaps = [stopped or self._why_unfinished(last)]
        if not all(old.run.complete or old.run.unloadable or old.run.runner is None for old in self._with_old_tests):
            gaps.append("The base's own versions of the tests that the patch changes did not all run with the fix.")
        gaps += [f"These files load on neither side: {some_of(unloadable)}."] if unloadable else []
        gaps += [f"No time was left to run {some_of(undecided)} on the base."] if undecided else []
        if not counts["passed"] and not reasons:
            error = last.run.unloadable.get("", "").strip().rpartition("\n")[2]
            nothing = "It found no tests." if last.run.complete and not (results or unloadable) else "No test passed."
            gaps.insert(0, f"{nothing} {shortened(error, 200)}".strip())
        not_run = " ".join(filter(None, gaps)) or None
        result: CheckResult = "partial" if not_run else "already_failing" if old_failures else "passed"
        quoted = [f"{test}\n{shortened(why.strip(), 700)}" for test, why in list(reasons.items())[:_FAILURES_QUOTED]]
        return Check(
            kind="tests",
            command=self._sides.suite.command,
            result="failed" if reasons else result if counts["passed"] else "unknown",
            base=last.base and CheckRun(exit_code=last.base.exit_code, **_count(last.base.results)),
            patched=CheckRun(exit_code=max(each.run.exit_code for each in comparisons), **counts),
            tests_run=counts["passed"] + counts["failed"],
            not_run=not_run,
            new_failures=new_failures + undecided,
            old_failures=old_failures,
            flaky=gathered("flaky"),
            dropped=self._dropped,
            output="\n\n".join(quoted),
        )

    def _why_unfinished(self, last: Comparison) -> str | None:
        run = last.run
        if run.complete:
            return None
        reached = {test for each in self._comparisons for test in each.run.results}
        missing = max(0, (run.collected or 0) - len(reached))
        left = f" {counted(missing, 'test')} did not run." if missing else ""
        if hanging := [test for test in run.unfinished if test in last.old_failures]:
            return f"{some_of(hanging)} did not finish on the base either.{left}"
        return (self._out_of_time if run.limit == "time" else "The test process ended early.") + left


def _count(results: Tests) -> dict[str, int]:
    counts = Counter(result.status for result in results.values())
    return {"passed": counts["passed"], "failed": counts["failed"], "skipped": counts["skipped"]}


def _has_inline_tests(path: str, patch: SplitPatch) -> bool:
    text = text_of(patch.changes[path].before) + text_of(patch.changes[path].after)
    return re.search(r">>> |#\[\w*:*test|```|import\.meta\.vitest", text) is not None and path not in patch.check_files


def _only_removes(patch: SplitPatch) -> bool:
    """Whether the changes to existing tests take lines away and rewrite none."""
    pieces = [piece for piece in patch.pieces if piece.role != "fix" and piece.path in patch.snapshot]
    rewrites = any(piece.old and piece.new for piece in pieces)
    return not rewrites and any(piece.old for piece in pieces)
