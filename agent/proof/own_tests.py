"""Making a proof from the tests that a change adds or alters, for when nobody names one."""

import asyncio
import itertools

from ctxagent.agent.proof.runners.ranking import is_test_module, likely_affected
from ctxagent.agent.proof.sides import Scope, Sides, Tests, has_stopped_passing
from ctxagent.agent.proof.split import SplitPatch

_MOST_TESTS, _MOST_TESTS_IN_ORDER = 20, 300
_READERS_OF_TEST_DATA = 10


async def proof_from_tests(patch: SplitPatch, suites: list[Sides]) -> list[str]:
    """Write the commands to try for the change's tests that fail without its fix and pass with it.

    Where there are no such tests, one command runs all that it has, so that the proof shows how they go.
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
                # A test may need what earlier ones in its file leave behind.
                first, result = next(iter(mended.items()))
                earlier = {t: passing[t] for t in itertools.takewhile(first.__ne__, passing)}
                in_order = {t: r for t, r in earlier.items() if r.file == result.file} | {first: result}
                longer = [sides.suite.command_for(in_order)] if 1 < len(in_order) <= _MOST_TESTS_IN_ORDER else []
                return [_command(sides, mended), *longer]
        failing = {test: result for test, result in after.results.items() if result.status == "failed"}
        if failing or (passing and fallback in (None, *(each.suite.command for each in suites))):
            fallback = _command(sides, failing or passing)
        elif after.unloadable:
            fallback = fallback or sides.suite.command
    return [fallback] if fallback else []


def _command(sides: Sides, tests: Tests) -> str:
    return sides.suite.command_for(dict(list(tests.items())[:_MOST_TESTS]))
