"""Commands that count by their exit code alone, such as a team's linters."""

from ctxagent.agent.proof.base_results import cached
from ctxagent.agent.proof.forks import Forks
from ctxagent.agent.proof.split import SplitPatch
from ctxagent.sandbox.files import Files
from ctxagent.sandbox.workspace import TIMED_OUT
from ctxagent.store.trajectory import Check, CheckRun, ProofRun

_NOT_FOUND = 127


async def run_required(command: str, patch: SplitPatch, forks: Forks, timeout: float) -> Check:
    """Run a required check with the patch, and again as the base defines it if the patch changes that."""

    async def run(files: Files) -> ProofRun:
        return await forks.run(command, files, timeout)

    patched, note = await run(patch.without()), ""
    base = await cached(forks.base, command, ProofRun, lambda: run({}), lambda run: run.exit_code == 0)
    rules = [piece for piece in patch.pieces if piece.role == "settings"]
    if rules and patched.exit_code == base.exit_code == 0:
        patched = await run(patch.without(rules))
        files = ", ".join(dict.fromkeys(piece.path for piece in rules))
        note = f"It passes only because the patch changes {files}. As the base defines it:\n"
    sides = {"base": CheckRun(exit_code=base.exit_code), "patched": CheckRun(exit_code=patched.exit_code)}
    if patched.exit_code == 0:
        return Check(kind="required", command=command, result="passed", **sides)
    if base.exit_code == 0:
        return Check(kind="required", command=command, result="failed", output=note + patched.output, **sides)
    if why := why_it_says_nothing(patched.exit_code, timeout):
        return Check(kind="required", command=command, result="unknown", not_run=why, output=patched.output, **sides)
    return Check(kind="required", command=command, result="already_failing", output=patched.output, **sides)


def why_it_says_nothing(exit_code: int, timeout: float) -> str | None:
    if exit_code == TIMED_OUT:
        return f"It did not end within {timeout:.0f} s."
    return "Its program is not installed in the sandbox." if exit_code == _NOT_FOUND else None
