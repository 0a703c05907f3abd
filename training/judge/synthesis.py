"""Writing a judge's training examples, by LongRM's Short-to-Long synthesis and Consistency Majority Voting.

An answer is judged from its critical passages alone, and that judgement is learnt at full length.
"""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ctxagent.agent.events import Listener
from ctxagent.agent.judge.connect import is_scalar
from ctxagent.agent.judge.judge import open_judge
from ctxagent.agent.judge.passages import Text, critical, joined, spans_of
from ctxagent.agent.judge.question import JudgeQuestion
from ctxagent.agent.run_folder import claimed
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import Notice
from ctxagent.common.files import replacing
from ctxagent.common.records import updated
from ctxagent.evals.rewardbench.progress import Progress, run_counted
from ctxagent.evals.rewardbench.rows import check_out, find_files, read_items, texts_of
from ctxagent.store.config import Config
from ctxagent.store.judge_data import JudgeExample, Row
from ctxagent.store.judgement import CACHE_NAME, ReadingCache
from ctxagent.training.judge import rules

EXAMPLES_NAME = "lessons.jsonl"
LOSERS = 2

_FEWEST_VOTES = 3
_MOST_OFF_THE_GRADE = 0.5
_GOLD = re.compile(r"\b(?=((?:reference|gold(?:en)?) (?:answer|patch|solution|fix)|ground.truth|the reference)\b)")


class Vote(NamedTuple):
    score: float
    text: str
    by: str


class Case(NamedTuple):
    """One answer of a row. The `key` is the same at every length, so each is judged once."""

    key: str
    row: Row
    task: Text
    answer: Text
    grade: float | None

    def question(self, *, rubric: bool) -> JudgeQuestion:
        return JudgeQuestion(
            "pointwise", critical(self.task), [critical(self.answer)], self.row.gold if rubric else None
        )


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
        """Write SFT examples, and count them by length. Without a `teacher`, rules write the judgements."""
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
        """Write LOGO examples. Each voter is asked `samples` times, with the student's prompt."""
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
                key = JudgeQuestion(None, critical(task), [critical(answer)]).digest()
                yield Case(key, row, task, answer, row.grades[index] if row.grades else None)

    def _distinct_cases(self, *, are_votes: bool) -> list[Case]:
        """Read each answer once, and hold only its critical passages."""
        self.listener(Notice("Reading the items", transient=True))
        check_out(self.out, EXAMPLES_NAME, find_files(self.sources))
        if (earlier := self.out / EXAMPLES_NAME).exists():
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
        """Ask one model after another, so that local ones need not fit in memory together."""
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
        """Write the examples at full length. Each verdict is its winner, then its losers."""
        if not verdicts:
            reasons = "; ".join(f"{count} {reason}" for reason, count in (+self.left_out).items())
            cure = self._failure or "Try other judges."
            if "unparsed" in reasons:
                cure += " For small ones, `--set judge.constrain=true`."
            raise ModelError(f"No lesson could be made. Left out: {reasons or 'items without grades'}. {cure}")
        lengths: Counter[str] = Counter()
        written = set()
        with replacing(self.out / EXAMPLES_NAME) as file:
            for key, row, task, answer, _ in self._cases(Counter()):
                if key in verdicts and (key, length := row.ctx_length_for_length) not in written:
                    example = JudgeExample(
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
                    file.write(json.dumps(example.model_dump()) + "\n")
                    written.add((key, length))
                    lengths[length] += 1
        return lengths


def consensus(votes: Sequence[Vote], voters: int) -> tuple[Vote, list[Vote]] | None:
    """Pick the winning judgement and the losers, or None if no score has a majority of the `voters`.

    Equal scores form clusters. The losers are from the smallest, and of those from the furthest from the winner.
    """
    clusters: dict[float, list[Vote]] = {}
    for vote in votes:
        clusters.setdefault(vote.score, []).append(vote)
    largest = max(clusters.values(), key=len, default=[])
    if 2 * len(largest) <= voters:
        return None
    winner = sorted(largest, key=lambda vote: len(vote.text))[len(largest) // 2]  # Neither the tersest nor the longest.
    others = [vote for vote in votes if vote.score != winner.score]
    others.sort(key=lambda vote: (len(clusters[vote.score]), -abs(vote.score - winner.score)))
    return winner, others[:LOSERS]


def trainable(rows: Iterable[Row], left_out: Counter[str], *, allow_evaluation: bool) -> Iterator[Row]:
    """Yield the rows that may be trained on. One with a length bucket and no split is Long-RewardBench's own."""
    for row in rows:
        if row.split not in (None, "train"):
            left_out["items of a held-out split"] += 1
        elif (row.evaluation or (row.ctx_length_for_length and not row.split)) and not allow_evaluation:
            raise refuse_evaluation(row.id)
        else:
            yield row


def refuse_evaluation(name: str) -> InputError:
    return InputError(
        f"The item {name} comes from an evaluation set. A judge that trains on it cannot be scored on it. "
        "Leave it out, or pass --allow-evaluation."
    )


def _speaks_of_gold(judgement: str, seen_by_student: str) -> bool:
    return any(phrase not in seen_by_student.lower() for phrase in _GOLD.findall(judgement.lower()))


def _by_rule(cases: list[Case]) -> dict[str, list[Vote]]:
    votes: dict[str, list[Vote]] = {case.key: [] for case in cases}
    for key, row, task, answer, grade in cases:
        if grade is not None:
            votes[key].append(Vote(10 * grade, rules.judgement_by_rule(task, answer, row.gold, grade), rules.NAME))
    return votes


def _varied(config: Config) -> Config:
    """Give the judge a temperature, since greedy samples would all be the same."""
    judge = updated(config.judge, temperature=config.judge.temperature or 1)
    return updated(config, judge=judge)
