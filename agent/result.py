"""What a run came to."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ctxagent.agent.run_folder import INTERDIFF_NAME, PATCH_NAME
from ctxagent.common.errors import InputError
from ctxagent.store.best_of import BestOfRecord, read_best_of
from ctxagent.store.config import PatchKind
from ctxagent.store.trajectory import (
    Check,
    End,
    HunkEvidence,
    HunkSupport,
    LeftOut,
    PatchVerdict,
    Proof,
    RefusalCode,
    Start,
    Status,
    StopReason,
    Usage,
)
from ctxagent.store.trajectory_file import read_trajectory

SUCCESSES = ("proven", "checked")
_ONLY_STORED = {"type", "patch_sha256", "interdiff"}


@dataclass(frozen=True)
class Round:
    """What is said of a later round. `interdiff` is what it changed in the patch, and `evidence` stands behind that.

    `earlier_run` is the last round's folder. It is None if that round was the pull request `origin`.
    """

    number: int
    request: str
    earlier_run: str | None
    origin: str | None
    interdiff: bytes
    evidence: list[HunkEvidence]

    def to_json(self) -> dict[str, Any]:
        evidence = [item.model_dump() for item in self.evidence]
        return vars(self) | {"interdiff": self.interdiff.decode(errors="replace"), "evidence": evidence}


@dataclass(frozen=True)
class Result:
    """`patch` is bytes, because the files that it changes may be in any encoding.

    After several attempts, `usage` and `seconds` are those of them all, `best_of` is their record, and the rest is the
    winner's. Only `revise` gives a `round`. On an existing pull request, `pushed` is the commit that was added, and
    `reply` the URL of the comment.
    """

    status: Status
    stop_reason: StopReason
    steps: int
    refusals: list[RefusalCode]
    summary: str | None
    proof: Proof | None
    evidence: list[HunkEvidence]
    usage: Usage
    seconds: float
    error: str | None
    patch: bytes
    repo: str
    out: Path
    exit_code: int
    tries: int = 1
    left_out: list[LeftOut] = field(default_factory=list)
    images_left_out: list[str] = field(default_factory=list)
    kind: PatchKind = "fix"
    regressions: list[str] = field(default_factory=list)
    changed_tests: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    hunks: list[HunkSupport] = field(default_factory=list)
    applied: bool = False
    branch: str | None = None
    pull_request: str | None = None
    best_of: BestOfRecord | None = None
    round: Round | None = None
    pushed: str | None = None
    reply: str | None = None

    @property
    def verdict(self) -> PatchVerdict:
        return PatchVerdict(**{name: getattr(self, name) for name in PatchVerdict.model_fields})

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        recorded = End(**{name: getattr(self, name) for name in End.model_fields.keys() - _ONLY_STORED})
        delivered = {"applied": self.applied, "branch": self.branch, "pull_request": self.pull_request}
        best_of = {"best_of": self.best_of.model_dump(mode="json")} if self.best_of else {}
        revised = {"round": self.round.to_json(), "pushed": self.pushed, "reply": self.reply} if self.round else {}
        return recorded.model_dump(exclude=_ONLY_STORED) | {"out": str(self.out)} | delivered | best_of | revised


def status_of(has_patch: bool, kind: PatchKind, proof: Proof | None, verdict: PatchVerdict | None) -> Status:
    if not has_patch:
        return "no_patch"
    if verdict and verdict.breaks_something:
        return "unproven"
    if kind == "change":
        return "checked" if verdict else "unproven"
    return "proven" if proof and proof.proven else "unproven"


def result_of(end: End, patch: bytes, repo: str, out: Path, exit_code: int | None = None) -> Result:
    fields = {name: value for name, value in end if name not in _ONLY_STORED}
    return Result(**fields, patch=patch, repo=repo, out=out, exit_code=exit_code or int(end.status not in SUCCESSES))


def with_round(result: Result, start: Start, end: End, interdiff: bytes) -> Result:
    """Add to a later round's result what that round changed."""
    if not (revision := start.revision):
        return result
    earlier = revision.earlier[-1].folder if revision.earlier else None
    origin = revision.origin.url if revision.origin else None
    evidence = end.interdiff.evidence if end.interdiff else []
    return replace(result, round=Round(revision.number, revision.request, earlier, origin, interdiff, evidence))


def winning(result: Result, best_of: BestOfRecord, out: Path) -> Result:
    """The winner's `result`, as that of the whole run in `out`."""
    stop_reason = "interrupted" if best_of.decided_by == "interrupted" else result.stop_reason
    totals: dict[str, Any] = {"usage": best_of.usage, "seconds": best_of.seconds}
    return replace(result, out=out, best_of=best_of, stop_reason=stop_reason, **totals)


def interrupted_result(out: Path) -> Result | None:
    """What a cancelled run left in its folder. None if it had not begun."""
    try:
        trajectory, best_of = read_trajectory(out), read_best_of(out)
    except InputError:
        return None
    if trajectory.end is None:
        return None
    result = result_of(trajectory.end, (out / PATCH_NAME).read_bytes(), trajectory.start.repo, out)
    if trajectory.end.interdiff:
        result = with_round(result, trajectory.start, trajectory.end, (out / INTERDIFF_NAME).read_bytes())
    result = winning(result, best_of, out) if best_of else result
    return result if result.stop_reason == "interrupted" else None
