"""A question about an image, one to a line. `docs/image-pairs.md` describes it."""

from typing import Literal

from ctxagent.store.pair import Split
from ctxagent.store.trajectory import Record


class VisualQuestion(Record):
    """`image` names a file: from the folder of the questions in their file, and in full once read.

    `also` holds other right answers. `split` is None where the source names none.
    `evaluation` marks a question of a benchmark, which training refuses unless forced.
    """

    version: Literal[1] = 1
    id: str = ""
    kind: str = "question"
    image: str
    question: str
    answer: str
    also: tuple[str, ...] = ()
    split: Split | None = None
    evaluation: bool = False

    @property
    def is_held_out(self) -> bool:
        return self.split in ("dev", "test")
