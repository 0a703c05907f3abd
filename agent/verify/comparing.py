"""How a recorded reply, and the recorded end, differ from those of the replay."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from ctxagent.agent.result import SUCCESSES
from ctxagent.agent.tools.shell_replies import CUT_NOTE
from ctxagent.agent.verify.experiment import Output
from ctxagent.agent.verify.outputs import GO_ON, LEFT_OUT, OutputDifference, difference
from ctxagent.agent.verify.report import Kind, Remark
from ctxagent.agent.verify.twin_gate import same_pixels
from ctxagent.agent.verify.verdicts import compare_verdicts
from ctxagent.common import shell_text
from ctxagent.common.digests import digest_of_value
from ctxagent.common.text import REDACTED
from ctxagent.store.trajectory import CheckedCitation, End, FileChange, Image, PatchVerdict, Proof, Reply, Usage

# Each of these is checked elsewhere, or listed in `unchecked.py`. Any other field of the end must equal the replay's.
_END_APART = {"status", "proof", "usage", "seconds", "left_out", "images_left_out", "patch_sha256"}
_END_APART |= {"interdiff", *PatchVerdict.model_fields}
_LISTED_SCRATCH = re.compile(
    r"(?m)^(Scratch, not in the patch|Left out of the patch, as [^:\n]*): (.*?)(?: and \d+ more)?$"
)


def compare_replies(old: Reply, new: Reply, *, of_project_file: bool) -> Iterator[Remark | Output]:
    """Compare a recorded reply, without the loop's advice, with the replay's.

    What the call itself fixes, or the gate makes of the recorded outputs, is the same on any machine. An `Output` is
    text that may vary, and is judged once all replays are done.
    """

    def remark(kind: Kind, message: str, recorded: list[str], replayed: list[str]) -> Iterator[Remark]:
        if recorded != replayed:
            yield Remark(kind=kind, where=new.id, message=message, recorded=recorded, replayed=replayed)

    # Only a command can do something else on another machine.
    effect: Kind = "unconfirmed" if new.command else "contradicted"
    yield from remark("contradicted", "The reply is not that of its call.", _identity(old), _identity(new))
    yield from remark("contradicted", "The gate's verdicts are not the recorded ones.", _cited(old), _cited(new))
    yield from remark(effect, "The gate's decision is not the recorded one.", _decision(old), _decision(new))
    yield from remark(effect, "The call changes the project otherwise.", _patch_changes(old), _patch_changes(new))
    yield from remark("differs", "The exit code is another.", [f"{old.exit_code}"], [f"{new.exit_code}"])
    if not all(same_image(one.crop, other.crop) for one, other in zip(old.citations, new.citations, strict=False)):
        yield Remark(kind="unconfirmed", where=new.id, message="A stored crop is not the region that was cited.")
    if not same_image(old.image, new.image) or old.image_left_out != new.image_left_out:
        yield Remark(kind="differs", where=new.id, message="The image is not the recorded one.")
    if (found := difference(_frame(old), _frame(new))) and not found.is_explained:
        yield from remark(effect, "The text around the output is another.", found.recorded, found.replayed)
    if not of_project_file:
        if new.output[0] < new.output[1] or old.shown_output:
            yield Output(new.id, "The output", _with_heading(old), _with_heading(new))
    elif found := difference(_with_heading(old), _with_heading(new), exact=True):
        yield from remark("contradicted", "The file does not read as recorded.", found.recorded, found.replayed)
    yield from _scratch(old, new)
    yield from _proofs(new.id, old.proof, new.proof)
    yield from compare_verdicts(new.id, old.verdict, new.verdict)


def output_remark(output: Output) -> Remark | None:
    """None if the output came again exactly."""
    found: OutputDifference | None = output.difference()
    if not found:
        return None
    if found.is_explained:
        message = f"{output.subject} came again, but for {', '.join(found.reasons) or 'its spacing'}."
        return Remark(kind="varies", where=output.where, message=message)
    message = f"{output.subject} did not come again."
    if any(REDACTED in line for line in found.recorded):
        message += " The record has a key left out there."
    return Remark(kind="differs", where=output.where, message=message, recorded=found.recorded, replayed=found.replayed)


def compare_ends(old: End, new: End, submission: Reply | None) -> Iterator[Remark]:
    """Compare the recorded end with the replay's, and with the recorded `submission` that it sums up."""
    names = [name for name in End.model_fields if name not in _END_APART and getattr(old, name) != getattr(new, name)]
    if old.proof != (submission and submission.proof):
        names.append("proof")
    verdict = (submission and submission.verdict) or PatchVerdict()
    names += [name for name, value in verdict if getattr(old, name) != value]
    if not same_usage(old.usage, new.usage):
        names.append("usage")
    if names:
        message = f"The steps do not bear out the end record's {', '.join(f'`{name}`' for name in names)}."
        yield Remark(kind="contradicted", where="end", message=message)
    if old.status != new.status:
        kind: Kind = "unconfirmed" if new.status in SUCCESSES else "contradicted"
        yield Remark(kind=kind, where="end", message=f"The run is recorded as {old.status}, and is {new.status}.")


def same_usage(one: Usage, other: Usage) -> bool:
    """Whether two sums agree. Costs that were added in another order differ in their last digits."""
    same_counts = one.model_dump(exclude={"cost"}) == other.model_dump(exclude={"cost"})
    return same_counts and math.isclose(one.cost or 0, other.cost or 0)


def _frame(reply: Reply) -> str:
    """The reply without its citable output and its proof's. It holds only what ctxagent itself wrote."""
    start, end = reply.output
    notes = LEFT_OUT.sub("", reply.text[end:])
    if reply.command and (cut := CUT_NOTE.match(notes)):  # Its numbers move with the output.
        notes = notes[cut.end() :]
    text = GO_ON.sub(r"\1\3", reply.text[:start]) + "(output)" + notes
    scratch = {change.path for change in reply.changes if change.role == "scratch"}
    # Those files are compared by themselves, since a program may give them new names each time.
    text = _LISTED_SCRATCH.sub(lambda note: note[1] if scratch.issuperset(note[2].split(", ")) else note[0], text)
    if end < start or end > len(reply.text):
        return f"{text}\n(The output is said to lie at {start} to {end}.)"
    for run in (reply.proof.before, reply.proof.after) if reply.proof else ():
        if run and run.output.strip():
            text = text.replace(f":\n{run.output.rstrip()}", ":\n")
    for check in reply.verdict.checks if reply.verdict else ():
        if check.output.strip():
            text = text.replace(f":\n{check.output.rstrip()}", ":\n")
    return text


def _with_heading(reply: Reply) -> str:
    """The output, with the words around it that say where it was cut."""
    listing_cut = LEFT_OUT.findall(reply.text[reply.output[1] :])
    return "\n".join([reply.text[: reply.output[1]], *listing_cut])


def _scratch(old: Reply, new: Reply) -> Iterator[Remark | Output]:
    """What the model typed must come again. A program's caches, logs and build output are seldom the same twice."""
    typed = shell_text.typed_files(new.command or "")

    def lines(reply: Reply, *, is_typed: bool) -> list[str]:
        scratch = (change for change in reply.changes if change.role == "scratch")
        chosen = (c for c in scratch if (not new.command or posixpath.basename(c.path) in typed) == is_typed)
        return [line for change in chosen for line in _change_lines(change)]

    yield Output(new.id, "The scratch", "\n".join(lines(old, is_typed=True)), "\n".join(lines(new, is_typed=True)))
    yield Output(new.id, "The list of files outside the patch", _left_out(old), _left_out(new))
    if lines(old, is_typed=False) != lines(new, is_typed=False):
        message = "The command's programs left other files outside the patch. The proof was given the replay's."
        yield Remark(kind="varies", where=new.id, message=message)


def _left_out(reply: Reply) -> str:
    """Each folder's files come as one checksum, so that an experiment can find that a build names its files anew."""
    lines, folders = [], defaultdict(list)
    for change in (change for change in reply.changes if change.left_out):
        folder, _, rest = change.path.partition("/")
        if rest:
            folders[folder].append((rest, change.left_out))
        else:
            lines.append(f"{change.path} ({change.left_out})")
    digests = (f"{name}/ (list {digest_of_value(files, 32)})" for name, files in folders.items())
    return "\n".join([*lines, *digests])


def _proofs(where: str, old: Proof | None, new: Proof | None) -> Iterator[Remark]:
    if (then := _outcome(old)) != (now := _outcome(new)):
        is_false = old and old.proven and not (new and new.proven and new.command == old.command)
        kind: Kind = "contradicted" if is_false else "unconfirmed"
        yield Remark(kind=kind, where=where, message="The proof does not go as recorded.", recorded=then, replayed=now)


def _outcome(proof: Proof | None) -> list[str]:
    if proof is None:
        return ["no proof"]
    runs = (("without", proof.before), ("with", proof.after))
    codes = ", ".join(f"exit code {run.exit_code} {side} the fix" for side, run in runs if run) or "not run"
    return [
        f"{proof.source}: {proof.command}",
        f"{'proven' if proof.proven else 'not proven'}, {codes}. {proof.reason}",
        f"failure: {proof.failure}, seed: {proof.seed}, repeated: {proof.repeated}, check files: {proof.check_files}",
    ]


def same_image(one: Image | None, other: Image | None) -> bool:
    """Whether two images have the same pixels, name, size and origin."""
    described = [image and image.model_dump(exclude={"base64"}) for image in (one, other)]
    return described[0] == described[1] and same_pixels(one, other)


def _identity(reply: Reply) -> list[str]:
    fields = ("call_id", "command", "timeout", "path", "summary")
    said = [f"{name}: {value}" for name in fields if (value := getattr(reply, name)) is not None]
    return [f"{reply.id} {reply.tool}", *said]


def _cited(reply: Reply) -> list[str]:
    def described(cited: CheckedCitation) -> str:
        parts = [f"{cited.verdict}:", cited.source, cited.quote, cited.region, cited.in_file]
        return " ".join(str(part) for part in parts if part is not None)

    return list(map(described, reply.citations))


def _decision(reply: Reply) -> list[str]:
    decision = "refused" if reply.undone else "objected" if reply.findings else "accepted"
    findings = [f"{finding.code}: {finding.message}" for finding in reply.findings]
    return [f"{decision}, and the run ends" if reply.final else decision, *findings, *reply.instructions]


def _patch_changes(reply: Reply) -> list[str]:
    return [line for change in reply.changes if change.role != "scratch" for line in _change_lines(change)]


def _change_lines(change: FileChange) -> list[str]:
    kept = "content not kept" if change.splices is None else change.encoding
    facts = [change.mode or "deleted", kept, change.copy_of and f"a copy of {change.copy_of}", change.left_out]
    facts += ["with lines that were not seen whole"] if change.rewritten else []
    lines = [f"{change.path} ({', '.join(filter(None, facts))})"]
    for splice in change.splices or []:
        lines.append(f"at line {splice.start + 1}")
        for sign, side in (("-", splice.removed), ("+", splice.added)):
            lines += [sign + (line[:-1] if line.endswith("\n") else f"{line} (no line end)") for line in side]
    return lines
