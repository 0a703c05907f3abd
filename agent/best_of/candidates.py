"""Ended attempts, taken apart into their fixes and their proofs, and every proof run against every fix."""

import ast
import asyncio
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.proof.forks import Forks
from ctxagent.agent.proof.paths import disarms_tests, is_test, is_test_machinery
from ctxagent.agent.proof.scratch import files_of_proof
from ctxagent.agent.proof.split import SplitPatch
from ctxagent.agent.proof.syntax import python_tree
from ctxagent.agent.result import SUCCESSES, Result
from ctxagent.common import shell_text
from ctxagent.common.errors import CtxagentError, explained_os_errors
from ctxagent.common.events import ignore
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.environments.changed_manifest import patched_environment
from ctxagent.sandbox.files import Change, File, Files, parents
from ctxagent.sandbox.line_diff import merged
from ctxagent.store.best_of import Entry
from ctxagent.store.trajectory import ProofRun

_TRIES = 2


@dataclass(frozen=True, eq=False)
class Candidate:
    number: int
    result: Result
    gate: Gate

    @property
    def command(self) -> str | None:
        """The proof's command, if it held. No other is known to fail on the bug, so no other is put to the rivals."""
        proof = self.result.proof
        return proof.command if proof and proof.proven and self.result.status != "error" else None

    @property
    def breaks(self) -> bool:
        return self.result.verdict.breaks_something

    @cached_property
    def _split(self) -> tuple[Files, SplitPatch]:
        tracker, proof = self.gate.tracker, self.result.proof
        return files_of_proof(self.gate, proof) if proof else ({}, SplitPatch(tracker.snapshot, tracker.patch()))

    @cached_property
    def proof_files(self) -> Files:
        """The scratch files and the changes to tests with which the proof held."""
        scratch, patch = self._split
        return {**scratch, **patch.without(patch.fix)} if self.result.proof else {}

    @cached_property
    def fix(self) -> list[Change]:
        """The patch without its tests, unless that leaves nothing."""
        patch = self._split[1]
        fix = [Change(path, patch.changes[path].before, file) for path, file in patch.only("fix").items()]
        return fix or list(patch.changes.values())

    @cached_property
    def identity(self) -> Hashable:
        """A value that is equal for fixes that differ only in the comments and layout of Python files."""
        return frozenset((change.path, _meaning(change)) for change in self.fix)

    @cached_property
    def cuts_tests(self) -> bool:
        tracker = self.gate.tracker
        tests = [change.path for change in tracker.patch() if is_test(change.path)]
        return any(set(tracker.versions(path)[0].lines) - set(tracker.current(path).lines) for path in tests)

    @cached_property
    def disarms_tests(self) -> bool:
        lines = ((change.path, line) for change in self.fix for line in self.gate.tracker.current(change.path).lines)
        return any(line.origin and disarms_tests(path, line.text) for path, line in lines)

    def facing(self, rival: "Candidate") -> Files:
        """The files with which this attempt's proof runs on the fix of `rival`, who has no say in what the proof is.

        Of the tests, their runner's settings and the files that the command names, the rival's changes are left out,
        except where this attempt's fix lies too: the bug may be there.
        """
        folders = self.gate.tracker.snapshot.folders
        named, own = shell_text.words(self.command or ""), {change.path for change in self.fix}
        taken = {place for path in self.proof_files for place in (path, *parents(path))}

        def belongs_to_proof(path: str) -> bool:
            replaces_tests = path in folders and is_test(f"{path}/")
            guarded = path in named or f"./{path}" in named or f"/testbed/{path}" in named
            return (
                path in taken or replaces_tests or (path not in own and (guarded or is_test_machinery(path, folders)))
            )

        files = {c.path: c.after for c in rival.fix if not belongs_to_proof(c.path)} | dict(self.proof_files)
        for change in rival.fix:  # This attempt's tests may lie inside the very file that both have fixed.
            tests = self.proof_files.get(change.path) if change.path in own else None
            if tests and change.before and change.after:
                both = merged(change.before.data, tests.data, change.after.data)
                files[change.path] = tests if both is None else File(both, change.after.mode)
        return files


def _meaning(change: Change) -> Hashable:
    tree = _syntax_tree(change.after) if change.path.endswith(".py") else None
    # Where the tree has not changed, the fix is in the comments or the layout.
    return (change.after.mode, tree) if change.after and tree and tree != _syntax_tree(change.before) else change.after


def _syntax_tree(file: File | None) -> str | None:
    tree = python_tree(file.data) if file else None
    return ast.dump(tree) if tree else None


class CrossCheck:
    """Proofs use the CPU, and would time out if they all ran at once, so each takes one of the `cores`."""

    def __init__(self, environment: Environment, timeout: float, cores: asyncio.Semaphore) -> None:
        self._environment = environment
        self._timeout = timeout
        self._cores = cores
        self._candidates: list[Candidate] = []
        self._trials: set[Hashable] = set()
        self._held: dict[Hashable, bool] = {}

    def add(self, candidate: Candidate, tasks: asyncio.TaskGroup) -> None:
        if candidate.command:
            self._trials.add(_trial(candidate, candidate))
            self._held[_trial(candidate, candidate)] = True
        for other in self._candidates:
            for owner, rival in ((candidate, other), (other, candidate)):
                if owner.command and (trial := _trial(owner, rival)) not in self._trials:
                    self._trials.add(trial)
                    tasks.create_task(self._run(owner, rival))
        self._candidates.append(candidate)

    def holds(self, owner: Candidate, rival: Candidate) -> bool | None:
        """Whether the owner's proof passes on the rival's fix. None if it could not be run."""
        return self._held.get(_trial(owner, rival))

    async def _run(self, owner: Candidate, rival: Candidate) -> None:
        trial = _trial(owner, rival)
        if rival.disarms_tests and not owner.disarms_tests:
            self._held.setdefault(trial, False)
        async with self._cores:
            for _ in range(_TRIES):
                if trial in self._held:
                    return
                try:
                    with explained_os_errors():
                        run = await run_in_fork(
                            owner.command or "", owner.facing(rival), self._environment, self._timeout
                        )
                except CtxagentError:
                    continue
                self._held.setdefault(trial, run.exit_code == 0)


async def run_in_fork(command: str, files: Files, environment: Environment, timeout: float) -> ProofRun:
    async with patched_environment(environment, files, ignore) as patched:
        return await Forks(environment, patched).run(command, files, timeout)


def entries_of(candidates: list[Candidate], checks: CrossCheck | None) -> list[Entry]:
    """The half-done patch of an attempt that crashed competes only if there is no other."""
    patched = [candidate for candidate in candidates if candidate.result.patch]
    competing = [candidate for candidate in patched if candidate.result.status != "error"] or patched
    speakers: dict[Hashable, Candidate] = {}
    # Among attempts with one fix, one that is known to break something says more than one that was never checked.
    for candidate in sorted(
        competing, key=lambda e: (e.result.status not in SUCCESSES, not e.breaks, e.cuts_tests, e.number)
    ):
        speakers.setdefault(candidate.identity, candidate)

    def entry(candidate: Candidate) -> Entry:
        fields = {
            name: getattr(candidate.result, name) for name in ("status", "stop_reason", "steps", "usage", "error")
        }
        if candidate not in competing:
            return Entry(attempt=candidate.number, **fields)
        held = {
            owner.number: owner.identity == candidate.identity or (checks.holds(owner, candidate) if checks else None)
            for owner in competing
            if owner.command
        }
        return Entry(
            attempt=candidate.number,
            fix=speakers[candidate.identity].number,
            passes=[number for number in held if held[number]],
            fails=[number for number in held if held[number] is False],
            not_run=[number for number in held if held[number] is None],
            cuts_tests=candidate.cuts_tests,
            breaks=candidate.breaks,
            **fields,
        )

    return list(map(entry, candidates))


def _trial(owner: Candidate, rival: Candidate) -> Hashable:
    return owner.command, frozenset(owner.proof_files.items()), frozenset(c.path for c in owner.fix), rival.identity
