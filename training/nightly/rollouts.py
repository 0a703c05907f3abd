"""Trying the policy on tonight's tasks. That shows which it sometimes solves, and gives runs to mine."""

from collections import Counter
from pathlib import Path

from ctxagent.common.errors import CtxagentError
from ctxagent.common.events import ignore
from ctxagent.common.records import updated
from ctxagent.evals.batch.attempt import Job
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.evals.batch.run import Batch
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.store.config import Config
from ctxagent.store.evaluation import Outcome
from ctxagent.store.records import write_lines
from ctxagent.training.nightly.context import Skip, Tonight
from ctxagent.training.nightly.curriculum import latest, sometimes_solved
from ctxagent.training.nightly.tasks import training_tasks


async def roll_out(tonight: Tonight) -> None:
    """New tasks go first. Any room that is left goes to those that were tried longest ago."""
    settings, folder, counts = tonight.settings, tonight.folder, tonight.record.counts
    history = [night.memo().solved for night in folder.earlier()]
    if not (counts.get("new_tasks") or counts.get("real_runs") or sometimes_solved(latest(history))):
        raise Skip("There is no new task and no new run, and no earlier task is one that the policy sometimes solves.")
    if not (chosen := folder.work / "tried-tasks.jsonl").exists():
        last_tried = {name: number for number, solved in enumerate(history) for name in solved}
        tasks = sorted(training_tasks(tonight), key=lambda task: last_tried.get(task.instance_id, -1))
        write_lines(chosen, tasks[: settings.nightly.tasks])
    config = settings.recipe(train={"seed": tonight.seed}).for_rollouts(None)
    async with tonight.in_time("rollouts", "the rollouts"):
        model = tonight.model(tonight.record.parent)
        await attempt_all(tonight, "Rollouts", model, config, chosen, settings.nightly.attempts, folder.rollouts)
    outcomes = outcomes_in(folder.rollouts)
    graded = Counter(each.instance_id for each in outcomes if each.is_graded)
    resolved = Counter(each.instance_id for each in outcomes if each.status == "resolved")
    solved = {name: (resolved[name], count) for name, count in graded.items()}
    folder.note(solved=solved)
    mixed = len(sometimes_solved(solved))
    tonight.count(rollouts=graded.total(), resolved_rollouts=resolved.total(), sometimes_solved_tasks=mixed)


MAX_UNGRADED_SHARE = 0.1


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
        job = Job(updated(config, model=reached), "ctxagent", rollouts.test_timeout, False, out)
        source, ray = TaskSet(str(tasks)), rollouts.ray
        await Batch(job, source, attempts, rollouts.workers, None, ray, ignore, on_start, on_outcome).run()
    if failed := [each for each in outcomes if not each.is_graded]:
        await tonight.host.check()
        if len(failed) > MAX_UNGRADED_SHARE * len(outcomes):
            raise CtxagentError(f"{len(failed)} of {len(outcomes)} attempts failed. The last: {failed[-1].detail}")


def outcomes_in(batch: Path) -> list[Outcome]:
    return BatchFolder(batch).outcomes() if (batch / "batch.json").exists() else []
