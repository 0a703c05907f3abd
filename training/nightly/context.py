"""What every stage of a night is given, and the form of what it returns."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Self

from ctxagent.agent.events import Listener
from ctxagent.common.digests import digest
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.store.night import Night, Stage
from ctxagent.store.registry import Registry
from ctxagent.store.trajectory import Record
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.host import Host
from ctxagent.training.nightly.settings import NightSettings

# The share of the time budget by which each stage must have ended. What one leaves over goes to the next.
DEADLINES: dict[Stage, float] = {"tasks": 0.2, "rollouts": 0.3, "teach": 0.4, "train": 0.6, "evaluate": 1}


class SkipNight(Exception):
    """The night has nothing to train on. The message is the reason."""


class StageResult(Record):
    """What a stage hands on to later ones. It is kept in the ledger, from which a resumed night reads it back.

    A field is stored as the field of `Night` that has its name. Any other is one of `Night.counts`, unless it is None.
    """

    def added_to(self, night: Night) -> Night:
        """Return the night's record with this result in it."""
        fields = {name: value for name, value in self if name in Night.model_fields}
        counts = {name: value for name, value in self if name not in fields and value is not None}
        return updated(night, counts=night.counts | counts, **fields)

    @classmethod
    def read_from(cls, night: Night) -> Self:
        """Take the result of a finished stage back out of the night's record."""
        return cls.model_validate(night.counts | dict(night))


@dataclass(frozen=True)
class NightContext:
    """What stays the same for all stages.

    `night` is the record as this command found or began it, and names the versions to train from and compare with.
    `given` is an adapter that takes the place of training. `began` is by the event loop's clock.
    `note` shows a sentence, and keeps it for the morning report.
    """

    settings: NightSettings
    night: Night
    host: Host
    given: Path | None
    began: float
    listener: Listener
    note: Callable[[str], None]

    @property
    def folder(self) -> NightFolder:
        return NightFolder(self.night.number)

    @property
    def seed(self) -> int:
        return (self.settings.train.seed + 1000 * self.night.number) % 2**31

    def model_of(self, policy: str | None) -> str:
        """Return the folder of a version, or for None the model that the first night started from."""
        return str(Registry().verified_folder(policy)) if policy else self.night.start

    def status(self, text: str) -> None:
        """Show progress, in place of the last status."""
        self.listener(Notice(text, transient=True))

    @contextlib.asynccontextmanager
    async def time_limit(self, stage: Stage, what: str, parts: int = 1) -> AsyncIterator[None]:
        """End the block, without an error, once it has used one of `parts` equal parts of the stage's time left."""
        deadline = self.began + DEADLINES[stage] * self.settings.nightly.hours * 3600
        limit = asyncio.timeout((deadline - asyncio.get_running_loop().time()) / parts)
        try:
            async with limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            self.note(f"The time budget cut {what} short.")


@functools.cache
def code_version() -> str:
    """Return the release's number and a digest of the source, since the number alone says too little of a checkout."""
    root, packages = Path(__file__).parents[2], ("common", "store", "sandbox", "models", "agent", "evals", "training")
    files = [path for package in packages for path in sorted((root / package).rglob("*"))]
    source = b"".join(path.read_bytes() for path in files if path.suffix in (".py", ".jinja", ".sh"))
    return f"{version('ctxagent')}+{digest(source, 12)}"
