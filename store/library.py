"""All that `ctxagent view` browses, as the viewer is handed it. These records are never stored."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from ctxagent.store.night import Night
from ctxagent.store.pair import Pair
from ctxagent.store.policy import Lineage, Score
from ctxagent.store.run_view import RunRow, RunView
from ctxagent.store.training import StepMetrics
from ctxagent.store.trajectory import Image

Kind = Literal["runs", "batches", "pairs", "training", "nightly"]


@dataclass(frozen=True)
class Item:
    key: str
    name: str


@dataclass(frozen=True)
class BatchView:
    """`rate` is the share of graded tasks that were resolved."""

    item: Item
    model: str
    harness: str
    rows: list[RunRow]
    rate: Score | None
    problem: str = ""


@dataclass(frozen=True)
class Couple:
    """Pairs with the same two contexts. `images` are the first one's supporting image and near miss."""

    number: int
    pairs: list[Pair]
    images: tuple[Image, Image] | None = None
    problem: str = ""


@dataclass(frozen=True)
class PairsView:
    """One of the `pages` of the `matching` couples. `kinds` and `splits` count the couples of the whole file."""

    item: Item
    couples: list[Couple]
    matching: int
    pages: int
    kinds: dict[str, int]
    splits: dict[str, int]
    problems: list[str]


@dataclass(frozen=True)
class TrainingView:
    """`settings` are the recipe's, by their dotted names."""

    item: Item
    state: Literal["finished", "unfinished", "damaged"] = "unfinished"
    settings: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    steps: list[StepMetrics] = field(default_factory=list)
    batches: list[Item] = field(default_factory=list)
    problem: str = ""


@dataclass(frozen=True)
class NightlyView:
    """`policies` pairs each version with its state: `served`, `pruned` or nothing."""

    item: Item
    nights: list[Night]
    policies: list[tuple[Lineage, str]]
    batches: list[Item]
    problems: list[str]


class Library(Protocol):
    """A key stands for something that a list has named. Any other raises UnknownKey, so no request names a path."""

    def scan(self) -> None:
        """Look for what has been written since."""

    def items(self, kind: Kind) -> list[Item]: ...

    def unread(self) -> list[tuple[str, str]]:
        """The files that gave nothing, and why."""

    def runs(self) -> list[RunRow]: ...

    def run(self, key: str) -> RunView: ...

    def batch(self, key: str) -> BatchView: ...

    def pairs(self, key: str, page: int, kind: str = "", split: str = "") -> PairsView: ...

    def training(self, key: str) -> TrainingView: ...

    def nightly(self, key: str) -> NightlyView: ...


class UnknownKey(LookupError):
    pass
