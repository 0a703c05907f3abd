"""Everything that is established about a patch: its proof, the existing tests, the required checks, and each hunk."""

import asyncio
import contextlib
import os
import time
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from ctxagent.agent.proof.check_files import find_launchers
from ctxagent.agent.proof.forks import Forks
from ctxagent.agent.proof.hunks import hunk_records, needed_pieces
from ctxagent.agent.proof.own_tests import proof_from_tests
from ctxagent.agent.proof.prove import Claim, Experiment, prove
from ctxagent.agent.proof.regressions import RegressionSearch, SuiteFindings
from ctxagent.agent.proof.required import run_required
from ctxagent.agent.proof.runners import Suite
from ctxagent.agent.proof.sides import Sides
from ctxagent.agent.proof.split import SplitPatch
from ctxagent.common.events import ignore
from ctxagent.common.records import updated
from ctxagent.sandbox.contract import Environment, Progress
from ctxagent.sandbox.environments.changed_manifest import patched_environment
from ctxagent.sandbox.files import Change
from ctxagent.store.config import ChecksConfig
from ctxagent.store.trajectory import Check, PatchVerdict, Proof

_SHARE_FOR_HUNKS, _LEAST_SECONDS_FOR_HUNKS = 0.1, 10
# Suites that shared a core would use up their budgets on waiting, so the runs of a batch take turns.
_CORES: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Examiner:
    """Examines patches in an environment. `hide` takes secrets out of all output.

    Without `checks` it only runs a proof once on each side, which is all that a training rollout needs.
    """

    environment: Environment
    checks: ChecksConfig | None
    hide: Callable[[str], str] = str
    progress: Progress = ignore

    @contextlib.asynccontextmanager
    async def examine(self, changes: Sequence[Change]) -> AsyncIterator["Examination"]:
        patch = await asyncio.to_thread(SplitPatch, self.environment.snapshot, changes)
        async with patched_environment(self.environment, patch.without(), self.progress) as patched:
            yield Examination(self, patch, Forks(self.environment, patched, self.hide, patch))


class Examination:
    """The experiments on one patch."""

    def __init__(self, examiner: Examiner, patch: SplitPatch, forks: Forks) -> None:
        self._examiner = examiner
        self._patch = patch
        self._forks = forks
        self._proven: tuple[Claim, Proof] | None = None
        self._seconds_proving = 0.0

    async def prove(self, claim: Claim) -> Proof:
        self._examiner.progress("Running the proof without the fix and with it")
        began = time.monotonic()
        proof = await prove(claim, self._patch, self._forks, repeat=self._examiner.checks is not None)
        self._seconds_proving += time.monotonic() - began
        self._patch = self._patch.with_check_files(proof.check_files)
        self._proven = (claim, proof) if proof.proven else None
        return proof

    async def proof_from_tests(self, timeout: float) -> list[str]:
        """Find commands that run the tests which the patch adds or alters, the shortest first."""
        self._examiner.progress("Running the change's own tests")
        began = time.monotonic()
        suites = [self._sides(command, timeout) for command in self._test_commands(self._examiner.checks)]
        commands = await proof_from_tests(self._patch, suites)
        self._seconds_proving += time.monotonic() - began
        return commands

    async def verdict(self, timeout: float) -> PatchVerdict | None:
        """Run all that follows the proof. A required check gets `timeout`, or the tests' budget if that is longer."""
        checks, progress, hide = self._examiner.checks, self._examiner.progress, self._examiner.hide
        if checks is None:
            return None
        async with _CORES.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(os.cpu_count() or 1)):
            began, needed = time.monotonic(), {}
            if self._proven:
                progress("Leaving out each hunk in turn")
                claim, proof = self._proven
                seconds = max(checks.budget * _SHARE_FOR_HUNKS, _LEAST_SECONDS_FOR_HUNKS)
                needed = await needed_pieces(Experiment(claim, self._patch, self._forks), proof.seed, seconds)
            hunks = hunk_records(self._patch, needed, is_proven=self._proven is not None)
            commands = [*self._test_commands(checks), *checks.required]
            self._patch = self._patch.with_launchers(find_launchers(self._patch, commands))
            suites = await self._existing_tests(checks, self._seconds_proving + time.monotonic() - began)
            records = [suite.check for suite in suites]
            for command in checks.required:
                progress(f"Running {command}")
                records.append(await run_required(command, self._patch, self._forks, max(timeout, checks.budget)))
        for project in self._examiner.environment.recipe.left_out_with(self._patch.changes):
            gap = f"The patch changes the project {project.title}, which is neither installed nor tested."
            records.append(Check(kind="tests", result="unknown", not_run=gap))
        if self._forks.patched and (why := self._forks.patched.untested):
            records.append(Check(kind="dependencies", result="unknown", not_run=why))
        return PatchVerdict(
            regressions=[hide(test) for suite in suites for test in suite.regressions],
            changed_tests=list(dict.fromkeys(hide(test) for suite in suites for test in suite.changed_tests)),
            checks=[
                updated(check, output=hide(check.output), not_run=_hidden(check.not_run, hide)) for check in records
            ],
            hunks=hunks,
        )

    async def _existing_tests(self, checks: ChecksConfig, spent: float) -> list[SuiteFindings]:
        commands = self._test_commands(checks)
        if not commands or not checks.budget:
            why = "No test command was found. Name one as `test` under `[checks]` in ctxagent.toml."
            why = "`checks.budget` is 0." if commands else why
            return [SuiteFindings(Check(kind="tests", result="unknown", not_run=why))]
        # The proof counts against the budget, unless that would leave the tests too little.
        deadline = time.monotonic() + (checks.budget - spent if spent < checks.budget / 4 else checks.budget)
        found = []
        for number, command in enumerate(commands):
            self._examiner.progress(f"Running the existing tests: {command}")
            share = (deadline - time.monotonic()) / (len(commands) - number)
            found.append(await RegressionSearch(self._sides(command, share), self._patch, checks.budget).run())
        return found

    def _test_commands(self, checks: ChecksConfig | None) -> list[str]:
        return self._examiner.environment.recipe.test_commands(checks or ChecksConfig())

    def _sides(self, command: str, seconds: float) -> Sides:
        return Sides(Suite(command, self._patch.snapshot), self._forks, time.monotonic() + seconds)


def _hidden(text: str | None, hide: Callable[[str], str]) -> str | None:
    return text and hide(text)
