"""Self-distillation: the judge chooses the runs that are worth imitating."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ctxagent.agent.events import Listener
from ctxagent.agent.judge.judge import Judge, open_judge
from ctxagent.agent.judge.passages import whole
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.events import Notice, ignore
from ctxagent.common.text import counted, shortened
from ctxagent.evals.rewardbench.progress import run_counted
from ctxagent.evals.rewardbench.runs import TranscribedRun, read_transcribed_runs
from ctxagent.store.config import Config
from ctxagent.store.judgement import ReadingCache
from ctxagent.store.training import Chosen
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, read_trajectory
from ctxagent.training.data.sft_examples import is_well_cited

DEFAULT_THRESHOLD = 7


class Distillation:
    """Chooses runs. `passed_over` counts groups without a winner by reason, and `failure` is the judge's last."""

    def __init__(self, config: Config, listener: Listener) -> None:
        self._config, self._listener = config, listener
        self.passed_over: Counter[str] = Counter()
        self.failure = ""

    async def choose(self, groups: Sequence[Sequence[Path]], cache: ReadingCache | None = None) -> list[Chosen]:
        """At most one run of each group, which holds the folders of runs on one issue.

        It does not raise for the judge's sake. If that is down, the listener is told, and the groups give nothing.
        """
        winners: dict[int, Chosen] = {}

        async def settle(number: int) -> None:
            if winner := await self._winner(judge, [run for folder in groups[number] for run in _learnable(folder)]):
                winners[number] = winner

        def progress(_: str, done: int, total: int) -> None:
            self._listener(Notice(f"Judged: {done} of {total} issues", transient=True))

        async with open_judge(self._config, self._listener, None, cache) as judge:
            try:
                await run_counted(range(len(groups)), settle, judge, progress)
            except ModelError:
                self.passed_over["that the judge failed on"] += len(groups) - len(winners) - self.passed_over.total()
        if self.failure:
            self._listener(Notice(f"Nothing was chosen for the issues that the judge failed on. {self.failure}"))
        return [winners[number] for number in sorted(winners)]

    async def _winner(self, judge: Judge, runs: list[TranscribedRun]) -> Chosen | None:
        """Find the best run. The best of bad runs is not to be imitated, so it must reach the threshold too."""
        threshold = judge.settings.threshold
        if not runs:
            return self._pass_over("without a run that ended with a well-cited patch")
        if judge.form == "scalar" and threshold is None and len(runs) == 1:
            return self._pass_over("with one run, which a scalar judge can weigh only against `judge.threshold`")
        issue = whole(runs[0].log.issue)
        judgement = await judge.answers(issue, [run.text for run in runs])
        if judgement.form in ("pairwise", "ranking") and judgement.best and not judgement.failed:
            runs = [runs[index] for index in judgement.best]
            judgement = await judge.answers(issue, [run.text for run in runs], "pointwise")
        if judgement.failed:
            self.failure = next(opinion.text for opinion in judgement.opinions if opinion.outcome == "failed")
            return self._pass_over("that the judge failed on")
        if not judgement.best:
            return self._pass_over("without a readable verdict")
        index, is_scalar = judgement.best[0], judgement.form == "scalar"
        score, run = judgement.scores[index] or 0, runs[index]
        threshold = DEFAULT_THRESHOLD if threshold is None and not is_scalar else threshold
        if threshold is None and len(judgement.best) == len(runs):
            return self._pass_over("whose runs all tied")
        if threshold is not None and score < threshold:
            return self._pass_over("whose best run scored under `judge.threshold`")
        reason = shortened(f"Score {score:.3g}. {judgement.explanations[index]}".strip(), 1000)
        return Chosen(
            run=str(run.folder.resolve()), by=judge.model, reason=reason, task=run.log.task, repo=run.log.repo
        )

    def _pass_over(self, reason: str) -> Chosen | None:
        self.passed_over[reason] += 1
        return None


async def choose_runs(groups: Sequence[Sequence[Path]], config: Config, listener: Listener) -> list[Chosen]:
    """`Distillation.choose`, with a line to the listener for each reason that gave no winner."""
    distillation = Distillation(config, listener)
    chosen = await distillation.choose(groups)
    for reason, count in distillation.passed_over.items():
        listener(Notice(f"The judge chose nothing for {counted(count, 'issue')} {reason}."))
    return chosen


def _learnable(folder: Path) -> list[TranscribedRun]:
    """Read the run in `folder` if training would accept it. No other run may win."""
    try:
        runs = read_transcribed_runs([str(folder / TRAJECTORY_NAME)], ignore)
        return [run for run in runs if run.log.patch and is_well_cited(read_trajectory(folder))]
    except InputError:
        return []
