"""What a judge said. `docs/guides/judge.md` describes these records."""

import json
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from ctxagent.common.errors import InputError
from ctxagent.common.files import AppendLog
from ctxagent.store.trajectory import Record, Usage

Form = Literal["pointwise", "pairwise", "ranking", "scalar"]

CACHE_NAME = "readings.jsonl"


class Reading(Record):
    """What a model gave for one prompt: `text`, or a scalar model's `value`. `left_out` counts characters cut."""

    text: str = ""
    value: float | None = None
    cut_short: bool = False
    left_out: int = 0
    usage: Usage = Usage()


class Opinion(Record):
    """One question to the judge. `shown` are the candidates' indexes as A, B, ..., and `order` those, best first.

    `text` is what the judge wrote, or why it failed.
    """

    shown: list[int]
    outcome: Literal["parsed", "unparsed", "failed"]
    score: float | None = None
    order: list[int] | None = None
    text: str = ""
    left_out: int = 0
    usage: Usage = Usage()


class Judgement(Record):
    """`scores` and `explanations` have one entry for each candidate. Higher is better, and None is no verdict.

    A score is from 0 to 10 (`pointwise`), the share of comparisons won (`pairwise`, `ranking`), or unbounded.
    `unparsed`, `failed` and `cut` count opinions, and `problem` tells of them in a sentence.
    """

    version: Literal[1] = 1
    model: str
    form: Form
    scores: list[float | None]
    explanations: list[str]
    opinions: list[Opinion]
    unparsed: int
    failed: int
    cut: int
    problem: str
    usage: Usage

    @property
    def order(self) -> list[int]:
        """The candidates that have a score, best first. Equal ones keep their places."""
        scores = {index: score for index, score in enumerate(self.scores) if score is not None}
        return sorted(scores, key=lambda index: -scores[index])

    @property
    def best(self) -> list[int]:
        """All that share the top score. Empty if the judge gave no verdict."""
        order = self.order
        return [index for index in order if self.scores[index] == self.scores[order[0]]]


class _Line(Record):
    version: Literal[1] = 1
    key: str
    reading: Reading


class ReadingCache:
    """Keeps each of a model's answers as it arrives, so that none is paid for twice."""

    def __init__(self, path: Path) -> None:
        self._log = AppendLog(path)
        try:
            lines = [_Line.model_validate(fields) for _, fields in self._log.read()]
        except ValidationError:
            raise InputError(f"{path} is no cache that this release reads. Choose another --out.") from None
        self.known = {line.key: line.reading for line in lines}

    def add(self, key: str, reading: Reading) -> None:
        self.known[key] = reading
        self._log.append(json.dumps(_Line(key=key, reading=reading).model_dump()))
