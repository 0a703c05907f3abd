"""A run as a page shows it, whichever agent made it. These records are handed to the viewer, and never stored."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from ctxagent.store.contest import Contest
from ctxagent.store.trajectory import Finding, Image, Proof, RefusalCode, Region, StopReason, Usage

Span = tuple[int, int]


@dataclass(frozen=True)
class Evidence:
    """A citation. `spans` are its places in the text of `source`, where the quote stands `matches` times.

    `seen` is no citation: it marks where the lines that an uncited hunk replaces were first shown.
    """

    number: int
    source: str
    verdict: RefusalCode | Literal["valid", "seen"]
    quote: str = ""
    region: Region | None = None
    spans: tuple[Span, ...] = ()
    matches: int = 0


@dataclass(frozen=True)
class Hunk:
    """`calls` are the ids of those that made it."""

    path: str
    diff: str
    evidence: list[Evidence] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)


@dataclass
class Call:
    """A tool call with its reply, or the issue. `text[start:end]` of `output` is what can be cited."""

    id: str
    tool: str
    arguments: dict[str, str] = field(default_factory=dict)
    text: str = ""
    output: Span = (0, 0)
    image: Image | None = None
    exit_code: int | None = None
    evidence: list[Evidence] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    undone: bool = False
    changed: list[str] = field(default_factory=list)
    proof: Proof | None = None
    folded: bool = False
    seconds: float = 0


@dataclass
class StepView:
    """`text` is the model's prose, and `notes` tell what happened between this step and the next."""

    text: str
    calls: list[Call]
    reasoning: str = ""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RunRow:
    """A run in a list. `status` is empty where its harness has none, and `grade` where no tests have judged it."""

    key: str
    name: str
    title: str = ""
    status: str = ""
    grade: str = ""
    harness: str = "ctxagent"
    model: str = ""
    repo: str = ""
    batch: str = ""
    steps: int | None = None
    refusals: tuple[RefusalCode, ...] = ()
    stop_reason: StopReason | None = None
    usage: Usage | None = None
    seconds: float | None = None
    started_at: datetime | None = None
    problem: str = ""


@dataclass(frozen=True)
class Relative:
    """Another attempt of a best-of-N run, or an earlier try."""

    kind: Literal["attempt", "earlier"]
    number: int
    row: RunRow
    hunks: list[Hunk]


@dataclass
class RunView:
    """`issue` holds the issue with its first image, and then each further image. `notes` are for the reader."""

    row: RunRow
    path: str = ""
    issue: list[Call] = field(default_factory=list)
    steps: list[StepView] = field(default_factory=list)
    hunks: list[Hunk] = field(default_factory=list)
    summary: str = ""
    proof: Proof | None = None
    commit: str = ""
    evidence_mode: str = ""
    prompts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    test_output: str = ""
    contest: Contest | None = None
    relatives: list[Relative] = field(default_factory=list)

    @property
    def calls(self) -> list[Call]:
        return [call for step in self.steps for call in step.calls]
