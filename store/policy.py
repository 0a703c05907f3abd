"""The records of the policy registry."""

import re
from datetime import datetime
from typing import Any, Literal

from ctxagent.store.config import ActionForm
from ctxagent.store.trajectory import Record

SERVED_NAME = re.compile(r"ctxagent-v\d+-(?P<time>\d{8}T\d{6}Z)(-(?P<actions>tools|auto))?")

Measure = Literal["held_out", "general", "since_start", "grounding", "probe"]
PromotionCause = Literal["night", "promote", "rollback", "damage"]


class Score(Record):
    """A mean over `items`, with its 95% interval."""

    value: float
    interval: tuple[float, float]
    items: int


class Lineage(Record):
    """Where one version came from. A version never changes, and `files` holds the SHA-256 of each of its files.

    The kind `start` is a base version, which was there before any night. `root` names this version's base version.
    """

    version: Literal[1] = 1
    id: str = ""
    kind: Literal["start", "trained", "given"]
    created_at: datetime
    base: str
    source: str = ""
    root: str | None = None
    parent: str | None = None
    night: int | None = None
    code: str = ""
    seed: int | None = None
    recipe: dict[str, Any] = {}
    data: dict[str, Any] = {}
    scores: dict[Measure, Score] = {}
    files: dict[str, str] = {}


class Promotion(Record):
    """One change of the served policy. The last of `line` is served, and a rollback goes to the one before it.

    `actions` is the policy's form of actions.
    """

    line: list[str]
    at: datetime
    cause: PromotionCause
    actions: ActionForm = "text"

    @property
    def policy(self) -> str:
        return self.line[-1]

    @property
    def served_name(self) -> str:
        """The adapter's name on a server. It is new each time, since vLLM's prefix cache is keyed by it.

        It also tells the form of actions, since a client on another machine sees nothing but the name.
        """
        return f"ctxagent-{self.policy}-{self.at:%Y%m%dT%H%M%SZ}-{self.actions}".removesuffix("-text")


class Promotions(Record):
    """The file `promotions.json`.

    `server` is the vLLM that was last named with --base-url. `is_off` is set by a rollback of the base version.
    """

    version: Literal[1] = 1
    server: str | None = None
    history: list[Promotion] = []
    is_off: bool = False

    @property
    def current(self) -> Promotion | None:
        return self.history[-1] if self.history and not self.is_off else None

    def in_service(self, now: datetime, retire_after: float) -> list[Promotion]:
        """List the latest promotion and those that a run may still be using, the newest first."""
        replaced = zip(self.history, self.history[1:], strict=False)
        recent = [old for old, new in replaced if (now - new.at).total_seconds() < retire_after]
        return [*recent, *self.history[-1:]][::-1]
