"""What a run reports while it goes."""

from collections.abc import Callable
from dataclasses import dataclass

from ctxagent.store.trajectory import Fold, Step


@dataclass(frozen=True)
class Notice:
    """A line for the user. A `transient` one only says what is happening now."""

    text: str
    transient: bool = False


Event = Notice | Step | Fold
Listener = Callable[[Event], None]


def ignore(event: object) -> None:
    """The listener of a caller who wants none."""
