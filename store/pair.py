"""A contrastive pair, one to a line of a pairs file. `docs/pairs.md` describes it."""

from typing import Literal

from ctxagent.store.trajectory import Record

Split = Literal["train", "dev", "test"]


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
