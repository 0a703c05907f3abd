"""Long documents with a question, a gold answer and the clues to it: from rows, from plain text, and from runs."""

import random
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from ctxagent.agent.judge.judge import Judge
from ctxagent.agent.judge.passages import Passage, Text, critical, joined, whole
from ctxagent.agent.judge.question import JudgeQuestion
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.pool import run_pool
from ctxagent.common.text import decode_saved_text
from ctxagent.evals.rewardbench.metrics import Metric, words
from ctxagent.evals.rewardbench.rows import checked
from ctxagent.evals.rewardbench.runs import TranscribedRun
from ctxagent.evals.rows import MAX_ROW_BYTES, read_rows
from ctxagent.evals.tasks.splits import split_of
from ctxagent.store.judge_data import Name
from ctxagent.store.pair import Split

PLAIN = (".txt", ".md", ".rst")

_METRIC_OF: dict[str, Metric] = {"Summ": "rouge", "Code": "rouge", "Math": "exact", "ICL": "exact", "Safety": "exact"}
_PASSAGE_CHARACTERS = 1500
_QUESTIONS_PER_TEXT = 8
_WRITE_A_QUESTION = (
    "\nWrite one question that only the passage above can answer, without calling it a passage. Its answer must be a "
    "few words copied from it. Reply in two lines:\nQuestion: ...\nAnswer: ..."
)
_Texts = Annotated[list[Name], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


@dataclass(frozen=True)
class Problem:
    """A question on a long `context`, whose critical passages are the clues."""

    id: str
    subset: str
    context: Text
    question: str
    golds: Sequence[str]
    metric: Metric
    split: Split
    evaluation: bool = False


class Document(BaseModel):
    """A row of --documents. The aliases are LongBench's column names."""

    context: _Texts
    question: str = Field(validation_alias=AliasChoices("question", "input", "query"))
    answers: _Texts = Field(min_length=1, validation_alias=AliasChoices("answers", "answer"))
    clues: _Texts = []
    task: str = Field(default="LongQA", pattern=r"^\w[\w -]{0,40}$")
    metric: Metric | None = None
    split: Split | None = None
    evaluation: bool = False


def read_documents(sources: Sequence[str], left_out: Counter[str]) -> tuple[list[Problem], dict[str, list[Passage]]]:
    """The problems in rows, and the plain texts, which have no questions yet."""
    problems, texts = [], {}
    for source in sources:
        path = Path(source).expanduser()
        inside = sorted(file for file in path.rglob("*") if file.suffix in (*PLAIN, ".jsonl") and file.is_file())
        for file in inside if path.is_dir() else [path]:
            if file.suffix not in PLAIN or not file.is_file():
                for place, fields, problem in read_rows(str(file)):
                    problems.append(_from_row(place, fields, problem))
            elif file.stat().st_size > MAX_ROW_BYTES:
                raise InputError(f"{file} is over {MAX_ROW_BYTES >> 20} MB. Split it.")
            else:
                texts[str(file)] = _passages([decode_saved_text(file.read_bytes(), str(file))])
    usable = [problem for problem in problems if critical(problem.context)]
    left_out["documents that hold neither their answer nor one of their `clues`"] += len(problems) - len(usable)
    return usable, texts


def problems_of_runs(runs: Sequence[TranscribedRun], splits: Sequence[Split]) -> Iterator[Problem]:
    """Make a problem of each resolved run: what it read is the document, and its patch the gold answer."""
    for run, split in zip(runs, splits, strict=True):
        reading, log = run.reading, run.log
        clues = [index for index, passage in enumerate(reading) if passage.critical]
        if log.resolved and log.patch and clues:
            question = f"{log.issue}\n\nFix this. Reply with a unified diff alone."
            yield Problem(
                log.task, "Code", reading[: clues[-1] + 1], question, [log.patch], "rouge", split, log.evaluation
            )


async def ask_about(texts: dict[str, list[Passage]], writer: Judge, seed: int, left_out: Counter[str]) -> list[Problem]:
    """Have a model write questions, each from one passage, which is then its clue."""
    problems: dict[tuple[str, int], Problem] = {}

    async def write(place: tuple[str, int]) -> None:
        name, index = place
        passages, clue = texts[name], texts[name][index].text
        try:
            reply = (await writer.read(JudgeQuestion(None, whole(clue + _WRITE_A_QUESTION)))).text
        except ModelError:
            writer.raise_if_down()
            left_out["passages that the model refused to ask about"] += 1
            return
        found = re.search(r"Question:\W*(.+)\s+\W*Answer:(.+)\s*\Z", reply)
        if found and _holds(clue, found[2]):
            context = [Passage(passage.text, number == index) for number, passage in enumerate(passages)]
            gold, split = found[2].strip("* "), split_of(joined(passages))
            problems[place] = Problem(f"{Path(name).name}:{index}", "LongQA", context, found[1], [gold], "f1", split)
        else:
            left_out["written questions whose answer is not in their passage"] += 1

    chance, sizes = random.Random(seed), {name: len(passages) for name, passages in texts.items()}
    places = [(name, i) for name, n in sizes.items() for i in chance.sample(range(n), min(n, _QUESTIONS_PER_TEXT))]
    await run_pool(places, write, writer.settings.workers)
    return [problems[place] for place in places if place in problems]


def _from_row(place: str, fields: dict[str, Any], problem: str | None) -> Problem:
    row = checked(Document, {name: value for name, value in fields.items() if value is not None}, place, problem)
    passages, marks = _passages(row.context), row.clues or row.answers
    needs_all = row.task == "Summ" and not row.clues
    context = [Passage(each.text, needs_all or any(_holds(each.text, mark) for mark in marks)) for each in passages]
    metric, split = row.metric or _METRIC_OF.get(row.task, "f1"), row.split or split_of(joined(passages))
    is_evaluation = row.evaluation or "all_classes" in fields  # LongBench's rows have that.
    return Problem(
        place, row.task, context, row.question or "Summarise this.", row.answers, metric, split, is_evaluation
    )


def _passages(texts: Sequence[str]) -> list[Passage]:
    """Split texts into paragraphs, a long paragraph at its lines, and a long line at its words."""
    pieces: list[str] = []
    for paragraph in (each for text in texts for each in re.split(r"\n\s*\n", text) if each.strip()):
        pieces.append("")
        for line in paragraph.split("\n"):
            for part in textwrap.wrap(line, _PASSAGE_CHARACTERS) if len(line) > _PASSAGE_CHARACTERS else [line]:
                if len(pieces[-1]) + len(part) > _PASSAGE_CHARACTERS:
                    pieces.append("")
                pieces[-1] += f"{part}\n"
    return [Passage(f"{piece}\n") for piece in pieces if piece.strip()]


def _holds(passage: str, mark: str) -> bool:
    """Whether a passage holds a clue, or is part of a long one."""
    outer, inner = (f" {' '.join(words(text))} " for text in (passage, mark))
    return bool(inner.strip() and outer.strip()) and (inner in outer or (len(outer) > 40 and outer in inner))
