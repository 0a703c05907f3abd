"""A contrastive pair, one to a line of a pairs file. `docs/reference/formats.md` describes it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Literal, Self, TypeVar

from ctxagent.common.records import updated
from ctxagent.store.trajectory import Record

Split = Literal["train", "dev", "test"]
Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels of the upright image. The last two are just outside."""


class Provenance(Record):
    """Where one side came from. `run` is a digest of the trajectory, and empty for a side made from a repository."""

    place: str = ""
    repo: str = ""
    task: str = ""
    run: str = ""


class Pair(Record):
    """`supporting` is the context that leads from `query` to `answer`, and `near_miss` a similar one that does not.

    `evaluation` marks a pair that draws on an evaluation set, which training refuses unless forced.
    `position` is the place of `supporting` for a reader that needs a fixed order. `verdict` is a verifier's or a
    reviewer's word on the pair.
    """

    version: Literal[1] = 1
    id: str = ""
    kind: str = "trajectory"
    query: str
    answer: str
    supporting: str
    near_miss: str
    supporting_from: Provenance = Provenance()
    near_miss_from: Provenance = Provenance()
    split: Split = "train"
    evaluation: bool = False
    position: Literal["A", "B"] | None = None
    verdict: str = ""


class ImagePair(Pair):
    """`supporting` and `near_miss` name image files: from the pairs file's folder in the file, and in full once read.

    `region` holds all that differs between the two, where that is known. `similarity` is that of their embeddings.
    """

    medium: Literal["image"] = "image"
    kind: str = "image"
    region: Box | None = None
    similarity: float | None = None

    def with_paths(self, change: Callable[[str], object]) -> Self:
        return updated(self, **{side: str(change(getattr(self, side))) for side in ("supporting", "near_miss")})


P = TypeVar("P", bound=Pair)


def couples_of(pairs: Iterable[P]) -> Iterator[list[P]]:
    """Neighbours in a file that have the same two contexts."""
    return (list(couple) for _, couple in groupby(pairs, lambda pair: {pair.supporting, pair.near_miss}))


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
