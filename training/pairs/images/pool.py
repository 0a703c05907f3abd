"""What the three ways to image pairs share: the pool of images with their questions, and the pairs made of them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ctxagent.evals.importing.record import Skipped
from ctxagent.evals.probe.visual_questions import read_visual_questions
from ctxagent.evals.tasks.splits import SPLITS
from ctxagent.store.images import file_digest
from ctxagent.store.pair import ImagePair, Provenance, Split, VisualQuestion
from ctxagent.training.pairs.funnel import Filter, Funnel, Progress
from ctxagent.training.pairs.mirroring import MirroredPair, PairSide, mirror

READ = Filter("read", "images", "No row has one image, a question and an answer.")
DECODED = Filter("can be decoded", "images", "Each image is damaged, or past the limits.")

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905


@dataclass
class ImagePairs:
    """The pairs that were made, before any verifier has seen them."""

    made: list[MirroredPair] = field(default_factory=list)
    funnel: Funnel = field(default_factory=Funnel)
    skipped: list[Skipped] = field(default_factory=list)
    progress: Progress = lambda stage, done, total: None

    def mirrored_pairs(self) -> Iterator[MirroredPair]:
        for done, mirrored in enumerate(self.made):
            self.progress("Checking and writing", done, len(self.made))
            yield mirrored


class ImageContext(NamedTuple):
    """An image with its question. `task` names what must stay in one split, such as the chart that it shows."""

    image: Path
    question: str
    answer: str
    place: str
    task: str


def mirror_images(first: ImageContext, second: ImageContext, **shared: Any) -> MirroredPair:
    """Make the mirrored pair of two images. An image counts by its bytes, whatever its name."""
    sides = [
        PairSide(question, answer, str(image), Provenance(place=place, task=task, run=file_digest(image)))
        for image, question, answer, place, task in (first, second)
    ]
    content = [side.origin.run for side in sides], [(side.query, side.answer) for side in sides]
    return mirror(sides, content, ImagePair, **shared)


@dataclass(slots=True)
class PooledImage:
    """One image, with all that is asked of it."""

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
