"""From two images, each with its own question and answer, to pairs."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ctxagent.evals.importing.record import Skipped
from ctxagent.evals.selection.question import LETTERS
from ctxagent.store.image_files import file_digest
from ctxagent.store.pair import ImagePair, Pair, Provenance
from ctxagent.training.pairs.funnel import Funnel
from ctxagent.training.pairs.mine import Progress


@dataclass
class Found:
    """What a route has made, before any verifier."""

    made: list[list[Pair]] = field(default_factory=list)
    funnel: Funnel = field(default_factory=Funnel)
    skipped: list[Skipped] = field(default_factory=list)
    progress: Progress = lambda stage, done, total: None

    def couples(self) -> Iterator[list[Pair]]:
        for done, couple in enumerate(self.made):
            self.progress("Checking and writing", done, len(self.made))
            yield couple


class Side(NamedTuple):
    """`task` names what must stay in one split, such as the chart that both images were drawn from."""

    image: Path
    question: str
    answer: str
    place: str
    task: str


def mirrored(first: Side, second: Side, **shared: Any) -> list[Pair]:
    """Each image supports one pair and is the other's near miss, so no trait of an image can predict the label."""
    sides = first, second
    digests = [file_digest(side.image) for side in sides]
    origins = [Provenance(place=side.place, task=side.task, run=run) for side, run in zip(sides, digests, strict=True)]
    couple = hashlib.sha256(ascii((digests, [(side.question, side.answer) for side in sides])).encode()).digest()
    return [
        ImagePair(
            id=f"{couple.hex()[:16]}-{own + 1}",
            query=sides[own].question,
            answer=sides[own].answer,
            supporting=str(sides[own].image),
            near_miss=str(sides[1 - own].image),
            supporting_from=origins[own],
            near_miss_from=origins[1 - own],
            position=LETTERS[(own + couple[-1]) % 2],
            **shared,
        )
        for own in (0, 1)
    ]
