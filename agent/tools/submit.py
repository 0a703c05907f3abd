"""What happens on `submit`, and when that ends the run."""

import math
from collections.abc import Callable
from typing import Any

from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.proof.prove import Claim
from ctxagent.agent.proof.scratch import scratch_before
from ctxagent.agent.proof.verdict import Examiner
from ctxagent.agent.revising.sandboxes import run_earlier_proofs
from ctxagent.agent.tools.arguments import Submit
from ctxagent.common.records import updated
from ctxagent.common.text import shortened, some_of
from ctxagent.store.config import PatchKind
from ctxagent.store.trajectory import Finding, PatchVerdict, Proof, Reply, Revision

TimeLimit = Callable[[float | None], float]

_LAST_CHANCE = "You may put that right and submit once more. The next `submit` ends the run."
_REPAIR = (
    "Repair that and submit again. Do not remove or skip a test. Rewrite one only if the issue asks for the behaviour "
    "that it forbids. Submitting the same patch again ends the run unproven."
)
_EARLIER_PROOF = (
    "Repair that and submit again. If the request calls for it, submit the same patch again, which ends the run."
)
_TESTS_NAMED = 20


async def submit(
    action: Submit, gate: Gate, examiner: Examiner, kind: PatchKind, time_limit: TimeLimit
) -> dict[str, Any]:
    """Have the patch examined, and return the fields of the reply."""
    replies = list(gate.replies.values())
    fields: dict[str, Any] = {"summary": action.summary}
    may_overlook_refusal = any(reply.undone for reply in replies) and all(reply.summary is None for reply in replies)
    if may_overlook_refusal and gate.tracker.inherited() and not gate.tracker.interdiff():
        return fields | {
            "text": "This round has changed nothing: a refused change is undone. Make it again, or submit."
        }
    if not (changes := gate.tracker.patch()):
        if not may_overlook_refusal:
            return fields | {"text": "Submitted, with no changes.", "final": True}
        return fields | {"text": "The patch is empty: a refused change is undone. Make it again, then submit."}
    if earlier := standing_verdict(gate):
        fields |= {"proof": earlier.proof, "verdict": earlier.verdict, "final": True}
        ending = "ends unproven" if not earlier.verdict or earlier.verdict.breaks_something else "ends"
        return fields | {"text": f"Submitted. The patch has not changed, so the run {ending}."}

    # A `bad_proof` refusal is a slip of the hand, and does not use up the one explanation.
    latest = next((reply.proof for reply in reversed(replies) if reply.proof), None)
    last_word = (latest is not None and not latest.proven) or gate.mode == "off"
    finding = check_proof(gate, action.proof) if kind == "fix" else None
    text, claim, proof = "Submitted.", None, None
    if finding and gate.mode != "off":
        said_last = replies[-1].findings if replies else []  # A later round has a patch before its first call.
        last_word = last_word or any(finding.message == other.message for other in said_last)
        ending = "The run ends unproven." if last_word else "Submitting the same again ends the run unproven."
        text, fields["findings"] = f"Refused (bad_proof): {finding.message} {ending}", [finding]
    if finding and not (last_word and examiner.checks):
        return fields | {"text": text, "final": last_word}

    async with examiner.examine(changes) as examination:
        if kind == "fix" and not finding:
            claim = claim_of(gate, action.proof, time_limit)
            proof = await examination.prove(claim)
            text = _describe_proof(proof)
            if not proof.proven and not last_word:
                return fields | {"text": f"{text}\n{_LAST_CHANCE}", "proof": proof}
        verdict = await examination.verdict(time_limit(None))
    if verdict and gate.revision:
        proven = claim if proof and proof.proven else None
        earlier_proofs = await run_earlier_proofs(gate, examiner, proven, time_limit(math.inf))
        verdict = updated(verdict, checks=[*verdict.checks, *earlier_proofs])
    may_repair = gate.mode != "off" and (kind == "change" or (proof is not None and proof.proven))
    if verdict and verdict.breaks_something and (may_repair or (proof and proof.proven)):
        text = _describe_breakage(verdict) + (f"\n\n{_REPAIR}" if may_repair else "")
        return fields | {"text": text, "proof": proof, "verdict": verdict, "final": not may_repair}
    if may_repair and verdict and gate.revision and (undone := _describe_newly_broken(verdict, gate.revision)):
        return fields | {"text": f"{undone}\n\n{_EARLIER_PROOF}", "proof": proof, "verdict": verdict}
    return fields | {"text": text, "proof": proof, "verdict": verdict, "final": True}


def check_proof(gate: Gate, source: str) -> Finding | None:
    """Say why the reply `source` may not serve as a proof. None if it may."""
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


def claim_of(gate: Gate, source: str, time_limit: TimeLimit) -> Claim:
    """Make the command of the `bash` reply `source` a claim."""
    reply = gate.replies[source]
    return Claim(reply.command or "", time_limit(reply.timeout), source, scratch_before(gate, source))


def standing_verdict(gate: Gate) -> Reply | None:
    """Find the latest submission that was examined in full, if the patch is still the same."""
    reply = next((reply for reply in reversed(gate.replies.values()) if reply.verdict), None)
    if reply is None:
        return None
    tracker, number = gate.tracker, _number(reply.id)
    then = {path: version.file for path, version in tracker.files(number).items() if version.role == "patch"}
    return reply if then == {p: v.file for p, v in tracker.files().items() if v.role == "patch"} else None


def _number(reply_id: str) -> int:
    return int(reply_id.removeprefix("o"))


def _changed_since(gate: Gate, number: int) -> str | None:
    """A file of the project or the patch that is not as it was after reply `number`."""
    tracker = gate.tracker
    paths = {path for path in tracker.changed_paths if path in tracker.snapshot} | {c.path for c in tracker.patch()}
    return next((p for p in sorted(paths) if tracker.after(p, number).file != tracker.current(p).file), None)


def _describe_proof(proof: Proof) -> str:
    if proof.proven:
        return f"Proven. {proof.reason}"
    text = f"Not proven. {proof.reason}"
    if proof.after and proof.after.exit_code:
        return f"{text}\nWith the fix, exit code {proof.after.exit_code}:\n{proof.after.output.rstrip()}"
    if proof.before and not proof.before.exit_code:
        return f"{text}\nWithout the fix, exit code 0:\n{proof.before.output.rstrip()}"
    return text


def _describe_newly_broken(verdict: PatchVerdict, revision: Revision) -> str:
    held = {proof.command for proof in revision.proofs if proof.held}
    failed = (check for check in verdict.checks if check.is_broken_proof and check.command in held)
    return "\n".join(f"An earlier round's proof, `{c.command}`, fails now:\n{c.output.rstrip()}" for c in failed)


def _describe_breakage(verdict: PatchVerdict) -> str:
    parts = ["Not accepted. The patch breaks something that works without it."]
    if verdict.regressions:
        parts.append(f"These tests passed before, and do not now: {some_of(verdict.regressions, _TESTS_NAMED)}")
    failed = (check for check in verdict.checks if check.result == "failed")
    return "\n".join([*parts, *(f"`{check.command}` fails:\n{check.output.rstrip()}" for check in failed)])
