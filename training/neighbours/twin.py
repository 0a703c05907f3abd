"""What every kind makes: one text with a line in two versions, and a question that each version answers its own way."""

from collections.abc import Sequence
from dataclasses import dataclass

from ctxagent.store.pair import Provenance, Split


@dataclass(frozen=True)
class Origin:
    provenance: Provenance
    split: Split
    evaluation: bool = False


@dataclass(frozen=True)
class Twin:
    """`lines[decisive]` is either of `versions`, and each makes its own one of `answers` true.

    `needed` are the other lines without which the question cannot be answered.
    """

    origin: Origin
    lines: Sequence[str]
    decisive: int
    versions: tuple[str, str]
    query: str
    answers: tuple[str, str]
    needed: Sequence[int] = ()
