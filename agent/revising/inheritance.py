"""What a round takes over from the last: its patch, the evidence for it, and its proofs with their scratch."""

from collections.abc import Sequence

from ctxagent.agent.gate.change_records import to_records
from ctxagent.agent.gate.citations import in_round
from ctxagent.agent.gate.gate import Gate
from ctxagent.agent.gate.roles import Roles
from ctxagent.agent.gate.tracker import FileTracker
from ctxagent.agent.proof.scratch import files_of_proof
from ctxagent.common.records import updated
from ctxagent.sandbox.files import Change, File, Files
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.shared import run_id
from ctxagent.store.trajectory import EarlierProof, EarlierRound, End, FileChange, HunkEvidence, Revision
from ctxagent.store.trajectory_file import Trajectory


def next_round(last: Trajectory, end: End, gate: Gate, patch: bytes, folder: str, request: str) -> Revision:
    """Describe the round that follows `last`, whose steps `gate` has been through."""
    before = last.start.revision
    number = before.number if before else 1
    this = EarlierRound(
        number=number,
        run=run_id(last, patch),
        folder=folder,
        request=before.request if before else None,
        status=end.status,
        summary=end.summary,
    )
    failed = [check.command for check in end.checks if check.is_broken_proof]
    proofs = before.proofs if before else []
    if end.checks:
        proofs = [updated(each, held=each.command not in failed) for each in proofs]
    scratch = {path: version.file for path, version in gate.tracker.files(0).items() if version.role == "scratch"}
    if end.proof and end.proof.proven:
        own = files_of_proof(gate, end.proof)[0]
        scratch |= own
        latest = EarlierProof(command=end.proof.command, scratch=as_records(gate.tracker.snapshot, [], own))
        proofs = [*(each for each in proofs if updated(each, held=True) != latest), latest]
    return Revision(
        number=number + 1,
        request=request,
        earlier=[*(before.earlier if before else []), this],
        origin=before.origin if before else None,
        changes=as_records(gate.tracker.snapshot, gate.tracker.patch(), scratch),
        evidence=[_of_round(number, item) for item in gate.tracker.evidence()],
        proofs=proofs,
    )


def as_records(base: Snapshot, patch: Sequence[Change], scratch: Files) -> list[FileChange]:
    """Store a patch and scratch files as the changes that lead to them from the `base`."""
    patched = {change.path for change in patch}
    # A plain copy, since a file's `source` says that the base has it under that name.
    others = [Change(path, None, File(f.data, f.mode)) for path, f in scratch.items() if f and path not in patched]
    return to_records([*patch, *others], Roles(patched, {}, set()), FileTracker(base))


def _of_round(number: int, item: HunkEvidence) -> HunkEvidence:
    citations = [updated(cited, source=in_round(number, cited.source)) for cited in item.citations]
    return updated(item, reply=in_round(number, item.reply), citations=citations)
