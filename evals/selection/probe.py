"""The selection probe: every model is asked every pair, in both orders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.policies.base import WindowExceeded
from ctxagent.agent.run_folder import claimed
from ctxagent.evals.pool import run_pool
from ctxagent.evals.selection.answer_file import AnswerFile
from ctxagent.evals.selection.contenders import Contender, named, open_reader
from ctxagent.evals.selection.items import Item, message_digest
from ctxagent.evals.selection.question import Question
from ctxagent.evals.selection.scores import Result, score_model
from ctxagent.store.home import write_atomically
from ctxagent.store.probe import Answer, KeptAnswer, ProbeReport


@dataclass(frozen=True)
class Probe:
    """`on_progress` gets a model's label, its questions answered so far, and their total."""

    items: Sequence[Item]
    out: Path
    workers: int
    listener: Listener
    on_progress: Callable[[str, int, int], None]

    async def run(self, contenders: Sequence[Contender]) -> ProbeReport:
        with claimed(self.out):
            kept = AnswerFile(self.out / "answers.jsonl")
            results = {each.label: await self.results(each, kept) for each in await named(contenders, self.listener)}
            first = next(iter(results.values()))
            scores = [score_model(label, own, None if own is first else first) for label, own in results.items()]
            report = ProbeReport(pairs=len(self.items), models=scores)
            write_atomically(self.out / "report.json", report.model_dump_json(indent=2).encode())
            return report

    async def results(self, contender: Contender, kept: AnswerFile) -> list[Result]:
        model = contender.fingerprint()
        asked = [(item, question) for item in self.items for question in item.questions]
        keys = {question: message_digest(question.message) for _, question in asked}
        pending = [(item, question) for item, question in asked if not kept.get(model, keys[question])]
        done = len(asked) - len(pending)
        if done:
            self.listener(Notice(f"{contender.label}: {done} of {len(asked)} answers are kept from before."))
        if pending:
            async with open_reader(contender, self.listener) as reader:

                async def ask(work: tuple[Item, Question]) -> None:
                    nonlocal done
                    item, question = work
                    try:
                        answer = await reader.answer(question.message)
                    except WindowExceeded:
                        answer = Answer(choice="too_long", method=reader.method)
                    about = {"model": model, "question": keys[question], "label": contender.label, "pair": item.id}
                    kept.add(KeptAnswer(**dict(answer), **about, correct=question.correct))
                    done += 1
                    self.on_progress(contender.label, done, len(asked))

                await run_pool(pending, ask, 1 if contender.is_local else self.workers)
        return [
            Result(item, [answer for question in item.questions if (answer := kept.get(model, keys[question]))])
            for item in self.items
        ]
