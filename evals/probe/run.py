"""`ctxagent eval probe`: every model is asked every pair, in both orders."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from ctxagent.agent.events import Listener
from ctxagent.agent.run_folder import claimed
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.files import AppendLog, write_atomically
from ctxagent.common.pool import run_pool
from ctxagent.evals.probe.items import ProbeItem, message_digest
from ctxagent.evals.probe.probed_models import ProbedModel, named
from ctxagent.evals.probe.question import Question
from ctxagent.evals.probe.readers import open_reader
from ctxagent.evals.probe.scores import AnsweredItem, score_model
from ctxagent.models.errors import WindowExceeded
from ctxagent.store.probe import Answer, KeptAnswer, ProbeReport


class AnswerFile:
    """`answers.jsonl`, which keeps each answer as it arrives, so that no question is paid for twice."""

    def __init__(self, path: Path) -> None:
        self._log = AppendLog(path)
        self._answers: dict[tuple[str, str], KeptAnswer] = {}
        for number, fields in self._log.read():
            try:
                answer = KeptAnswer.model_validate(fields)
            except ValidationError:
                raise InputError(
                    f"{path}, line {number}, is no answer that this release reads. Choose another --out."
                ) from None
            self._answers[answer.model, answer.question] = answer

    def get(self, model: str, question: str) -> KeptAnswer | None:
        return self._answers.get((model, question))

    def add(self, answer: KeptAnswer) -> None:
        self._log.append(json.dumps(answer.model_dump()))
        self._answers[answer.model, answer.question] = answer


@dataclass(frozen=True)
class Probe:
    """A run of the probe. `on_progress` gets a model's label, its questions answered so far, and their total."""

    items: Sequence[ProbeItem]
    out: Path
    workers: int
    listener: Listener
    on_progress: Callable[[str, int, int], None]

    async def run(self, models: Sequence[ProbedModel]) -> ProbeReport:
        with claimed(self.out):
            kept = AnswerFile(self.out / "answers.jsonl")
            results = {each.label: await self.results(each, kept) for each in await named(models, self.listener)}
            first = next(iter(results.values()))
            scores = [score_model(label, own, None if own is first else first) for label, own in results.items()]
            report = ProbeReport(pairs=len(self.items), models=scores)
            write_atomically(self.out / "report.json", report.model_dump_json(indent=2).encode())
            return report

    async def results(self, probed: ProbedModel, kept: AnswerFile) -> list[AnsweredItem]:
        model = probed.fingerprint()
        asked = [(item, question) for item in self.items for question in item.questions]
        keys = {question: message_digest(question.message) for _, question in asked}
        pending = [(item, question) for item, question in asked if not kept.get(model, keys[question])]
        done = len(asked) - len(pending)
        if done:
            self.listener(Notice(f"{probed.label}: {done} of {len(asked)} answers are kept from before."))
        if pending:
            async with open_reader(probed, self.listener) as reader:

                async def ask(work: tuple[ProbeItem, Question]) -> None:
                    nonlocal done
                    item, question = work
                    try:
                        answer = await reader.answer(question.message)
                    except WindowExceeded:
                        answer = Answer(choice="too_long", method=reader.method)
                    about = {"model": model, "question": keys[question], "label": probed.label, "pair": item.id}
                    kept.add(KeptAnswer(**dict(answer), **about, correct=question.correct))
                    done += 1
                    self.on_progress(probed.label, done, len(asked))

                await run_pool(pending, ask, 1 if probed.is_local else self.workers)
        return [
            AnsweredItem(item, [answer for question in item.questions if (answer := kept.get(model, keys[question]))])
            for item in self.items
        ]
