"""What each filter was given, and what it dropped."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Unit = Literal["runs", "images", "couples"]
"""What a filter counts. Reports say "couples" for mirrored pairs and for the candidates for them."""

Progress = Callable[[str, int, int | None], None]
"""Called with the stage, how much of it is done, and its size if that is known."""


class Filter(NamedTuple):
    """One test that candidates must pass. `cure` is what to do if it drops all that it is given."""

    name: str
    unit: Unit
    cure: str


WITHIN_COUNT = Filter("within --count", "couples", "Raise --count.")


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
        """Name the first filter that let nothing through, and its cure."""
        step = next((step for step, (kept, _) in self.counts.items() if not kept), None)
        return f"Nothing passed `{step.name}`. {step.cure}" if step else ""
