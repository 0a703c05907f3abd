"""The nightly ledger: one record for each night."""

from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from ctxagent.common.home import home
from ctxagent.store.policy import Measure, Promotion, Score
from ctxagent.store.records import read_record, write_record
from ctxagent.store.training import StepMetrics
from ctxagent.store.trajectory import Record

Decision = Literal["promoted", "rejected", "skipped"]
Stage = Literal["tasks", "collect", "rollouts", "teach", "mine", "train", "evaluate", "decide"]


class Comparison(Record):
    """The candidate against the incumbent on one measure.

    `difference` is the candidate's score less the incumbent's, and `at_least` is its one-sided 90% lower bound.
    The p-values are one-sided. `evidence` is the e-value of its being better, over the `attempts` that both made.
    """

    incumbent: Score
    candidate: Score
    difference: float
    interval: tuple[float, float]
    at_least: float = 0
    p_better: float
    p_worse: float
    is_worse: bool
    evidence: float | None = None
    attempts: int | None = None


class TaskChange(Record):
    """A held-out task, and the share of attempts at it that each side resolved.

    `runs` are the folders of an attempt by each that shows the difference, from the nightly folder.
    """

    task: str
    incumbent: float
    candidate: float
    runs: tuple[str, str] | None = None


class FunnelRow(Record):
    """How many runs or pairs one filter of the miner kept and dropped."""

    filter: str
    unit: str
    kept: int
    dropped: int


class Night(Record):
    """One night's record. It is saved after each stage, and has an `ended_at` once the night is over.

    `stages` holds the seconds that each finished stage took.
    `incumbent`, `parent` and `carry` name versions. None stands for the model in `start`, or for `carry`, the served
    one. `carry` is what the next night trains from, and `setbacks` counts the worse candidates in a row before it.
    `best` is the best version that is not yet promoted, and `lead` how many standard errors the candidate was ahead of
    the one before. If that one was measured again, it is the `challenger`.
    """

    version: Literal[1] = 1
    number: int
    started_at: datetime
    ended_at: datetime | None = None
    settings: dict[str, Any]
    repos: list[str]
    start: str
    on_vllm: bool = False
    stages: dict[Stage, float] = {}
    failures: list[str] = []
    notes: list[str] = []
    counts: dict[str, int] = {}
    funnel: list[FunnelRow] = []
    mix: dict[str, float] = {}
    kinds: dict[str, tuple[int, int]] = {}
    """The rollouts that were resolved and that were graded, for each kind of task."""
    audits: dict[str, dict[str, float]] = {}
    """Each predictor's accuracy, on the pairs that were `mined` and on those that were `trained` on."""
    curves: list[StepMetrics] = []
    teacher_cost: float | None = None

    served_before: Promotion | None = None
    incumbent: str | None = None
    parent: str | None = None
    candidate_files: dict[str, str] = {}
    comparisons: dict[Measure, Comparison] = {}
    changes: list[TaskChange] = []
    threshold: float | None = None
    detectable_gain: float | None = None
    lead: float | None = None
    challenger: str | None = None
    challenger_comparisons: dict[Measure, Comparison] = {}
    recent_fixes: dict[str, Score] = {}

    decision: Decision | None = None
    reason: str = ""
    candidate: str | None = None
    served_after: Promotion | None = None
    carry: str | None = None
    best: str | None = None
    setbacks: int = 0


def nightly_root() -> Path:
    return home() / "nightly"


def read_ledger() -> list[Night]:
    """Read every night's record, the oldest first."""
    paths = sorted(nightly_root().glob("ledger/[0-9]*.json"))
    return sorted(filter(None, (read_record(Night, path) for path in paths)), key=lambda night: night.number)


def save_night(night: Night) -> None:
    write_record(nightly_root() / "ledger" / f"{night.number:05}.json", night, spare=True)
