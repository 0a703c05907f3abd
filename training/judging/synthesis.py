"""Short-to-Long synthesis. An answer is judged from its critical passages, and that is learnt at full length."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.judge.judge import open_judge
from ctxagent.agent.judge.location import is_scalar
from ctxagent.agent.judge.passages import Text, critical, joined, spans_of
from ctxagent.agent.judge.question import Question
from ctxagent.agent.run_folder import claimed
from ctxagent.evals.judging.progress import Progress, run_counted
from ctxagent.evals.judging.rows import check_out, find_files, read_items, texts_of
from ctxagent.store.config import Config
from ctxagent.store.errors import InputError, ModelError
from ctxagent.store.home import replacing
from ctxagent.store.judge_cache import CACHE_NAME, ReadingCache
from ctxagent.store.judge_data import Lesson, Row
from ctxagent.training.judging import rules
from ctxagent.training.judging.consensus import Vote, consensus
from ctxagent.training.judging.held_out import trainable

LESSONS_NAME = "lessons.jsonl"

_FEWEST_VOTES = 3
_MOST_OFF_THE_GRADE = 0.5
_GOLD = re.compile(r"\b(?=((?:reference|gold(?:en)?) (?:answer|patch|solution|fix)|ground.truth|the reference)\b)")


class Case(NamedTuple):
    """One answer of a row. The `key` is the same at every length, so each is judged once."""

    key: str
    row: Row
    task: Text
    answer: Text
    grade: float | None

    def question(self, *, rubric: bool) -> Question:
        return Question("pointwise", critical(self.task), [critical(self.answer)], self.row.gold if rubric else None)


@dataclass
class Synthesis:
    sources: Sequence[str]
    out: Path
    allow_evaluation: bool
    listener: Listener
    progress: Progress
    left_out: Counter[str] = field(default_factory=Counter)
    _failure: str = ""

    async def teach(self, teacher: Config | None) -> Counter[str]:
        """For stage 1. Without a `teacher`, rules write the judgements. Returns the lessons at each length."""
        cases = self._distinct_cases(are_votes=False)
        with claimed(self.out):
            votes = await self._gather(cases, [teacher], 1, rubric=True) if teacher else _by_rule(cases)
            verdicts = {}
            for case in cases:
                for vote in votes[case.key]:
                    if _speaks_of_gold(vote.text, joined([*case.task, *case.answer])):
                        self.left_out["judgements that speak of the reference, which the student never sees"] += 1
                    elif self._fits_grade(vote, case):
                        verdicts[case.key] = [vote]
            return self._write(verdicts, by_rule=teacher is None)

    async def vote(self, voters: Sequence[Config], samples: int) -> Counter[str]:
        """For stage 2. Each voter is asked `samples` times, with the student's prompt."""
        if (seats := len(voters) * samples) < _FEWEST_VOTES:
            raise InputError(f"A vote takes {_FEWEST_VOTES} judges or more. Repeat --voter, or raise --samples.")
        cases, verdicts = self._distinct_cases(are_votes=True), {}
        with claimed(self.out):
            votes = await self._gather(cases, [_varied(each) if samples > 1 else each for each in voters], samples)
            for case in cases:
                winner, losers = consensus(votes[case.key], seats) or (None, [])
                if not winner or not losers:
                    self.left_out["answers on which all agreed" if winner else "answers without a majority"] += 1
                elif self._fits_grade(winner, case):
                    verdicts[case.key] = [winner, *losers]
            return self._write(verdicts, by_rule=False)

    def _cases(self, left_out: Counter[str]) -> Iterator[Case]:
        for row in trainable(read_items(find_files(self.sources)), left_out, allow_evaluation=self.allow_evaluation):
            task, answers = texts_of(row)
            for index, answer in enumerate(answers):
                key = Question(None, critical(task), [critical(answer)]).digest()
                yield Case(key, row, task, answer, row.grades[index] if row.grades else None)

    def _distinct_cases(self, *, are_votes: bool) -> list[Case]:
        """Only their critical passages are held."""
        self.listener(Notice("Reading the items", transient=True))
        check_out(self.out, LESSONS_NAME, find_files(self.sources))
        if (earlier := self.out / LESSONS_NAME).exists():
            with earlier.open("rb") as file:
                if (b'"losers": []' not in file.readline()) != are_votes:
                    raise InputError(f"{self.out} holds the lessons of the other stage. Choose another --out.")
        cases = {}
        for key, row, task, answer, grade in self._cases(self.left_out):
            cases[key] = Case(
                key, Row.model_construct(prompt_template=[], gold=row.gold), critical(task), critical(answer), grade
            )
        if not cases:
            raise InputError(
                f"{', '.join(self.sources)} holds no item of the train split. Build some with --split train."
            )
        return list(cases.values())

    async def _gather(
        self, cases: list[Case], models: Sequence[Config], samples: int, *, rubric: bool = False
    ) -> dict[str, list[Vote]]:
        """One model at a time, so that local ones need not fit together."""
        if any(map(is_scalar, models)):
            raise InputError("A scalar model writes no judgement to learn from. Name a generative one.")
        votes: dict[str, list[Vote]] = {case.key: [] for case in cases}
        cache = ReadingCache(self.out / CACHE_NAME)

        async def ask(case: Case) -> None:
            question = case.question(rubric=rubric)
            for opinion in await asyncio.gather(*(judge.opinion(question, draw=draw) for draw in range(samples))):
                if opinion.score is None:
                    self.left_out[f"judgements that were {opinion.outcome}"] += 1
                    self._failure = opinion.text if opinion.outcome == "failed" else self._failure
                else:
                    votes[case.key].append(Vote(opinion.score, opinion.text, judge.model))

        for config in models:
            async with open_judge(config, self.listener, None, cache) as judge:
                await judge.ready()
                await run_counted(cases, ask, judge, self.progress)
        return votes

    def _fits_grade(self, vote: Vote, case: Case) -> bool:
        fits = case.grade is None or abs(vote.score / 10 - case.grade) <= _MOST_OFF_THE_GRADE
        self.left_out["judgements that contradict the known grade"] += not fits
        return fits

    def _write(self, verdicts: dict[str, list[Vote]], *, by_rule: bool) -> Counter[str]:
        """Each verdict is its winner, then its losers."""
        if not verdicts:
            reasons = "; ".join(f"{count} {reason}" for reason, count in (+self.left_out).items())
            cure = self._failure or "Try other judges."
            cure += " For small ones, `--set judge.constrain=true`." * ("unparsed" in reasons)
            raise ModelError(f"No lesson could be made. Left out: {reasons or 'items without grades'}. {cure}")
        lengths: Counter[str] = Counter()
        written = set()
        with replacing(self.out / LESSONS_NAME) as file:
            for key, row, task, answer, _ in self._cases(Counter()):
                if key in verdicts and (key, length := row.ctx_length_for_length) not in written:
                    lesson = Lesson(
                        id=row.id,
                        task=joined(task),
                        answer=joined(answer),
                        critical=[spans_of(task), spans_of(answer)],
                        length=length,
                        judgement=verdicts[key][0].text,
                        losers=[vote.text for vote in verdicts[key][1:]],
                        labels="rule-written" if by_rule else "model-labelled",
                        by=[vote.by for vote in verdicts[key]],
                        evaluation=row.evaluation or bool(length and not row.split),
                    )
                    file.write(json.dumps(lesson.model_dump()) + "\n")
                    written.add((key, length))
                    lengths[length] += 1
        return lengths


def _speaks_of_gold(judgement: str, seen_by_student: str) -> bool:
    return any(phrase not in seen_by_student.lower() for phrase in _GOLD.findall(judgement.lower()))


def _by_rule(cases: list[Case]) -> dict[str, list[Vote]]:
    votes: dict[str, list[Vote]] = {case.key: [] for case in cases}
    for key, row, task, answer, grade in cases:
        if grade is not None:
            votes[key].append(Vote(10 * grade, rules.judgement_by_rule(task, answer, row.gold, grade), rules.NAME))
    return votes


def _varied(config: Config) -> Config:
    """Greedy samples would all be one."""
    judge = config.judge.model_copy(update={"temperature": config.judge.temperature or 1})
    return config.model_copy(update={"judge": judge})
