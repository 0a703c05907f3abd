"""The proof: one and the same check fails without the fix and passes with it, again and again."""

import itertools
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass

from ctxagent.agent.proof.check_files import find_check_files
from ctxagent.agent.proof.failures import failure_kind
from ctxagent.agent.proof.forks import Forks
from ctxagent.agent.proof.paths import disarms_tests
from ctxagent.agent.proof.scratch import Scratch, is_in_project_folder, proofs_own
from ctxagent.agent.proof.split import Piece, SplitPatch, text_of
from ctxagent.agent.proof.text_only import decoys, runs_no_program
from ctxagent.common.pool import run_pool
from ctxagent.common.records import updated
from ctxagent.sandbox.files import FOLDER, Files
from ctxagent.store.trajectory import Proof, ProofRun

_SEEDS = 3
_QUICK_RUNS_AT_ONCE = 4  # Most of a quick run is spent waiting for its sandbox to start and end.
_ONLY_READS = "The command only reads the changed text. A proof runs the project's code and checks what it does."


@dataclass(frozen=True)
class Claim:
    """A command that is said to prove a patch. `source` is the reply that ran it, and `scratch` what lay about then."""

    command: str
    timeout: float
    source: str
    scratch: Scratch


class Experiment:
    """A claim's command, and the files with which it runs."""

    def __init__(self, claim: Claim, patch: SplitPatch, forks: Forks) -> None:
        self.claim = claim
        self.patch = patch
        self.forks = forks
        self.scratch = proofs_own(claim.scratch, claim.command, patch)

    def files(self, left_out: Iterable[Piece] = ()) -> Files:
        return {**self.scratch, **self.patch.without(left_out)}

    @property
    def unfixed(self) -> Files:
        return self.files(self.patch.fix)

    async def run(self, files: Files, seed: int = 0, timeout: float | None = None) -> ProofRun:
        return await self.forks.run(self.claim.command, files, timeout or self.claim.timeout, seed=seed)


async def prove(claim: Claim, patch: SplitPatch, forks: Forks, *, repeat: bool) -> Proof:
    """Run the claim's command without the fix and with it, each time in a fresh fork."""
    check_files = await find_check_files(patch, claim.command, claim.scratch, forks, claim.timeout)
    experiment = Experiment(claim, patch.with_check_files(check_files), forks)
    proof = Proof(
        source=claim.source, command=claim.command, proven=False, reason="", check_files=check_files, repeated=repeat
    )
    if objection := _objection(experiment):
        return updated(proof, reason=objection)

    began = time.monotonic()
    after = await experiment.run(experiment.files())
    seconds = time.monotonic() - began
    before, seed = await experiment.run(experiment.unfixed), 0
    # A bug in the order of a set shows under some seeds only.
    while repeat and before.exit_code == after.exit_code == 0 and seed + 1 < _SEEDS:
        seed += 1
        before = await experiment.run(experiment.unfixed, seed)
    failure = failure_kind(before) if before.exit_code else None
    proof = updated(proof, before=before, after=after, failure=failure, seed=seed if failure else 0)
    if objection := await _doubt(experiment, before, after):
        return updated(proof, reason=objection)
    if repeat and (objection := await _unrepeatable(experiment, proof, seconds)):
        return updated(proof, reason=objection)
    return updated(proof, proven=True, reason="The command fails without the fix and passes with it.")


def _objection(experiment: Experiment) -> str | None:
    """What rules a proof out before it is run."""
    patch, command = experiment.patch, experiment.claim.command
    if not patch.fix:
        return "The patch changes only tests or the proof's own files, so there is no fix to prove."
    if runs_no_program(command):
        return _ONLY_READS
    scripts = _scripts(experiment)
    if re.search(r"\bgit stash\b", scripts) and "git init" not in scripts:
        return "The command uses `git stash`, which fails where there is no fix. Submit the bare test command."
    if patch.changes_no_code:
        return "Outside its tests the patch changes only comments and layout, so the code behaves as it did."
    for path in patch.written:
        if any(disarms_tests(path, line) for line in patch.added_lines(path)):
            return f"The change to {path} alters the test framework, or asks whether it is under test. That is no fix."
    return None


async def _doubt(experiment: Experiment, before: ProofRun, after: ProofRun) -> str | None:
    if after.exit_code != 0:
        scratch = experiment.claim.scratch
        kept_out = [path for path, file in scratch.items() if path not in experiment.scratch]
        if kept_out and (await experiment.run({**scratch, **experiment.files()})).exit_code == 0:
            files = [path for path in kept_out if scratch[path] != FOLDER] or kept_out
            is_misplaced = any(is_in_project_folder(path, experiment.patch.snapshot) for path in files)
            return (
                f"The command fails without scratch files that are not in the patch: {', '.join(files[:8])}. "
                "If the fix needs one, `touch` it in a `bash` call with `evidence`. "
                f"If only the proof does, {'move it to /tmp' if is_misplaced else 'name it in the command'}."
            )
        return (
            "The command fails in a fresh copy with the fix. It has your patch and your scratch in /testbed and /tmp, "
            "but no build output or other ignored files: build inside the command."
        )
    if before.exit_code == 0:
        return (
            "The command also passes without the fix. It must exit non-zero on the bug: "
            "assert the right behaviour, and do not hide the exit code behind a pipe or a later command."
        )
    for decoy in decoys(experiment.patch, _scripts(experiment)):
        if (await experiment.run({**experiment.unfixed, **decoy})).exit_code == 0:
            return _ONLY_READS
    return None


async def _unrepeatable(experiment: Experiment, proof: Proof, seconds: float) -> str | None:
    """Run both sides again. With the fix the command must pass under the seed that failed, and under others too."""
    rounds = 4 if seconds < 1 else 2 if seconds < 2 else 1
    rounds += 2 if proof.seed else 0  # It has already passed once without the fix.
    timeout = None
    if proof.failure == "timeout":
        rounds, timeout = 1, min(experiment.claim.timeout, 5 + 10 * seconds)
    exit_codes: dict[bool, list[int]] = {False: [], True: []}

    async def run(trial: tuple[int, bool]) -> None:
        number, is_fixed = trial
        if is_fixed:
            done = await experiment.run(experiment.files(), (proof.seed or 1) + number)
        else:
            done = await experiment.run(experiment.unfixed, proof.seed, timeout)
        exit_codes[is_fixed].append(done.exit_code)

    await run_pool(itertools.product(range(rounds), (False, True)), run, _QUICK_RUNS_AT_ONCE if seconds < 1 else 1)
    if not all(exit_codes[False]):
        return "The command sometimes passes without the fix. A proof must fail on the bug every time."
    if any(exit_codes[True]):
        return "The command sometimes fails with the fix. A proof must pass every time, in any order of a set."
    return None


def _scripts(experiment: Experiment) -> str:
    """The command, and the text of the files that are part of the check."""
    patch = experiment.patch
    tests = [patch.changes[path].after for path in patch.paths("test") if path not in patch.paths("fix")]
    return "\n".join([experiment.claim.command, *map(text_of, [*tests, *experiment.scratch.values()])])
