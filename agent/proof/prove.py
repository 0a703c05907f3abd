"""The proof: one command that fails without the fix and passes with it."""

import posixpath
import re
from collections.abc import Callable

from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.proof.forks import Forks, plan_forks
from ctxagent.agent.proof.text_only import decoys, runs_no_program
from ctxagent.common import shell_text
from ctxagent.common.text import shortened
from ctxagent.sandbox.contract import Environment
from ctxagent.sandbox.files import Files
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.trajectory import Finding, Proof, ProofRun

_OUTPUT_BYTES = 3000
_ONLY_READS = "The command only reads the changed text. A proof runs the project's code and checks what it does."


def check_proof(gate: Gate, source: str) -> Finding | None:
    """Whether `source` may serve as a proof at all."""
    reply = gate.replies.get(source)
    if reply is None or reply.command is None or reply.exit_code is None:
        problem = f"`{shortened(source, 40)}` is not the id of a `bash` reply" if source else "No `proof` was given"
    elif reply.undone:
        problem = f"The call of {source} was refused"
    elif reply.exit_code != 0:
        problem = f"{source} failed, with exit code {reply.exit_code}"
    elif changed := _changed_since(gate, _number(source) - 1):
        itself = any(change.path == changed for change in reply.changes)
        problem = f"{source} itself changed {changed}" if itself else f"{source} ran before your change to {changed}"
    else:
        return None
    cure = (
        "Run a command that fails on the bug and passes now, in a `bash` call of its own, and submit that reply's id."
    )
    return Finding(code="bad_proof", message=f"{problem}. {cure}")


async def prove(gate: Gate, source: str, environment: Environment, timeout: float, hide: Callable[[str], str]) -> Proof:
    """Run the command of the `bash` reply `source` again, each time in a fresh fork."""
    command = gate.replies[source].command or ""
    forks = forks_of(gate, source)
    runs: dict[str, ProofRun] = {}

    def verdict(reason: str, *, proven: bool = False) -> Proof:
        before, after = runs.get("before"), runs.get("after")
        return Proof(source=source, command=command, proven=proven, reason=reason, before=before, after=after)

    async def run(files: Files) -> ProofRun:
        done = await run_in_fork(command, files, environment, timeout)
        return ProofRun(exit_code=done.exit_code, output=hide(done.output))

    if not forks.fix:
        return verdict("The patch changes only tests or the proof's own files, so there is no fix to prove.")
    if runs_no_program(command):
        return verdict(_ONLY_READS)
    if re.search(r"\bgit stash\b", forks.scripts) and "git init" not in forks.scripts:
        return verdict("The command uses `git stash`, which fails where there is no fix. Submit the bare test command.")
    fixed = forks.shared | forks.fix
    runs["before"] = await run(forks.shared)
    runs["after"] = await run(fixed)
    if runs["after"].exit_code != 0:
        return verdict(
            "The command fails in a fresh copy with the fix. It has your patch and your scratch in /testbed and /tmp, "
            "but no build output or other ignored files: build inside the command."
        )
    if runs["before"].exit_code == 0:
        return verdict(
            "The command also passes without the fix. It must exit non-zero on the bug: "
            "assert the right behaviour, and do not hide the exit code behind a pipe or a later command."
        )
    if forks.doubtful and (await run({p: f for p, f in fixed.items() if p not in forks.doubtful})).exit_code != 0:
        return verdict(
            f"The command fails without scratch files that are not in the patch: {', '.join(forks.doubtful[:8])}. "
            "If the fix needs one, `touch` it in a `bash` call with `evidence`. "
            "If only the proof does, name it in the command."
        )
    for decoy in decoys(forks, gate.tracker):
        if (await run({**forks.shared, **decoy})).exit_code == 0:
            return verdict(_ONLY_READS)
    return verdict("The command fails without the fix and passes with it.", proven=True)


def forks_of(gate: Gate, source: str) -> Forks:
    return plan_forks(gate.tracker, _number(source), gate.replies[source].command or "", _typed_files(gate))


async def run_in_fork(command: str, files: Files, environment: Environment, timeout: float) -> ProofRun:
    async with await Workspace.start(environment, files) as fork:
        outcome = await fork.run(command, timeout=timeout, max_output=_OUTPUT_BYTES)
    killed = f"\n[killed at the {outcome.limit} limit]" if outcome.limit else ""
    return ProofRun(exit_code=outcome.exit_code, output=outcome.output + killed)


def _number(reply_id: str) -> int:
    return int(reply_id.removeprefix("o"))


def _changed_since(gate: Gate, number: int) -> str | None:
    """A file of the project or the patch that is not as it was after reply `number`."""
    tracker = gate.tracker
    paths = {path for path in tracker.changed_paths if path in tracker.snapshot} | {c.path for c in tracker.patch()}
    return next((p for p in sorted(paths) if tracker.after(p, number).file != tracker.current(p).file), None)


def _typed_files(gate: Gate) -> set[str]:
    replies = gate.replies.values()
    edited = {posixpath.basename(reply.path) for reply in replies if reply.tool == "edit" and reply.path}
    return edited.union(*(shell_text.typed_files(reply.command) for reply in replies if reply.command))
