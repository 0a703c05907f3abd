"""What the stages of a night share: its settings, its record, its folder and its clock."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ctxagent.agent.events import Listener
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.store.night import Night, Stage
from ctxagent.store.registry import Registry
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.host import Host
from ctxagent.training.nightly.settings import NightSettings

# The share of the time budget by which each stage must have ended. What one leaves over goes to the next.
DEADLINES: dict[Stage, float] = {"tasks": 0.2, "rollouts": 0.3, "train": 0.6, "evaluate": 1}


class Skip(Exception):
    """The night has nothing to train on. The message is the reason."""


@dataclass
class Tonight:
    """`given` is an adapter that takes the place of training."""

    settings: NightSettings
    record: Night
    host: Host
    listener: Listener
    given: Path | None
    began: float
    folder: NightFolder = field(init=False)

    def __post_init__(self) -> None:
        self.folder = NightFolder(self.record.number)

    @property
    def seed(self) -> int:
        return (self.settings.train.seed + 1000 * self.record.number) % 2**31

    def model(self, policy: str | None) -> str:
        """The folder of a version, or without one the model that the first night started from."""
        return str(Registry().mended(policy)) if policy else self.record.start

    def update(self, **fields: Any) -> None:
        self.record = updated(self.record, **fields)

    def count(self, **counts: int) -> None:
        self.update(counts=self.record.counts | counts)

    def note(self, text: str) -> None:
        """For the report too."""
        self.listener(Notice(text))
        self.update(notes=list(dict.fromkeys([*self.record.notes, text])))

    def status(self, text: str) -> None:
        self.listener(Notice(text, transient=True))

    @contextlib.asynccontextmanager
    async def in_time(self, stage: Stage, what: str, parts: int = 1) -> AsyncIterator[None]:
        """Ends the block once it has had one of so many `parts` of the stage's remaining time, and goes on."""
        deadline = self.began + DEADLINES[stage] * self.settings.nightly.hours * 3600
        limit = asyncio.timeout((deadline - asyncio.get_running_loop().time()) / parts)
        try:
            async with limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            self.note(f"The time budget cut {what} short.")
