"""Where a night keeps its data and its work."""

from typing import Literal

from ctxagent.common.records import updated
from ctxagent.store.night import nightly_root
from ctxagent.store.records import read_record, write_record
from ctxagent.store.trajectory import Record


class Memo(Record):
    """What later nights need to know of this one. It outlives the night's data.

    `seen` names the runs that were looked at, and `solved` holds each task's resolved and graded attempts.
    """

    version: Literal[1] = 1
    seen: list[str] = []
    imitated: list[str] = []
    solved: dict[str, tuple[int, int]] = {}


class NightFolder:
    """The paths of one night. Later nights replay its `data`, while its `work` is of use to itself alone."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.root = nightly_root() / "nights" / f"{number:05}"
        self.data, self.work = self.root / "data", self.root / "work"
        self.runs, self.rollouts = self.data / "runs", self.data / "rollouts"
        self.index, self.pairs = self.data / "index.json", self.data / "pairs.jsonl"
        self.teacher, self.evidence_pairs = self.data / "teacher", self.data / "evidence-pairs.jsonl"
        self.chosen, self.imitation = self.work / "chosen", self.work / "imitation"
        self.training, self.candidate = self.work / "training", self.work / "candidate"
        self.training_tasks, self.training_pairs = (
            self.work / "training-tasks.jsonl",
            self.work / "training-pairs.jsonl",
        )
        self.evaluation = self.work / "evaluation"

    def earlier(self) -> list["NightFolder"]:
        """List the nights before this one, the oldest first."""
        return [NightFolder(number) for number in range(1, self.number)]

    def so_far(self) -> list["NightFolder"]:
        """List the earlier nights, and then this one."""
        return [*self.earlier(), self]

    def memo(self) -> Memo:
        return read_record(Memo, self.root / "memo.json") or Memo()

    def update_memo(self, **fields: object) -> None:
        write_record(self.root / "memo.json", updated(self.memo(), **fields), spare=True)
