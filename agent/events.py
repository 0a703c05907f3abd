"""What a run reports while it goes."""

from collections.abc import Callable
from dataclasses import dataclass

from ctxagent.common.events import Notice
from ctxagent.store.trajectory import Fold, Step


@dataclass(frozen=True)
class FromAttempt:
    """An event of one of the attempts of a best-of-N run, which count from 1."""

    attempt: int
    event: "Event"


Event = Notice | Step | Fold | FromAttempt
Listener = Callable[[Event], None]
