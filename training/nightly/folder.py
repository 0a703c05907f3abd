"""Where a night keeps its data and its work."""

from pathlib import Path
from typing import Literal

from ctxagent.common.records import updated
from ctxagent.store.night import nightly_root
from ctxagent.store.pair import Split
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
    """Later nights replay `data`. `work` is of use only to this one."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.root = nightly_root() / "nights" / f"{number:05}"
        self.data, self.work = self.root / "data", self.root / "work"
        self.runs, self.rollouts = self.data / "runs", self.data / "rollouts"
        self.index, self.pairs = self.data / "index.json", self.data / "pairs.jsonl"
        self.imitation, self.training = self.work / "imitation", self.work / "training"
        self.candidate, self.evaluation = self.work / "candidate", self.work / "evaluation"

    def earlier(self) -> list["NightFolder"]:
        return [NightFolder(number) for number in range(1, self.number)]

    def memo(self) -> Memo:
        return read_record(Memo, self.root / "memo.json") or Memo()

    def note(self, **fields: object) -> None:
        write_record(self.root / "memo.json", updated(self.memo(), **fields), spare=True)


def task_file(splits: list[Split]) -> Path:
    return nightly_root() / "tasks" / f"{'-'.join(sorted(set(splits)))}.jsonl"
