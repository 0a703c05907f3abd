"""What checking a run came to."""

from typing import Literal

from pydantic import Field

from ctxagent.store.config import PatchKind
from ctxagent.store.trajectory import HunkEvidence, PatchVerdict, Proof, Record, Status

Verdict = Literal["verified", "unsupported", "unconfirmed", "contradicted"]
Kind = Literal["contradicted", "unconfirmed", "differs", "unsupported", "varies"]
"""From grave to harmless. `differs` is an output that did not come again, which citations of it are checked against."""


class Remark(Record):
    """`where` is a reply's id, or a part of the run. `recorded` and `replayed` are the lines that the other lacks."""

    kind: Kind
    where: str
    message: str
    recorded: list[str] = Field(default_factory=list)
    replayed: list[str] = Field(default_factory=list)


class Citations(Record):
    """Of the citations that stand behind the patch. `on_trust` counts those of a request, or of a recorded issue."""

    total: int = 0
    reproduced: int = 0
    on_trust: int = 0


class Unchecked(Record):
    """A part of the record that was taken on trust, with the fields that hold it."""

    what: str
    fields: list[str]


class Verification(PatchVerdict):
    """The verdict, `proof` and `evidence` are the replay's own. `checked_against` and `environment` are for people."""

    version: Literal[1] = 1
    status: Verdict
    run: str
    recorded_status: Status
    remarks: list[Remark]
    kind: PatchKind = "fix"
    checked_against: str | None = None
    environment: str | None = None
    calls: int = 0
    patch_matches: bool = False
    citations: Citations = Citations()
    proof: Proof | None = None
    evidence: list[HunkEvidence] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    unchecked: list[Unchecked] = Field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return int(self.status != "verified")


def verdict_of(remarks: list[Remark], *, cited_only: bool) -> Verdict:
    kinds = {remark.kind for remark in remarks}
    if "contradicted" in kinds:
        return "contradicted"
    if "unconfirmed" in kinds or ("differs" in kinds and not cited_only):
        return "unconfirmed"
    return "unsupported" if "unsupported" in kinds else "verified"
