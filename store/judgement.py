"""What a judge said. `docs/judge.md` describes these records."""

import json
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from ctxagent.common.errors import InputError
from ctxagent.common.text import decode_saved_text
from ctxagent.store.trajectory import Record, Usage

Form = Literal["pointwise", "pairwise", "ranking", "scalar"]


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


CACHE_NAME = "readings.jsonl"


class _Line(Record):
    version: Literal[1] = 1
    key: str
    reading: Reading


class ReadingCache:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.known: dict[str, Reading] = {}
        text = decode_saved_text(path.read_bytes(), str(path)) if path.exists() else ""
        *whole, unfinished = text.split("\n")
        self._opening = "\n" * bool(unfinished)
        for line in [*whole, unfinished]:
            try:
                kept = _Line.model_validate(json.loads(line))
                self.known[kept.key] = kept.reading
            except ValidationError:
                raise InputError(f"{path} is no cache that this release reads. Choose another --out.") from None
            except ValueError:  # Blank, or cut short by a crash.
                pass

    def add(self, key: str, reading: Reading) -> None:
        self.known[key] = reading
        with self._path.open("a", encoding="ascii") as file:
            file.write(self._opening + json.dumps(_Line(key=key, reading=reading).model_dump()) + "\n")
        self._opening = ""
