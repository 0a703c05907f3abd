"""Telling the user what is happening, and telling threads of a signal."""

import threading
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    """A line for the user. A `transient` one only says what is happening now."""

    text: str
    transient: bool = False


Notify = Callable[[Notice], None]

interrupted = threading.Event()
"""Set at a signal. Cancelling a task does not wake the thread that it waits for."""


def ignore(event: object) -> None:
    """The listener of a caller who wants none."""
