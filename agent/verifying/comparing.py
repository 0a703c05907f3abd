"""How a recorded reply, and the recorded end, differ from those of the replay."""

import re
from collections.abc import Iterator

from ctxagent.agent.verifying.outputs import difference
from ctxagent.agent.verifying.report import Kind, Remark
from ctxagent.agent.verifying.twin_gate import same_pixels
from ctxagent.store.text import REDACTED
from ctxagent.store.trajectory import CheckedCitation, End, FileRole, Proof, Reply

# The loop adds these to a step's last reply, and they cannot be cited.
_ADVICE = re.compile(r"\n\n(Your message was cut off|You are repeating yourself|\d+ steps are left)[^\n]*\Z")


def compare_replies(old: Reply, new: Reply, *, of_project_file: bool) -> Iterator[Remark]:
    """What the call itself fixes, or the gate makes of the recorded outputs, is the same on any machine."""

    def remark(kind: Kind, message: str, recorded: list[str], replayed: list[str]) -> Iterator[Remark]:
        if recorded != replayed:
            yield Remark(kind=kind, where=new.id, message=message, recorded=recorded, replayed=replayed)

    # Only a command can do something else on another machine.
    effect: Kind = "unconfirmed" if new.command else "contradicted"
    yield from remark("contradicted", "The reply is not that of its call.", _identity(old), _identity(new))
    yield from remark("contradicted", "The gate's verdicts are not the recorded ones.", _cited(old), _cited(new))
    yield from remark(effect, "The gate's decision is not the recorded one.", _decision(old), _decision(new))
    yield from remark(effect, "The call changes the project otherwise.", _changes(old, "patch"), _changes(new, "patch"))
    yield from remark("differs", "The exit code is another.", [f"{old.exit_code}"], [f"{new.exit_code}"])
    if not all(same_pixels(one.crop, other.crop) for one, other in zip(old.citations, new.citations, strict=False)):
        yield Remark(kind="unconfirmed", where=new.id, message="A stored crop is not the region that was cited.")
    if not same_pixels(old.image, new.image):
        yield Remark(kind="differs", where=new.id, message="The image is not the recorded one.")
    text = _ADVICE.sub("", old.text) if not _ADVICE.search(new.text) else old.text
    yield from _texts(new.id, "The output", text, new.text, exact=of_project_file and REDACTED not in text)
    yield from _texts(new.id, "The scratch", "\n".join(_changes(old, "scratch")), "\n".join(_changes(new, "scratch")))
    yield from _proofs(new.id, old.proof, new.proof)


def compare_ends(old: End, new: End, recorded_proof: Proof | None) -> Iterator[Remark]:
    """`recorded_proof` is that of the recorded submission."""
    names = [name for name in ("steps", "refusals", "summary", "evidence") if getattr(old, name) != getattr(new, name)]
    if names := names + ["proof"] * (old.proof != recorded_proof):
        message = f"The steps do not bear out the end record's {', '.join(f'`{name}`' for name in names)}."
        yield Remark(kind="contradicted", where="end", message=message)
    if old.status != new.status:
        kind: Kind = "unconfirmed" if new.status == "proven" else "contradicted"
        yield Remark(kind=kind, where="end", message=f"The run is recorded as {old.status}, and is {new.status}.")


def _texts(where: str, subject: str, old: str, new: str, *, exact: bool = False) -> Iterator[Remark]:
    if not (found := difference(old, new, exact=exact)):
        return
    if found.is_explained:
        yield Remark(kind="varies", where=where, message=f"{subject} came again, but for {', '.join(found.reasons)}.")
        return
    message = "The file does not read as recorded." if exact else f"{subject} did not come again."
    message += " The record has a key left out there." * any(REDACTED in line for line in found.recorded)
    kind: Kind = "contradicted" if exact else "differs"
    yield Remark(kind=kind, where=where, message=message, recorded=found.recorded, replayed=found.replayed)


def _proofs(where: str, old: Proof | None, new: Proof | None) -> Iterator[Remark]:
    if (then := _outcome(old)) != (now := _outcome(new)):
        is_false = old and old.proven and not (new and new.proven and new.command == old.command)
        kind: Kind = "contradicted" if is_false else "unconfirmed"
        yield Remark(kind=kind, where=where, message="The proof does not go as recorded.", recorded=then, replayed=now)
    for label, name in (("without", "before"), ("with", "after")):
        if (first := getattr(old, name, None)) and (second := getattr(new, name, None)):
            yield from _texts(where, f"The proof's output {label} the fix", first.output, second.output)


def _outcome(proof: Proof | None) -> list[str]:
    if proof is None:
        return ["no proof"]
    codes = " then ".join(f"exit code {run.exit_code}" for run in (proof.before, proof.after) if run) or "not run"
    return [
        f"{proof.source}: {proof.command}",
        f"{'proven' if proof.proven else 'not proven'}, {codes}. {proof.reason}",
    ]


def _identity(reply: Reply) -> list[str]:
    said = reply.command or reply.summary or reply.path or ""
    return [f"{reply.id} {reply.tool} {said}".strip(), *filter(None, [reply.path] * (reply.path != said))]


def _cited(reply: Reply) -> list[str]:
    def described(cited: CheckedCitation) -> str:
        return " ".join(map(str, filter(None, [f"{cited.verdict}:", cited.source, cited.quote, cited.region])))

    return list(map(described, reply.citations))


def _decision(reply: Reply) -> list[str]:
    codes = ", ".join(finding.code for finding in reply.findings)
    decision = f"{'refused' if reply.undone else 'objected'}: {codes}" if codes or reply.undone else "accepted"
    return [decision + ", and the run ends" * reply.final]


def _changes(reply: Reply, role: FileRole) -> list[str]:
    """Binary scratch, such as a plot or a database, is seldom the same twice. It counts by its name."""
    lines = []
    for change in (change for change in reply.changes if change.role == role):
        lines.append(f"{change.path} ({change.mode or 'deleted'})")
        if role == "scratch" and any("\0" in line for splice in change.splices or [] for line in splice.added):
            continue
        for splice in change.splices or []:
            lines += [f"at line {splice.start + 1}"] * (role == "patch")
            lines += [f"-{line}".removesuffix("\n") for line in splice.removed]
            lines += [f"+{line}".removesuffix("\n") for line in splice.added]
    return lines
