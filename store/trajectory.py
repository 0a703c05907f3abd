"""The records of a run, one to a line of `trajectory.jsonl`. `docs/reference/formats.md` describes them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ctxagent.store.config import EvidenceMode, PatchKind

FORMAT_VERSION = 3
"""The newest format. Only later rounds are written in it: an older release would miss the patch they begin with."""
FIRST_ROUND_VERSION = 2

Status = Literal["proven", "checked", "unproven", "no_patch", "error"]
StopReason = Literal["submitted", "steps", "tokens", "cost", "time", "window", "repeating", "interrupted", "error"]
RefusalCode = Literal[
    "no_evidence", "unknown_source", "quote_not_found", "stale", "self_made", "unseen_target", "bad_proof"
]
FileRole = Literal["patch", "scratch"]
LeftOutCode = Literal["too_large", "too_many", "binary", "ignored", "backup", "scratch"]
FailureKind = Literal["assertion", "error", "missing_name", "timeout"]
HunkRole = Literal["fix", "test", "settings"]
Support = Literal["needed", "not_exercised", "untried", "test", "settings"]
CheckResult = Literal["passed", "partial", "already_failing", "failed", "unknown"]
Region = tuple[float, float, float, float]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Usage(Record):
    """`prompt_tokens` includes those read from and written to the cache. `cost` is in US dollars."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    completion_tokens: int = 0
    cost: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            prompt_tokens=self.prompt_tokens + other.prompt_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            completion_tokens=self.completion_tokens + other.completion_tokens,
            cost=other.cost if self.cost is None else self.cost + (other.cost or 0),
        )


class ToolCall(Record):
    """A call as the model wrote it: `arguments` is meant to be JSON, and may not be."""

    id: str
    name: str
    arguments: str


class Tokens(Record):
    """The prompt was the first `offset` ids of the last turn's prompt and sample, then `context`.

    An offset of 0 starts a new segment.
    """

    offset: int
    context: list[int]
    sampled: list[int]
    logprobs: list[float]


class Turn(Record):
    """One answer of the model. It is `garbled` if the server could not read its call, and so passed nothing on."""

    text: str = ""
    calls: list[ToolCall] = []
    form: Literal["tools", "text"] = "tools"
    native: dict[str, Any] | None = None
    tokens: Tokens | None = None
    cut_short: bool = False
    garbled: bool = False
    usage: Usage = Usage()
    seconds: float = 0


class Image(Record):
    """The pixels that a model is shown. `scaled_from` is the size of the upright file, if that was larger."""

    media_type: str
    base64: str
    width: int
    height: int
    name: str = ""
    scaled_from: tuple[int, int] | None = None


class Citation(Record):
    source: str
    quote: str | None = None
    region: Region | None = None


class CheckedCitation(Citation):
    """A valid region has its `crop`, and its place `in_file` if the image was scaled before it was shown."""

    verdict: RefusalCode | Literal["valid"]
    crop: Image | None = None
    in_file: Region | None = None


class Finding(Record):
    code: RefusalCode
    message: str


class Splice(Record):
    """From the 0-based line `start` of the file before, `removed` became `added`. Lines keep their ends."""

    start: int
    removed: list[str]
    added: list[str]


class FileChange(Record):
    """`mode` is git's, in octal, and None for a deletion. `splices` is None where the content was not kept.

    A file that was moved or copied has no splices, and is a `copy_of` a path in the repository as the run found it.
    `left_out` says why a scratch file in the repository is not in the patch.
    A change is `rewritten` if the gate let it touch lines that the model had not seen whole.
    """

    path: str
    role: FileRole
    mode: str | None
    splices: list[Splice] | None
    encoding: Literal["utf-8", "latin-1"] = "utf-8"
    copy_of: str | None = None
    left_out: LeftOutCode | None = None
    rewritten: bool = False


class LeftOut(Record):
    """A file that the model made in the repository, and that is not in the patch."""

    path: str
    code: LeftOutCode
    reason: str


class ProofRun(Record):
    exit_code: int
    output: str


class Proof(Record):
    """`failure` says how the command failed without the fix, and `seed` under which order of Python's sets.

    A proof that is not `repeated` ran once on each side, as in training.
    `check_files` are files of the patch that were found to belong to the check, although their paths do not say so.
    """

    source: str
    command: str
    proven: bool
    reason: str
    before: ProofRun | None = None
    after: ProofRun | None = None
    failure: FailureKind | None = None
    seed: int = 0
    repeated: bool = False
    check_files: list[str] = []


class CheckRun(Record):
    """How a command went on one side. The counts are None where its tests cannot be told apart."""

    exit_code: int
    passed: int | None = None
    failed: int | None = None
    skipped: int | None = None


class Check(Record):
    """A command that a patch must not break. `not_run` says what was left out, and why.

    `base` is None where only the tests that did not pass with the patch were run on the base. `dropped` names the tests
    that the patch removes or skips although they would pass. `output` quotes the failures.
    An `earlier_proof` is an earlier round's. If it fails, its result is `unknown`, since the request may call for that.
    """

    kind: Literal["tests", "required", "dependencies", "earlier_proof"]
    command: str | None = None
    result: CheckResult
    base: CheckRun | None = None
    patched: CheckRun | None = None
    tests_run: int | None = None
    not_run: str | None = None
    new_failures: list[str] = []
    old_failures: list[str] = []
    flaky: list[str] = []
    dropped: list[str] = []
    output: str = ""

    @property
    def is_broken_proof(self) -> bool:
        return self.kind == "earlier_proof" and self.result != "passed"


class HunkSupport(Record):
    """What stands behind the change at `line` (1-based) of the patched file. Line 0 stands for the whole file."""

    path: str
    line: int
    support: Support


class PatchVerdict(Record):
    """What was established about a patch, beside its proof. Without `checks`, it was not checked for regressions."""

    regressions: list[str] = []
    changed_tests: list[str] = []
    checks: list[Check] = []
    hunks: list[HunkSupport] = []

    @property
    def breaks_something(self) -> bool:
        return bool(self.regressions) or any(check.result == "failed" for check in self.checks)


class Reply(Record):
    """The answer to one tool call. `text` is all that the model was shown; `text[start:end]` of `output` is citable."""

    id: str
    call_id: str
    tool: str
    text: str
    output: tuple[int, int] = (0, 0)
    command: str | None = None
    path: str | None = None
    exit_code: int | None = None
    timeout: float | None = None
    """The seconds that a `bash` call asked for. It was given no more than the settings allow."""
    image: Image | None = None
    image_left_out: bool = False
    citations: list[CheckedCitation] = []
    findings: list[Finding] = []
    changes: list[FileChange] = []
    undone: bool = False
    instructions: list[str] = []
    """The nested files of instructions that `text` quotes."""
    summary: str | None = None
    proof: Proof | None = None
    verdict: PatchVerdict | None = None
    final: bool = False
    seconds: float = 0

    @property
    def shown_output(self) -> str:
        return self.text[self.output[0] : self.output[1]]


class Step(Record):
    """A turn with the replies to its calls. `note` is a message from the loop that follows them."""

    type: Literal["step"] = "step"
    number: int
    turn: Turn
    replies: list[Reply]
    note: str | None = None


class Fold(Record):
    """From here on the model no longer sees the replies `folded`, nor the steps numbered `dropped`."""

    type: Literal["fold"] = "fold"
    folded: list[str]
    dropped: list[int]


class HistoryShown(Record):
    """The model could see the ancestors of the run's commit with these `tags`, down to the `shallow` commits if any."""

    tags: list[str] = []
    shallow: list[str] = []


class HunkEvidence(Record):
    """The call that changed the patched file at `line` (1-based), and what it cited.

    A call or source of an earlier round has that round before its id, as in `round1.o3`. The issue has none.
    """

    path: str
    line: int
    reply: str
    citations: list[CheckedCitation]


class EarlierRound(Record):
    """A run that was revised. `run` is its id, and `folder` is where it lay then.

    The later run keeps a copy of it in the sub-folder `round-NUMBER`.
    """

    number: int
    run: str
    folder: str
    request: str | None
    status: Status
    summary: str | None


class ReviewThread(Record):
    """An open thread. `comment` is the id of its first comment, and `text` is its part of the request.

    The `line` of an `outdated` thread is one of an older commit. A thread is `answered` if ctxagent wrote in it last.
    """

    comment: int
    url: str
    path: str
    line: int | None
    outdated: bool
    answered: bool
    text: str


class PullRequest(Record):
    """The pull request that a patch belongs to, with the commit that its branch was last known to be at."""

    version: Literal[1] = 1
    url: str
    head: str = Field(pattern=r"^[0-9a-f]{40,64}$")


class EarlierProof(Record):
    """An earlier round's proof, with its `scratch` as it then was. `held` says whether it passed in the last round."""

    command: str
    scratch: list[FileChange] = []
    held: bool = True


class Revision(Record):
    """What a later round goes on from. `request` is cited as `request`.

    `changes` turn the base into the files that the round began with: the patch so far, and the latest scratch of the
    `proofs`. `evidence` stands behind that patch. If the first round was a pull request, `origin` names it and the
    commit that was read, and `earlier` begins with round 2.
    """

    number: int
    request: str
    earlier: list[EarlierRound] = []
    origin: PullRequest | None = None
    threads: list[ReviewThread] = []
    changes: list[FileChange]
    evidence: list[HunkEvidence] = []
    proofs: list[EarlierProof] = []


class Start(Record):
    """`commit` and `tree` name the base, which is the same in every round of a run."""

    type: Literal["start"] = "start"
    version: int = FIRST_ROUND_VERSION
    ctxagent: str
    started_at: str
    repo: str
    commit: str | None
    tree: str
    issue: str
    issue_url: str | None = None
    images: list[Image] = []
    missing_images: list[str] = []
    history: HistoryShown | None = None
    revision: Revision | None = None


class Briefing(Record):
    """Who works on the issue from here on, and what they were told. A resumed run adds another.

    `spent` is the usage until then, that of earlier `tries` included. `output_limit` is the most characters of output
    in a reply. A briefing without one is from the release that wrote format 1, whose tools and prompts were others.
    """

    type: Literal["briefing"] = "briefing"
    model: str
    policy: str
    sandbox: str
    evidence: EvidenceMode
    system_prompt: str
    task_prompt: str
    config: dict[str, Any]
    tries: int = 1
    spent: Usage | None = None
    output_limit: int | None = None


class Interdiff(Record):
    """Describes `interdiff.diff`, which holds what a round changed in the patch that it began with."""

    sha256: str
    evidence: list[HunkEvidence]


class End(PatchVerdict):
    """`usage` and `seconds` include the earlier `tries`, whose trajectories lie in sub-folders.

    `images_left_out` names those that could not be fetched, or that the model could not be shown.
    """

    type: Literal["end"] = "end"
    status: Status
    kind: PatchKind = "fix"
    stop_reason: StopReason
    steps: int
    refusals: list[RefusalCode]
    summary: str | None = None
    proof: Proof | None = None
    evidence: list[HunkEvidence] = []
    usage: Usage
    seconds: float
    error: str | None = None
    tries: int = 1
    left_out: list[LeftOut] = []
    images_left_out: list[str] = []
    patch_sha256: str | None = None
    interdiff: Interdiff | None = None


Line = Annotated[Start | Briefing | Step | Fold | End, Field(discriminator="type")]
