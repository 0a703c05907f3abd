"""The judge: it asks a model about runs or answers, and turns the verdicts into scores."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Sequence

from ctxagent.agent.events import Listener
from ctxagent.agent.judge import balance
from ctxagent.agent.judge.connect import connect, fingerprint, in_judges_terms, is_scalar
from ctxagent.agent.judge.passages import Text, joined, whole
from ctxagent.agent.judge.question import JudgeQuestion, TooLong
from ctxagent.agent.judge.readers import JudgeReader
from ctxagent.agent.judge.transcript import JudgedRun, run_text
from ctxagent.agent.judge.verdicts import imitates_verdict, read_order, read_score
from ctxagent.agent.policies.base import Policy
from ctxagent.common.digests import digest
from ctxagent.common.errors import CtxagentError, ModelError
from ctxagent.common.records import updated
from ctxagent.common.text import counted
from ctxagent.models.errors import Rejected, WindowExceeded
from ctxagent.store.config import Config
from ctxagent.store.judgement import Form, Judgement, Opinion, Reading, ReadingCache
from ctxagent.store.trajectory import Usage

_SECONDS_BEFORE_RECONNECTING = 60
_FAILURES_THAT_MEAN_DOWN = 8
_CHARACTERS_SHOWN = 8000


@contextlib.asynccontextmanager
async def open_judge(
    config: Config, listener: Listener, policy: Policy | None = None, cache: ReadingCache | None = None
) -> AsyncIterator["Judge"]:
    """Make a judge, which opens its model at the first question. If `policy` is that model, it is shared."""
    async with contextlib.AsyncExitStack() as stack:
        yield Judge(config, listener, policy, cache, stack)


class Judge:
    """Many tasks can share one. `form` is the one that it uses unless it is told another."""

    def __init__(
        self,
        config: Config,
        listener: Listener,
        policy: Policy | None,
        cache: ReadingCache | None,
        stack: contextlib.AsyncExitStack,
    ) -> None:
        self.settings = settings = config.judge
        self.form: Form = "scalar" if is_scalar(config) else "pointwise" if settings.mode == "auto" else settings.mode
        self.model = settings.name or (policy.model if policy else config.model.name) or "the policy's model"
        self._config, self._cache = config, cache
        self._open = functools.partial(connect, config, listener, policy, stack)
        self._reader: JudgeReader | None = None
        self._identity = ""
        self._refusal: tuple[float, CtxagentError] | None = None
        self._opening, self._slots = asyncio.Lock(), asyncio.Semaphore(settings.workers)
        self._failures: list[str] = []
        self._has_answered = False

    async def runs(self, issue: str, candidates: Sequence[JudgedRun]) -> Judgement:
        """Score runs on one issue. If the judge is down, misconfigured or rambling, the result says so."""
        return await self.answers(whole(issue), [run_text(*candidate) for candidate in candidates])

    async def answers(self, task: Text, answers: Sequence[Text], form: Form | None = None) -> Judgement:
        """Score answers to a task, alone or against each other in balanced orders."""
        form, count = form or self.form, len(answers)
        if count == 1 and form != "scalar":
            form = "pointwise"
        if form in ("pointwise", "scalar"):
            orders = [[index] for index in range(count)]
        else:
            orders = balance.pairwise_orders(count) if form == "pairwise" else balance.ranking_orders(count)
        asked = (
            self.opinion(JudgeQuestion(form, task, [answers[index] for index in shown]), shown) for shown in orders
        )
        return _summed_up(list(await asyncio.gather(*asked)), self.model, form, count)

    async def opinion(self, question: JudgeQuestion, shown: Sequence[int] = (0,), draw: int = 0) -> Opinion:
        """Ask one question and parse its verdict. `shown` are the indexes that the question's answers go by."""
        try:
            reading = await self.read(question, draw)
        except CtxagentError as error:
            return Opinion(shown=list(shown), outcome="failed", text=in_judges_terms(str(error), self.settings))
        score, order, text = reading.value, None, "" if reading.cut_short else reading.text
        alone = any(imitates_verdict(joined(each)) for each in (question.task, *question.answers))
        if question.form == "pointwise":
            score = read_score(text, alone=alone)
        elif places := read_order(text, len(shown), alone=alone):
            order = [shown[place] for place in places]
        return Opinion(
            shown=list(shown),
            outcome="unparsed" if score is None and order is None else "parsed",
            score=score,
            order=order,
            text=reading.text.rpartition("</think>")[2].strip(),
            left_out=reading.left_out,
            usage=reading.usage,
        )

    async def read(self, question: JudgeQuestion, draw: int = 0) -> Reading:
        """Return the model's own words, from the cache if they are there. Raises if it cannot answer."""

        async def ask(texts: list[str]) -> Reading:
            try:
                return await reader.read(question, texts, draw)
            except WindowExceeded:
                raise TooLong from None

        async with self._slots:
            try:
                reader = await self.ready()
                key = digest(f"{self._identity} {question.digest()} {draw}", 32)
                if self._cache and key in self._cache.known:
                    self._has_answered = True
                    return self._cache.known[key]
                reading, left_out = await question.within(reader.room, ask)
            except CtxagentError as error:
                # Once any question has been answered, such a refusal is this one's own.
                if not (self._has_answered and isinstance(error, Rejected) and error.status in (400, 422)):
                    self._failures.append(str(error))
                raise
        self._failures, self._has_answered = [], True
        reading = updated(reading, left_out=left_out)
        if self._cache:
            self._cache.add(key, reading)
        return reading

    async def ready(self) -> JudgeReader:
        """Load or reach the model, or raise why that cannot be done."""
        async with self._opening:
            if self._refusal and time.monotonic() - self._refusal[0] < _SECONDS_BEFORE_RECONNECTING:
                raise self._refusal[1].with_traceback(None)
            if self._reader is None:
                try:
                    self._reader = await self._open()
                except CtxagentError as error:
                    self._refusal = (time.monotonic(), error)
                    raise
                self.model, self._identity = self._reader.name, fingerprint(self._reader.name, self._config)
            return self._reader

    def raise_if_down(self) -> None:
        """Stop a long job if many questions in a row have failed."""
        if len(self._failures) >= _FAILURES_THAT_MEAN_DOWN:
            raise ModelError(f"{self._failures[-1]} The work so far is kept: run the same command to resume.")

    def raise_if_silent(self) -> None:
        """Stop a job at its end if no question was answered, however few there were."""
        if self._failures and not self._has_answered:
            raise ModelError(f"{self.model} answered nothing. {self._failures[-1]}")


def _summed_up(opinions: list[Opinion], model: str, form: Form, count: int) -> Judgement:
    is_alone = form in ("pointwise", "scalar")
    failed = [opinion.text for opinion in opinions if opinion.outcome == "failed"]
    unparsed = sum(opinion.outcome == "unparsed" for opinion in opinions)
    cut = sum(opinion.left_out > 0 for opinion in opinions)
    asked = f"of {counted(len(opinions), 'question')}"
    problems = [
        f"The judge failed on {len(failed)} {asked}: {failed[0]}" if failed else "",
        f"The judge gave no readable verdict on {unparsed} {asked}." if unparsed else "",
        f"The text was cut to fit the judge's window in {cut} {asked}." if cut else "",
    ]
    return Judgement(
        model=model,
        form=form,
        scores=[opinion.score for opinion in opinions] if is_alone else balance.win_shares(count, opinions),
        explanations=[_explanation(index, opinions) for index in range(count)],
        opinions=opinions,
        unparsed=unparsed,
        failed=len(failed),
        cut=cut,
        problem=" ".join(filter(None, problems)),
        usage=sum((opinion.usage for opinion in opinions), Usage()),
    )


def _explanation(index: int, opinions: list[Opinion]) -> str:
    """Pick the judge's words from the comparison in which an answer did best, with a key to the letters."""
    own = [opinion for opinion in opinions if opinion.outcome == "parsed" and index in opinion.shown]
    best = min(own, key=lambda opinion: (opinion.order or [index]).index(index), default=None)
    if best is None or best.order is None:
        return best.text[-_CHARACTERS_SHOWN:] if best else ""
    return f"(This one is {'ABCD'[best.shown.index(index)]}.) {best.text[-_CHARACTERS_SHOWN:]}"
