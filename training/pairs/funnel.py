"""What each filter was given, and what it dropped."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Unit = Literal["runs", "images", "couples"]


class Filter(NamedTuple):
    """`cure` is what to do if it drops all that it is given."""

    name: str
    unit: Unit
    cure: str


@dataclass
class Funnel:
    counts: dict[Filter, list[int]] = field(default_factory=dict)

    def add(self, step: Filter, *, kept: int = 0, dropped: int = 0) -> None:
        counts = self.counts.setdefault(step, [0, 0])
        counts[0] += kept
        counts[1] += dropped

    def passes(self, step: Filter, condition: bool) -> bool:
        self.add(step, kept=condition, dropped=not condition)
        return condition

    def keep(self, step: Filter, items: Iterable[T], test: Callable[[T], bool]) -> list[T]:
        given, kept = 0, []
        for item in items:
            given += 1
            if test(item):
                kept.append(item)
        self.add(step, kept=len(kept), dropped=given - len(kept))
        return kept

    def rows(self) -> list[dict[str, str | int]]:
        return [
            {"filter": step.name, "unit": step.unit, "kept": kept, "dropped": dropped}
            for step, (kept, dropped) in self.counts.items()
        ]

    def why_empty(self) -> str:
        """Of the first filter that let nothing through."""
        step = next((step for step, (kept, _) in self.counts.items() if not kept), None)
        return f"Nothing passed `{step.name}`. {step.cure}" if step else ""
