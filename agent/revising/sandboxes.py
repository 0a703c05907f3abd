"""The sandboxes that a later round needs: one with the patch so far, and forks for the earlier rounds' proofs."""

import contextlib
from collections.abc import AsyncIterator

from ctxagent.agent.gate.change_records import from_record
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.gate.tracker import FileTracker
from ctxagent.agent.proof.forks import Forks
from ctxagent.agent.proof.prove import Claim
from ctxagent.agent.proof.verdict import Examiner
from ctxagent.sandbox.contract import Environment, Progress
from ctxagent.sandbox.environments.changed_manifest import patched_environment
from ctxagent.sandbox.files import Files
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.trajectory import Check, CheckRun


@contextlib.asynccontextmanager
async def open_workspace(
    environment: Environment, gate: Gate, files: Files, progress: Progress
) -> AsyncIterator[Workspace]:
    """Start the model's sandbox with `files`. It has the dependencies that the patch so far asks for."""
    async with contextlib.AsyncExitStack() as stack:
        if inherited := {change.path: change.after for change in gate.tracker.inherited()}:
            patched = await stack.enter_async_context(patched_environment(environment, inherited, progress))
            environment = patched.environment
        yield await stack.enter_async_context(await Workspace.start(environment, files))


async def run_earlier_proofs(gate: Gate, examiner: Examiner, proven: Claim | None, timeout: float) -> list[Check]:
    """Run the earlier rounds' proofs on the patch, with their scratch as they left it.

    Otherwise a round could bring the first bug back, and be proven by a test of the request alone.
    """
    if not gate.revision or not gate.revision.proofs:
        return []
    patch, base = {change.path: change.after for change in gate.tracker.patch()}, FileTracker(gate.tracker.snapshot)
    checks = []
    async with patched_environment(examiner.environment, patch, examiner.progress) as patched:
        forks = Forks(examiner.environment, patched, examiner.hide)
        for earlier in gate.revision.proofs:
            command, scratch = earlier.command, {each.path: from_record(each, base) for each in earlier.scratch}
            if proven and command == proven.command and all(proven.scratch.get(p) == f for p, f in scratch.items()):
                continue
            examiner.progress("Running an earlier round's proof")
            run = await forks.run(command, scratch | patch, timeout)
            checks.append(
                Check(
                    kind="earlier_proof",
                    command=command,
                    result="unknown" if run.exit_code else "passed",
                    patched=CheckRun(exit_code=run.exit_code),
                    output=run.output if run.exit_code else "",
                )
            )
    return checks
