"""Keeping what a run finds: tasks in their file, and rejections where the next run will see them."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ctxagent.agent.events import Listener, Notice
from ctxagent.evals.making.bench import Rejection, Verdict
from ctxagent.evals.making.issue_writer import IssueWriter
from ctxagent.evals.making.task_file import TaskFile


@dataclass
class Tally:
    """`memo` lists the ids that were rejected on this tree, in this environment."""

    file: TaskFile
    repo: str
    count: int
    memo: Path
    writer: IssueWriter | None
    listener: Listener
    made: int = 0
    rejected: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._earlier = len(self.file.origins(self.repo))
        self._tried = set(self.memo.read_text().split()) if self.memo.exists() else set()

    @property
    def is_full(self) -> bool:
        return self._earlier + self.made >= self.count

    def is_new(self, instance_id: str) -> bool:
        return instance_id not in self.file.ids and instance_id not in self._tried

    async def add(self, verdict: Verdict) -> None:
        if isinstance(verdict, Rejection):
            self.rejected[verdict.reason] += 1
            self._tried.add(verdict.instance_id)
            self.memo.parent.mkdir(parents=True, exist_ok=True)
            with self.memo.open("a") as memo:
                memo.write(verdict.instance_id + "\n")
        elif self.is_new(verdict.instance_id) and not self.is_full:
            self.file.append(await self.writer.rewritten(verdict) if self.writer else verdict)
            self.made += 1
        progress = f"{self._earlier + self.made} of {self.count} tasks, {self.rejected.total()} candidates rejected"
        self.listener(Notice(progress, transient=True))
