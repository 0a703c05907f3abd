"""From attempts that have faced the proofs to a winner. It needs only their folders, so it can be done again."""

import asyncio
import time
from pathlib import Path

from ctxagent.agent.contest.choice import Choice, choose, explain, finalists, fixes
from ctxagent.agent.contest.judging import ask_judge, judge_digest
from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.judge.judge import Judge
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.store.config import Config
from ctxagent.store.contest import Contest, Ruling, attempt_folder, write_contest
from ctxagent.store.home import write_atomically
from ctxagent.store.trajectory_file import TRAJECTORY_NAME


async def decide(
    contest: Contest, out: Path, config: Config, judge: Judge | None, listener: Listener, *, everyone: bool
) -> Contest:
    """The judge reads the fixes that the proofs leave level, or `everyone`."""
    began, ruling = time.monotonic(), None
    contest = contest.model_copy(update={"judge": None})
    rivals = [entry.attempt for entry in (fixes if everyone else finalists)(contest.entries)]
    if judge and len(rivals) > 1:
        listener(Notice(f"The judge is reading {len(rivals)} attempts", transient=True))
        folders, max_time = {number: attempt_folder(out, number) for number in rivals}, config.agent.max_time
        try:
            # A batch's judge serves many tasks in turn, so its waiting does not count against one of them.
            async with asyncio.timeout(max_time - contest.seconds if max_time and not everyone else None):
                ruling = await ask_judge(judge, folders, config, contest.usage)
        except TimeoutError:
            problem = "The judge did not answer within --max-time."
            ruling = Ruling(model=judge.model, settings=judge_digest(config), problem=problem)
    if ruling and ruling.problem:
        listener(Notice(f"Warning: {ruling.problem}" + " The choice is made without the judge." * (not ruling.scores)))
    contest = contest.model_copy(update={"judge": ruling, "seconds": contest.seconds + time.monotonic() - began})
    return crown(contest, choose(contest.entries, ruling.scores if ruling else {}), out)


def crown(contest: Contest, choice: Choice, out: Path) -> Contest:
    """Put the winner's files at the top of `out`, and then the record that names it."""
    for name in (PATCH_NAME, TRAJECTORY_NAME):
        write_atomically(out / name, (attempt_folder(out, choice.winner) / name).read_bytes())
    verdict = {"winner": choice.winner, "decided_by": choice.ground, "reason": explain(contest, choice)}
    contest = contest.model_copy(update=verdict)
    write_contest(out, contest)
    return contest
