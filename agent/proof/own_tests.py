"""Making a proof from the tests that a change adds or alters, for when nobody names one."""

import asyncio
import itertools

from ctxagent.agent.proof.runners.ranking import is_test_module, likely_affected
from ctxagent.agent.proof.sides import Scope, Sides, Tests, has_stopped_passing
from ctxagent.agent.proof.split import SplitPatch

_MOST_TESTS = 20
_READERS_OF_TEST_DATA = 10


async def proof_from_tests(patch: SplitPatch, suites: list[Sides]) -> str | None:
    """Write a command for the change's tests that fail without its fix and pass with it.

    Where there are none, it runs all of those tests, so that the proof shows how they go. None if there are no tests.
    """
    touched = [path for path in patch.paths("test") if patch.changes[path].after]
    files = [path for path in touched if is_test_module(path) or path in patch.paths("fix")]
    others = [patch.changes[path] for path in touched if path not in files]
    files += [change.path for change in others]
    readers = await asyncio.to_thread(likely_affected, patch.snapshot, others) if others else []
    # The tests that may read a changed helper or data file take far longer, so they come second.
    scopes = [files, [path for path in readers[:_READERS_OF_TEST_DATA] if path not in files]]
    fallback = None
    for scope, sides in itertools.product(map(Scope, filter(None, scopes)), suites):
        after = await sides.run(patch.without(), scope)
        if after.runner is None:
            fallback = fallback or sides.suite.command
            continue
        passing = {test: result for test, result in after.results.items() if result.status == "passed"}
        if passing and patch.fix:
            before = await sides.run(patch.without(patch.fix), scope, min(sides.patience, 10 + 5 * after.seconds))
            skipped = {test for test, result in before.results.items() if result.status == "skipped"}
            mended = {t: r for t, r in passing.items() if t not in skipped and has_stopped_passing(before, t, r)}
            # A test that ran and failed says more than one that could not be loaded.
            if mended := {test: result for test, result in mended.items() if test in before.results} or mended:
                return _command(sides, mended)
        failing = {test: result for test, result in after.results.items() if result.status == "failed"}
        if failing or (passing and fallback in (None, *(each.suite.command for each in suites))):
            fallback = _command(sides, failing or passing)
        elif after.unloadable:
            fallback = fallback or sides.suite.command
    return fallback


def _command(sides: Sides, tests: Tests) -> str:
    return sides.suite.command_for(dict(list(tests.items())[:_MOST_TESTS]))
