"""The record of a best-of-N run, and where its attempts lie. `docs/guides/best-of.md` describes both."""

from pathlib import Path
from typing import Literal

from ctxagent.store.records import read_record, write_record
from ctxagent.store.trajectory import Record, Status, StopReason, Usage

BEST_OF_NAME = "best-of.json"

Ground = Literal[
    "no_patch", "only_fix", "regressions", "proofs", "judge", "agreement", "tests_kept", "order", "interrupted"
]
"""What set the winner apart from the last of its rivals."""


class Entry(Record):
    """One attempt. Attempts whose fixes are the same share a `fix`: the number of the one that stands for them all.

    `fix` is None for an attempt that does not compete. `passes`, `fails` and `not_run` list the attempts whose proofs
    this fix faced. `cuts_tests` marks a patch that removes or rewrites lines of the project's tests, and `breaks`
    one with a regression or a failing check.
    """

    attempt: int
    status: Status
    stop_reason: StopReason
    steps: int
    usage: Usage
    error: str | None = None
    fix: int | None = None
    passes: list[int] = []
    fails: list[int] = []
    not_run: list[int] = []
    cuts_tests: bool = False
    breaks: bool = False


class Ruling(Record):
    """What the judge made of the fixes, by their numbers. Higher `scores` are better, and none means no verdict.

    `problem` tells of questions that failed, could not be parsed or were cut. `settings` is a digest of the judge's,
    so that another judge is asked again.
    """

    model: str
    settings: str
    scores: dict[int, float] = {}
    explanations: dict[int, str] = {}
    problem: str | None = None
    usage: Usage = Usage()


class BestOfRecord(Record):
    """It is first written with `size` alone, so that a run which was killed can be resumed."""

    version: Literal[1] = 1
    size: int
    entries: list[Entry] = []
    judge: Ruling | None = None
    winner: int | None = None
    decided_by: Ground | None = None
    reason: str = ""
    seconds: float = 0

    @property
    def usage(self) -> Usage:
        return sum((entry.usage for entry in self.entries), self.judge.usage if self.judge else Usage())


def attempt_folder(run: Path, number: int) -> Path:
    return run / f"attempt-{number}"


def read_best_of(run: Path) -> BestOfRecord | None:
    """Read a run's best-of record. None for a run of one attempt."""
    return read_record(BestOfRecord, run / BEST_OF_NAME) if run.is_dir() else None


def write_best_of(run: Path, best_of: BestOfRecord) -> None:
    write_record(run / BEST_OF_NAME, best_of)
