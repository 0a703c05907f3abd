"""A training run's folder. The command and the training processes talk through it."""

import contextlib
from pathlib import Path
from typing import Any, Literal, get_args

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

    def resume_hint(self) -> str:
        """Tell a user whose run was stopped how to go on."""
        if checkpoint := self.latest_checkpoint():
            return (
                f"The last good checkpoint is {checkpoint}. The same command, with --out {self.root}, goes on from it. "
                "To change what is learnt or `train.max_tokens`, give it as --model to a new run."
            )
        return "There is no checkpoint yet."

    def last_checkpoint(self, stage: Stage) -> Path | None:
        """Find the newest whole checkpoint of `stage`. One that a kill cut short has no mark."""
        whole = [mark.parent for mark in self.checkpoints(stage).glob(f"checkpoint-*/{COMPLETE_NAME}")]
        return max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)

    @property
    def is_finished(self) -> bool:
        info = read_info(self.root)
        return info is not None and info.finished

    @property
    def form(self) -> Literal["tools", "text"] | None:
        """The form of actions of the run that is here. The first release had only text, and did not record it."""
        if not (info := read_info(self.root)):
            return None
        return "tools" if info.recipe.get("model", {}).get("actions") == "tools" else "text"

    def check(self, info: TrainingInfo, kind: type[Any] = Recipe) -> TrainingInfo | None:
        """Return the run that is already here, and raise if `info` is another run. `kind` is its recipe's class."""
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
        if kind is Recipe:
            stored["model"]["actions"] = self.form
        if difference := first_difference(stored, info.recipe):
            raise InputError(f"{self.root} holds a run with another `{difference[0]}` ({difference[1]}). {cure}")
        if earlier.data != info.data:
            raise InputError(f"{self.root} holds a run on other data. {cure}")
        return earlier

    def save(self, info: TrainingInfo) -> None:
        write_atomically(self.root / INFO_NAME, info.model_dump_json(indent=2).encode())

    @property
    def status(self) -> str:
        """What the training processes are doing now, for the command to show."""
        return self._read_message("status")

    def set_status(self, text: str) -> None:
        self._write_message("status", text)

    @property
    def failure(self) -> str:
        """Why the training processes stopped, if they could say."""
        return self._read_message("failure")

    def record_failure(self, text: str) -> None:
        """Keep the first cause alone, since the other processes then fail for want of the first."""
        if not self.failure:
            self._write_message("failure", text)

    def clear_messages(self) -> None:
        for name in ("status", "failure"):
            (self.root / f".{name}").unlink(missing_ok=True)

    def _write_message(self, name: str, text: str) -> None:
        with contextlib.suppress(OSError):  # A full disk is reported by whatever matters more.
            write_atomically(self.root / f".{name}", text.encode())

    def _read_message(self, name: str) -> str:
        try:
            return (self.root / f".{name}").read_text("utf-8")
        except FileNotFoundError:
            return ""
