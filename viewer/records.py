"""What the templates are given: runs of any agent, batches, pairs, training runs and nights. None of it is stored."""

from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import Literal, NamedTuple, get_args

from ctxagent.agent.proof.statements import Tone
from ctxagent.store.best_of import BestOfRecord
from ctxagent.store.night import Night
from ctxagent.store.pair import Pair
from ctxagent.store.policy import Lineage, Score
from ctxagent.store.training import StepMetrics
from ctxagent.store.trajectory import End, Finding, Image, Proof, RefusalCode, Region, StopReason, Support, Usage

Tab = Literal["runs", "batches", "pairs", "training", "nightly"]
TABS: tuple[Tab, ...] = get_args(Tab)
Span = tuple[int, int]


@dataclass(frozen=True)
class Evidence:
    """A citation. `spans` are its places in the text of `source`, where the quote stands `matches` times.

    `seen` is no citation: it marks where the lines that an uncited hunk replaces were first shown.
    `places` name the files and lines that the source shows there, as far as they are known.
    """

    number: int
    source: str
    verdict: RefusalCode | Literal["valid", "seen"]
    quote: str = ""
    region: Region | None = None
    spans: tuple[Span, ...] = ()
    matches: int = 0
    places: tuple[str, ...] = ()


class Label(NamedTuple):
    tone: Tone
    text: str


@dataclass(frozen=True)
class HunkView:
    """One hunk of the patch, with its evidence and the ids of the `calls` that made it.

    `labels` say what it does to tests. A change to a whole file, such as a move, has no `diff`.
    """

    path: str
    diff: str
    evidence: list[Evidence] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)
    support: list[Support] = field(default_factory=list)
    file_labels: list[Label] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)


class FileView(NamedTuple):
    """What a patch does to one file. `hunk` is the number of its first."""

    path: str
    hunk: int
    added: int
    removed: int
    labels: list[Label]


@dataclass(frozen=True)
class PatchView:
    """The patch to take, exact to the byte. A page may hold it unless there is a reason why it is `withheld`."""

    data: bytes
    name: str
    is_text: bool
    withheld: str = ""


@dataclass
class CallView:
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
    proof_holds: bool | None = None
    folded: bool = False
    seconds: float = 0


@dataclass
class StepView:
    """One turn: the model's prose, its calls, and `notes` on what happened before the next turn."""

    text: str
    calls: list[CallView]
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
    caveat: str = ""
    evidence_mode: str = ""
    keywords: str = ""
    """The other words that a search finds it by: those of its issue, its summary and the paths that it changes."""
    run_id: str = ""
    round: int = 1
    request: str = ""
    earlier_rounds: tuple[str, ...] = ()
    """The ids of the runs that it revises."""
    revised_in: int | None = None


@dataclass(frozen=True)
class Relative:
    """Another attempt of a best-of-N run, or an earlier try."""

    kind: Literal["attempt", "earlier"]
    number: int
    row: RunRow
    hunks: list[HunkView]


@dataclass
class RoundView:
    """One round of a revised run, with the `hunks` that it changed. `key` is that of its own page, if it has one.

    `sources` are its request and the patch that it began with. Only an earlier round has its `steps` here.
    The first round has an `origin` if it was someone's pull request.
    """

    number: int
    when: Literal["earlier", "this", "later"]
    request: str = ""
    status: str = ""
    caveat: str = ""
    summary: str = ""
    key: str = ""
    origin: str = ""
    problem: str = ""
    hunks: list[HunkView] | None = None
    sources: list[CallView] = field(default_factory=list)
    steps: list[StepView] = field(default_factory=list)

    @property
    def calls(self) -> list[CallView]:
        return [*self.sources, *(call for step in self.steps for call in step.calls)]


@dataclass
class RunView:
    """A whole run. `issue` holds the issue with its first image, and then each further image.

    `end` is None unless the run's verdict is about the patch that is there now.
    """

    row: RunRow
    path: str = ""
    issue: list[CallView] = field(default_factory=list)
    steps: list[StepView] = field(default_factory=list)
    hunks: list[HunkView] = field(default_factory=list)
    summary: str = ""
    proof: Proof | None = None
    patch: PatchView | None = None
    end: End | None = None
    settings: dict[str, str] = field(default_factory=dict)
    is_check: bool = False
    is_in_folder: bool = False
    commit: str = ""
    evidence_mode: str = ""
    prompts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    test_output: str = ""
    best_of: BestOfRecord | None = None
    relatives: list[Relative] = field(default_factory=list)
    rounds: list[RoundView] = field(default_factory=list)

    @property
    def calls(self) -> list[CallView]:
        return [call for step in self.steps for call in step.calls]

    @property
    def files(self) -> list[FileView]:
        files = []
        for path, group in groupby(enumerate(self.hunks, 1), lambda numbered: numbered[1].path):
            numbers, hunks = zip(*group, strict=True)
            added, removed = (sum(hunk.diff.count(f"\n{sign}") for hunk in hunks) for sign in "+-")
            labels = dict.fromkeys(label for hunk in hunks for label in (*hunk.file_labels, *hunk.labels))
            files.append(FileView(path, numbers[0], added, removed, list(labels)))
        return files


@dataclass(frozen=True)
class Link:
    """Something that has a page. Its `key` is a digest, so that no address names a path."""

    key: str
    name: str


@dataclass(frozen=True)
class BatchView:
    """A batch's attempts. `rate` is the share of graded tasks that were resolved."""

    item: Link
    model: str
    harness: str
    rows: list[RunRow]
    rate: Score | None
    problem: str = ""


@dataclass(frozen=True)
class MirroredPairsView:
    """Pairs with the same two contexts. `images` are the first one's supporting image and near miss."""

    number: int
    pairs: list[Pair]
    images: tuple[Image, Image] | None = None
    problem: str = ""


@dataclass(frozen=True)
class PairsView:
    """One of the `pages` of the `matching` couples. `kinds` and `splits` count the couples of the whole file."""

    item: Link
    couples: list[MirroredPairsView]
    matching: int
    pages: int
    kinds: dict[str, int]
    splits: dict[str, int]
    problems: list[str]


@dataclass(frozen=True)
class TrainingView:
    """A training run, with its recipe's `settings` under their dotted names."""

    item: Link
    state: Literal["finished", "unfinished", "damaged"] = "unfinished"
    settings: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    steps: list[StepMetrics] = field(default_factory=list)
    batches: list[Link] = field(default_factory=list)
    problem: str = ""


@dataclass(frozen=True)
class NightlyView:
    """A state folder's nights, and each policy version with its state: `served`, `pruned` or nothing."""

    item: Link
    nights: list[Night]
    policies: list[tuple[Lineage, str]]
    batches: list[Link]
    problems: list[str]
