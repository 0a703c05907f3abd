"""The images of some visual questions, each once, with all that is asked of it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ctxagent.evals.importing.record import Skipped
from ctxagent.evals.making.splits import SPLITS
from ctxagent.evals.selection.visual_questions import read_visual_questions
from ctxagent.store.image_files import file_digest
from ctxagent.store.pair import Split
from ctxagent.store.visual_question import VisualQuestion
from ctxagent.training.image_pairs.couples import Found, Side
from ctxagent.training.pairs.funnel import Filter
from ctxagent.training.pairs.mine import Progress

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
class Entry:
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

    def side(self, question: VisualQuestion) -> Side:
        return Side(self.image, question.question, question.answer, f"{self.source}, {question.id}", self.digest)


def read_pool(sources: Sequence[str], found: Found, progress: Progress) -> list[Entry]:
    entries: dict[str, Entry] = {}
    found.funnel.add(READ)
    for source in sources:
        left_out: Counter[str] = Counter()
        for question in read_visual_questions(source, left_out):
            digest = file_digest(question.image)
            if digest in entries:
                entries[digest].questions.append(question)
                continue
            entries[digest] = Entry(digest, source, [question])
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
