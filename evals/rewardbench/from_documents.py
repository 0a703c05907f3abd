"""Items from documents. Worse answers come from weaker models, and from one model that is given a spoiled context."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from ctxagent.agent.judge.judge import Judge
from ctxagent.agent.judge.passages import Passage, Text, critical, whole
from ctxagent.agent.judge.question import JudgeQuestion
from ctxagent.common.errors import ModelError
from ctxagent.evals.rewardbench.documents import Problem
from ctxagent.evals.rewardbench.lengths import SHORT, WHOLE, LengthFitter, bucket_of, interleaved
from ctxagent.evals.rewardbench.metrics import grade, words
from ctxagent.evals.rewardbench.rows import GradedAnswer, make_row
from ctxagent.store.judge_data import Row

WEAKER = "weaker model"

_SMALLEST_GAP = 0.1  # Closer grades say more about the metric than about the answers.
_DISTRACTORS_WEIGHED = 2000


@dataclass
class SizedProblem:
    """A problem at one length. `task` ends with the question, and `others` are passages of other problems."""

    problem: Problem
    length: str
    task: Text
    others: Text
    seed: str
    answers: dict[str, GradedAnswer] = field(default_factory=dict)

    def spoiled_tasks(self) -> dict[str, Text]:
        *context, question = self.task
        chance, asked = random.Random(self.seed), _vocabulary(question.text)
        alike = sorted(set(self.others) - set(context), key=lambda each: (-len(asked & _vocabulary(each.text)), each))
        contexts = {
            "clues removed": [passage for passage in context if not passage.critical],
            "cut short": context[: len(context) // 3],
            "distractors": interleaved(context, alike[: max(4, len(context) // 4)], chance),
        }
        return {way: [*spoiled, question] for way, spoiled in contexts.items() if spoiled != context}

    async def answer(self, model: Judge, way: str, task: Text, left_out: Counter[str]) -> None:
        try:
            reading = await model.read(JudgeQuestion(None, task))
        except ModelError:
            model.raise_if_down()
            left_out["answers that a model refused"] += 1
            return
        if text := reading.text.rpartition("</think>")[2].strip():
            self.answers[way] = GradedAnswer(whole(text), grade(text, self.problem.golds, self.problem.metric), way)

    def rows(self, fitter: LengthFitter) -> Iterator[Row]:
        """A pair, and a ranking of two to four, if the answers' grades tell them apart."""
        chance, problem = random.Random(self.seed), self.problem
        answers = [self.answers[way] for way in sorted(self.answers)]
        chance.shuffle(answers)  # So that no way is favoured among equal grades.
        distinct: list[GradedAnswer] = []
        for answer in sorted(answers, key=lambda answer: -answer.grade):
            if not distinct or distinct[-1].grade - answer.grade >= _SMALLEST_GAP:
                distinct.append(answer)
        length = bucket_of(fitter.tokens(self.task)) if self.length == WHOLE else self.length
        for ranking in (False, True) if len(distinct) > 1 else ():
            count = chance.randint(2, min(4, len(distinct))) if ranking else 2
            chosen = [distinct[0], *sorted(chance.sample(distinct[1:], count - 1), key=lambda answer: -answer.grade)]
            yield make_row(
                self.task,
                chosen,
                ranking=ranking,
                length=length,
                id=f"{problem.id}/{self.length}/{'ranking' if ranking else 'pair'}",
                subset=problem.subset,
                source="documents",
                subtype="diff" if any(answer.way.startswith(WEAKER) for answer in chosen) else "same",
                split=problem.split,
                evaluation=problem.evaluation,
                gold=problem.golds[0],
            )


def sized_problems(
    problems: Sequence[Problem], length: str, fitter: LengthFitter, seed: int, left_out: Counter[str]
) -> Iterator[SizedProblem]:
    pools: dict[tuple[str, bool], dict[Passage, None]] = {}
    for problem in problems:
        pools.setdefault((problem.split, problem.evaluation), {}).update(dict.fromkeys(_plain(problem.context)))
    for problem in random.Random(seed).sample(problems, len(problems)):
        own, name = set(_plain(problem.context)), f"{seed} {problem.question} {length}"
        others = [passage for passage in pools[problem.split, problem.evaluation] if passage not in own]
        task: Text | None
        task = [*problem.context, Passage(f"Question: {problem.question}", critical=True)]
        if problem.subset == "Summ":  # With any passage added or removed, the gold summary is another text's.
            if length not in (WHOLE, bucket_of(fitter.tokens(task))):
                left_out[f"summaries, which keep their own length, at {length}"] += 1
                continue
        elif length == SHORT:
            task = critical(task)
        elif length != WHOLE:
            chance = random.Random(name)
            task = fitter.padded(fitter.thinned(task, length, chance), [], length, others, chance)
        if task:
            weighed = random.Random(name).sample(others, min(len(others), _DISTRACTORS_WEIGHED))
            yield SizedProblem(problem, length, task, weighed, name)
        else:
            left_out[f"documents whose clues are too long for {length}, or with too little to pad them"] += 1


def _plain(text: Text) -> Iterator[Passage]:
    return (Passage(passage.text) if passage.critical else passage for passage in text)


@lru_cache(maxsize=50_000)
def _vocabulary(text: str) -> frozenset[str]:
    return frozenset(words(text))
