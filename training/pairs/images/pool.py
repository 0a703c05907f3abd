"""From two images, each with its own question and answer, to pairs."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ctxagent.evals.importing.record import Skipped
from ctxagent.evals.probe.question import LETTERS
from ctxagent.evals.probe.visual_questions import read_visual_questions
from ctxagent.evals.tasks.splits import SPLITS
from ctxagent.store.images import file_digest
from ctxagent.store.pair import ImagePair, Pair, Provenance, Split, VisualQuestion
from ctxagent.training.pairs.funnel import Filter, Funnel
from ctxagent.training.pairs.runs.mine import Progress


@dataclass
class ImagePairs:
    """What a route has made, before any verifier."""

    made: list[list[Pair]] = field(default_factory=list)
    funnel: Funnel = field(default_factory=Funnel)
    skipped: list[Skipped] = field(default_factory=list)
    progress: Progress = lambda stage, done, total: None

    def couples(self) -> Iterator[list[Pair]]:
        for done, couple in enumerate(self.made):
            self.progress("Checking and writing", done, len(self.made))
            yield couple


class ImageContext(NamedTuple):
    """`task` names what must stay in one split, such as the chart that both images were drawn from."""

    image: Path
    question: str
    answer: str
    place: str
    task: str


def mirrored(first: ImageContext, second: ImageContext, **shared: Any) -> list[Pair]:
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


READ = Filter("read", "images", "No row has one image, a question and an answer.")
DECODED = Filter("can be decoded", "images", "Each image is damaged, or past the limits.")

_NUMBER_WORDS = (
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
)


@dataclass(slots=True)
class PooledImage:
    digest: str
    source: str
    questions: list[VisualQuestion]

    @property
    def image(self) -> Path:
        return Path(self.questions[0].image)

    @property
    def split(self) -> Split | None:
        """The most held out of those that its questions name."""
        return max(filter(None, (each.split for each in self.questions)), key=SPLITS.index, default=None)

    @property
    def evaluation(self) -> bool:
        return any(each.evaluation for each in self.questions)

    def side(self, question: VisualQuestion) -> ImageContext:
        return ImageContext(
            self.image, question.question, question.answer, f"{self.source}, {question.id}", self.digest
        )


def read_pool(sources: Sequence[str], found: ImagePairs, progress: Progress) -> list[PooledImage]:
    entries: dict[str, PooledImage] = {}
    found.funnel.add(READ)
    for source in sources:
        left_out: Counter[str] = Counter()
        for question in read_visual_questions(source, left_out):
            digest = file_digest(question.image)
            if digest in entries:
                entries[digest].questions.append(question)
                continue
            entries[digest] = PooledImage(digest, source, [question])
            found.funnel.add(READ, kept=1)
            if len(entries) % 100 == 0:
                progress("Reading", len(entries), None)
        found.skipped += [Skipped(f"rows of {source}", f"{count:,} {reason}") for reason, count in left_out.items()]
    return list(entries.values())


def meanings(question: VisualQuestion) -> set[str]:
    """Its right answers, spelt plainly. A choice counts by its text, since its letter says nothing."""
    is_letter = re.fullmatch("[A-Z]", question.answer)
    choice = is_letter and re.search(rf"(?m)^\(?{question.answer}[.):] (.+)", question.question)
    return set(map(plain, (question.also or (choice[1],)) if choice else (question.answer, *question.also)))


def plain(answer: str) -> str:
    text = " ".join(answer.casefold().split()).rstrip(".")
    text = str(_NUMBER_WORDS.index(text)) if text in _NUMBER_WORDS else text
    if re.fullmatch(r"[$€£]?-?(\d[\d,]*(\.\d+)?|\.\d+) ?%?", text):
        return repr(float(re.sub(r"[^\d.-]", "", text)))
    return re.sub(r"^(an?|the) ", "", text)
