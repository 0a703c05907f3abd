"""What `ctxagent judge score` does."""

from collections.abc import Sequence
from typing import NamedTuple

from ctxagent.agent.events import Listener
from ctxagent.agent.judge.judge import open_judge
from ctxagent.agent.judge.passages import whole
from ctxagent.evals.judging.progress import Progress, run_counted
from ctxagent.evals.judging.runs import JudgedRun, by_issue, read_judged_runs
from ctxagent.store.config import Config
from ctxagent.store.errors import ModelError
from ctxagent.store.judge_cache import ReadingCache
from ctxagent.store.judgement import Judgement


class Judged(NamedTuple):
    runs: list[JudgedRun]
    judgement: Judgement


async def score_runs(
    paths: Sequence[str], config: Config, listener: Listener, progress: Progress, cache: ReadingCache | None
) -> list[Judged]:
    """One judgement for each issue."""
    groups = by_issue(read_judged_runs(paths, listener))
    judgements: dict[int, Judgement] = {}

    async def settle(number: int) -> None:
        runs = groups[number]
        judgements[number] = await judge.answers(whole(runs[0].log.issue), [run.text for run in runs])

    async with open_judge(config, listener, None, cache) as judge:
        await judge.ready()
        await run_counted(range(len(groups)), settle, judge, progress)
    if all(each.failed == len(each.opinions) for each in judgements.values()):
        raise ModelError(judgements[0].problem)
    return [Judged(runs, judgements[number]) for number, runs in enumerate(groups)]
