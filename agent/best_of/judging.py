"""From attempts that have faced the proofs to a winner. It needs only their folders, so it can be done again."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from ctxagent.agent.best_of.choice import Choice, choose, explain, finalists, fixes
from ctxagent.agent.episode import budget_spent
from ctxagent.agent.events import Listener
from ctxagent.agent.judge.connect import fingerprint
from ctxagent.agent.judge.judge import Judge, open_judge
from ctxagent.agent.judge.transcript import JudgedRun
from ctxagent.agent.policies.base import Policy
from ctxagent.agent.run_folder import INTERDIFF_NAME, PATCH_NAME
from ctxagent.common.digests import digest
from ctxagent.common.events import Notice
from ctxagent.common.files import write_atomically
from ctxagent.common.records import updated
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import encodable
from ctxagent.store.best_of import BestOfRecord, Ruling, attempt_folder, write_best_of
from ctxagent.store.config import Config
from ctxagent.store.secrets import redactor_for
from ctxagent.store.trajectory import Usage
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, read_trajectory

NO_JUDGE = "none"


async def decide(
    best_of: BestOfRecord,
    out: Path,
    config: Config,
    judge: Judge | None,
    listener: Listener,
    *,
    everyone: bool,
    secrets: Sequence[str] = (),
) -> BestOfRecord:
    """Choose the winner. The judge reads the fixes that the proofs leave level, or `everyone`'s.

    `secrets` are the snapshot's, which a patch's context can show.
    """
    began, ruling = time.monotonic(), None
    best_of = updated(best_of, judge=None)
    rivals = [entry.attempt for entry in (fixes if everyone else finalists)(best_of.entries)]
    if judge and len(rivals) > 1:
        listener(Notice(f"The judge is reading {len(rivals)} attempts", transient=True))
        folders, max_time = {number: attempt_folder(out, number) for number in rivals}, config.agent.max_time
        try:
            # A batch's judge serves many tasks in turn, so its waiting does not count against one of them.
            async with asyncio.timeout(max_time - best_of.seconds if max_time and not everyone else None):
                ruling = await ask_judge(judge, folders, config, best_of.usage, redactor_for(config, secrets))
        except TimeoutError:
            problem = "The judge did not answer within --max-time."
            ruling = Ruling(model=judge.model, settings=judge_digest(config), problem=problem)
    if ruling and ruling.problem:
        consequence = "" if ruling.scores else " The choice is made without the judge."
        listener(Notice(f"Warning: {ruling.problem}{consequence}"))
    best_of = updated(best_of, judge=ruling, seconds=best_of.seconds + time.monotonic() - began)
    return crown(best_of, choose(best_of.entries, ruling.scores if ruling else {}), out)


def crown(best_of: BestOfRecord, choice: Choice, out: Path) -> BestOfRecord:
    """Put the winner's files at the top of `out`, and then the record that names it."""
    winner = attempt_folder(out, choice.winner)
    for name in (*([INTERDIFF_NAME] if (winner / INTERDIFF_NAME).exists() else []), PATCH_NAME, TRAJECTORY_NAME):
        write_atomically(out / name, (winner / name).read_bytes())
    best_of = updated(best_of, winner=choice.winner, decided_by=choice.ground, reason=explain(best_of, choice))
    write_best_of(out, best_of)
    return best_of


@contextlib.asynccontextmanager
async def best_of_judge(config: Config, listener: Listener, policy: Policy) -> AsyncIterator[Judge | None]:
    """The starter policy can write nothing but actions, so it does not judge itself."""
    settings = config.judge
    if settings.name == NO_JUDGE or (policy.model == "starter" and not (settings.name or settings.base_url)):
        yield None
    else:
        async with open_judge(config, listener, policy) as judge:
            yield judge


def judge_digest(config: Config) -> str:
    """Where the policy's own server is has no bearing on a verdict."""
    judge = config.judge
    placeless = updated(config, model=updated(config.model, base_url=None))
    return digest(f"{fingerprint(judge.name or '', placeless)} {judge.mode}", 12)


async def ask_judge(judge: Judge, folders: dict[int, Path], config: Config, spent: Usage, redactor: Redactor) -> Ruling:
    if limit := budget_spent(config.agent, spent):
        problem = f"The judge was not asked, since the attempts had used up --max-{limit}."
        return Ruling(model=judge.model, settings=judge_digest(config), problem=problem)

    def clean(text: str) -> str:
        return redactor.for_model(encodable(text))

    candidates = [
        JudgedRun(read_trajectory(folder), clean((folder / PATCH_NAME).read_bytes().decode(errors="replace")))
        for folder in folders.values()
    ]
    start = candidates[0].trajectory.start
    request = f"\n\nA reviewer of an earlier patch asked for this:\n{start.revision.request}" if start.revision else ""
    judgement = await judge.runs(clean(start.issue + request), candidates)
    scores = {number: score for number, score in zip(folders, judgement.scores, strict=True) if score is not None}
    return Ruling(
        model=judgement.model,
        settings=judge_digest(config),
        # One score compares with nothing.
        scores=scores if len(scores) > 1 else {},
        explanations={
            number: clean(text) for number, text in zip(folders, judgement.explanations, strict=True) if text
        },
        problem=clean(judgement.problem) or None,
        usage=judgement.usage,
    )
