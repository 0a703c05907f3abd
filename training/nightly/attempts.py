"""Running one policy on some tasks, as a batch that resumes."""

from pathlib import Path

from ctxagent.agent.events import ignore
from ctxagent.evals.attempt import Job
from ctxagent.evals.batch import Batch
from ctxagent.evals.batch_folder import BatchFolder
from ctxagent.evals.tasks.source import TaskSet
from ctxagent.store.config import Config
from ctxagent.store.errors import CtxagentError
from ctxagent.store.evaluation import Outcome
from ctxagent.training.nightly.tonight import Tonight

MOST_FAILURES = 0.1


async def attempt_all(
    tonight: Tonight, label: str, model: str, config: Config, tasks: Path, attempts: int, out: Path
) -> None:
    """Raises CtxagentError if so many cannot be graded that the rest could mislead."""
    outcomes: list[Outcome] = []
    total = 0

    def on_start(count: int) -> None:
        nonlocal total
        total = count

    def on_outcome(outcome: Outcome) -> None:
        outcomes.append(outcome)
        resolved = sum(each.status == "resolved" for each in outcomes)
        tonight.status(f"{label}: {len(outcomes)} of {total} attempts, {resolved} resolved")

    rollouts = tonight.settings.rollouts
    async with tonight.host.sampling(model, config.model) as reached:
        job = Job(config.model_copy(update={"model": reached}), "ctxagent", rollouts.test_timeout, False, out)
        source, ray = TaskSet(str(tasks)), rollouts.ray
        await Batch(job, source, attempts, rollouts.workers, None, ray, ignore, on_start, on_outcome).run()
    if failed := [each for each in outcomes if not each.is_graded]:
        await tonight.host.check()
        if len(failed) > MOST_FAILURES * len(outcomes):
            raise CtxagentError(f"{len(failed)} of {len(outcomes)} attempts failed. The last: {failed[-1].detail}")


def outcomes_in(batch: Path) -> list[Outcome]:
    return BatchFolder(batch).outcomes() if (batch / "batch.json").exists() else []
