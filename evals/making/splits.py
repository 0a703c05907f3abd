"""Which split a function's tasks go to. Changing anything here moves held-out tasks into training."""

import hashlib
from collections.abc import Iterable

from ctxagent.store.pair import Split

SPLITS: tuple[Split, ...] = ("train", "dev", "test")


def split_of(function: str) -> Split:
    """Of `path::qualified.name` only the name counts, so a function keeps its split when it moves to another file."""
    path, _, name = function.rpartition("::")
    share = int.from_bytes(hashlib.sha256(ascii(name or path).encode()).digest()[:8]) % 100
    return "train" if share < 70 else "dev" if share < 85 else "test"


def most_held_out(functions: Iterable[str]) -> str:
    """A fix of several functions is trained on only if all of them are."""
    return max(functions, key=lambda function: SPLITS.index(split_of(function)))
