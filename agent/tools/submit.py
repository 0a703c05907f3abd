"""What happens on `submit`, and when that ends the run."""

from collections.abc import Callable
from typing import Any

from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.proof.prove import check_proof, prove
from ctxagent.agent.tools.arguments import Submit
from ctxagent.sandbox.contract import Environment
from ctxagent.store.trajectory import Proof, Reply

_LAST_CHANCE = "You may put that right and submit once more. The next `submit` ends the run."


async def submit(
    action: Submit, gate: Gate, environment: Environment, timeout: float, hide: Callable[[str], str]
) -> dict[str, Any]:
    """Check and run the proof, and return the fields of the reply. `hide` takes secrets out of its output."""
    replies = list(gate.replies.values())
    # A `bad_proof` refusal is a slip of the hand, and does not use up the one explanation.
    last_word = any(reply.proof for reply in replies) or gate.mode == "off"
    fields: dict[str, Any] = {"summary": action.summary}

    if not gate.tracker.patch():
        if any(reply.summary is not None for reply in replies) or not any(reply.undone for reply in replies):
            return fields | {"text": "Submitted, with no changes.", "final": True}
        return fields | {"text": "The patch is empty: a refused change is undone. Make it again, then submit."}

    if finding := check_proof(gate, action.proof):
        if gate.mode == "off":
            return fields | {"text": "Submitted.", "final": True}
        final = last_word or _insists(replies[-1], finding.message)
        ending = "The run ends unproven." if final else "Submitting the same again ends the run unproven."
        text = f"Refused (bad_proof): {finding.message} {ending}"
        return fields | {"text": text, "findings": [finding], "final": final}

    proof = await prove(gate, action.proof, environment, timeout, hide)
    final = proof.proven or last_word
    return fields | {"text": _describe(proof) + ("" if final else f"\n{_LAST_CHANCE}"), "proof": proof, "final": final}


def _insists(previous: Reply, message: str) -> bool:
    return any(finding.message == message for finding in previous.findings)


def _describe(proof: Proof) -> str:
    if proof.proven:
        return f"Proven. {proof.reason}"
    text = f"Not proven. {proof.reason}"
    if proof.after and proof.after.exit_code:
        return f"{text}\nWith the fix, exit code {proof.after.exit_code}:\n{proof.after.output.rstrip()}"
    if proof.before and not proof.before.exit_code:
        return f"{text}\nWithout the fix, exit code 0:\n{proof.before.output.rstrip()}"
    return text
