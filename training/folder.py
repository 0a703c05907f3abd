"""A training run's folder. The command and the training processes talk through it."""

import contextlib
from pathlib import Path
from typing import Any, get_args

from ctxagent.common.errors import InputError
from ctxagent.common.files import write_atomically
from ctxagent.store.config_sources import validated
from ctxagent.store.resumed_settings import first_difference
from ctxagent.store.training import INFO_NAME, Stage, TrainingInfo, read_info
from ctxagent.training.recipe import Recipe

COMPLETE_NAME = "complete"


class TrainingFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.log = root / "train.log"
        self.rollouts = root / "rollouts"
        self.adapters = root / "checkpoints" / "served"
        self.letters_model = root / "checkpoints" / "after-letters"

    def checkpoints(self, stage: Stage) -> Path:
        return self.root / "checkpoints" / stage

    def latest_checkpoint(self) -> Path | None:
        return next(filter(None, map(self.last_checkpoint, reversed(get_args(Stage)))), None)

    def way_back(self) -> str:
        """What a user who was stopped needs to know."""
        if checkpoint := self.latest_checkpoint():
            return (
                f"The last good checkpoint is {checkpoint}. The same command, with --out {self.root}, goes on from it. "
                "To change what is learnt or `train.max_tokens`, give it as --model to a new run."
            )
        return "There is no checkpoint yet."

    def last_checkpoint(self, stage: Stage) -> Path | None:
        """One that a kill cut short has no mark."""
        whole = [mark.parent for mark in self.checkpoints(stage).glob(f"checkpoint-*/{COMPLETE_NAME}")]
        return max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)

    def check(self, info: TrainingInfo, kind: type[Any] = Recipe) -> TrainingInfo | None:
        """The run that is already here, if `info` is that same run. `kind` is the class of its recipe."""
        earlier = read_info(self.root)
        if earlier is None:
            if any((self.root / name).exists() for name in ("config.json", "adapter_config.json", "README.md")):
                raise InputError(f"{self.root} holds files that training would overwrite. Choose another --out.")
            return None
        if not earlier.finished and not self.latest_checkpoint():
            return None  # It has nothing to lose.
        cure = "Pass the same options to resume it, or choose another --out."
        # Read as a recipe, so that a setting which came later has its default.
        stored = validated(kind, earlier.recipe, str(self.root / INFO_NAME)).decisive_settings()
        if difference := first_difference(stored, info.recipe):
            raise InputError(f"{self.root} holds a run with another `{difference[0]}` ({difference[1]}). {cure}")
        if earlier.data != info.data:
            raise InputError(f"{self.root} holds a run on other data. {cure}")
        return earlier

    def save(self, info: TrainingInfo) -> None:
        write_atomically(self.root / INFO_NAME, info.model_dump_json(indent=2).encode())

    def tell(self, topic: str, text: str) -> None:
        with contextlib.suppress(OSError):  # A full disk is reported by whatever matters more.
            write_atomically(self.root / f".{topic}", text.encode())

    def hear(self, topic: str) -> str:
        try:
            return (self.root / f".{topic}").read_text()
        except FileNotFoundError:
            return ""

    def forget(self, *topics: str) -> None:
        for topic in topics:
            (self.root / f".{topic}").unlink(missing_ok=True)
