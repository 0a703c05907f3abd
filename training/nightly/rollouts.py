"""The `rollouts` stage: trying the policy on tasks, to see which it sometimes solves and to get runs to mine."""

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
from ctxagent.store.evaluation import LENGTH_LIMITS, Outcome
from ctxagent.store.records import write_lines
from ctxagent.training.nightly.collect import CollectResult
from ctxagent.training.nightly.context import NightContext, SkipNight, StageResult
from ctxagent.training.nightly.curriculum import latest_results, sometimes_solved
from ctxagent.training.nightly.tasks import TasksResult, training_tasks

MAX_UNGRADED_SHARE = 0.1


class RolloutsResult(StageResult):
    """`rollouts` counts the attempts that could be graded, and `crashed_rollouts` the others."""

    rollouts: int
    resolved_rollouts: int
    crashed_rollouts: int = 0
    too_long_rollouts: int = 0
    overfit_rollouts: int = 0
    empty_rollouts: int = 0
    sometimes_solved_tasks: int
    kinds: dict[str, tuple[int, int]]


async def roll_out(context: NightContext, tasks: TasksResult, runs: CollectResult) -> RolloutsResult:
    """Attempt the new tasks a few times each. Any room that is left goes to those that were tried longest ago."""
    settings, folder = context.settings, context.folder
    history = [night.memo().solved for night in folder.earlier()]
    if not (tasks.new_tasks or runs.real_runs or sometimes_solved(latest_results(history))):
        raise SkipNight(
            "There is no new task and no new run, and no earlier task is one that the policy sometimes solves."
        )
    if not (chosen := folder.work / "tried-tasks.jsonl").exists():
        last_tried = {name: number for number, solved in enumerate(history) for name in solved}
        queue = sorted(training_tasks(settings), key=lambda task: last_tried.get(task.instance_id, -1))
        write_lines(chosen, queue[: settings.nightly.tasks])
    config = settings.recipe(train={"seed": context.seed}).for_rollouts(None)
    async with context.time_limit("rollouts", "the rollouts"):
        model = context.model_of(context.night.parent)
        await run_batch(context, "Rollouts", model, config, chosen, settings.nightly.attempts, folder.rollouts)
    outcomes = outcomes_in(folder.rollouts)
    graded = Counter(each.instance_id for each in outcomes if each.is_graded)
    resolved = Counter(each.instance_id for each in outcomes if each.status == "resolved")
    solved = {name: (resolved[name], count) for name, count in graded.items()}
    folder.update_memo(solved=solved)
    kind_of = {task.instance_id: task.origin.kind for task in training_tasks(settings) if task.origin}
    by_kind = [(kind_of.get(each.instance_id, "own"), each.status == "resolved") for each in outcomes if each.is_graded]
    return RolloutsResult(
        kinds={kind: (by_kind.count((kind, True)), n) for kind, n in Counter(kind for kind, _ in by_kind).items()},
        crashed_rollouts=len(outcomes) - graded.total(),
        too_long_rollouts=sum(bool(each.effort and each.effort.stop_reason in LENGTH_LIMITS) for each in outcomes),
        overfit_rollouts=sum(each.status == "overfit" for each in outcomes),
        empty_rollouts=sum(each.status == "empty_patch" for each in outcomes),
        rollouts=graded.total(),
        resolved_rollouts=resolved.total(),
        sometimes_solved_tasks=len(sometimes_solved(solved)),
    )


async def run_batch(
    context: NightContext, label: str, model: str, config: Config, tasks: Path, attempts: int, out: Path, whole: int = 0
) -> None:
    """Run or resume a batch of a policy's attempts, sampled on the night's host."""
    async with context.host.sampling(model, config.model) as reached:
        await run_attempts(context, label, updated(config, model=reached), tasks, attempts, out, whole)


async def run_attempts(
    context: NightContext, label: str, config: Config, tasks: Path, attempts: int, out: Path, whole: int = 0
) -> None:
    """Run or resume a batch of one model's attempts. Fail if so many cannot be graded that the rest could mislead.

    If the batch only completes a larger one, `whole` is the size of that.
    """
    outcomes: list[Outcome] = []
    total = 0

    def on_start(count: int) -> None:
        nonlocal total
        total = count

    def on_outcome(outcome: Outcome) -> None:
        outcomes.append(outcome)
        resolved = sum(each.status == "resolved" for each in outcomes)
        context.status(f"{label}: {len(outcomes)} of {total} attempts, {resolved} resolved")

    rollouts = context.settings.rollouts
    job = Job(config, "ctxagent", rollouts.test_timeout, False, out, for_training=True)
    await Batch(
        job, TaskSet(str(tasks)), attempts, rollouts.workers, None, rollouts.ray, ignore, on_start, on_outcome
    ).run()
    if failed := [each for each in outcomes if not each.is_graded]:
        await context.host.check()
        if len(failed) > MAX_UNGRADED_SHARE * max(whole, len(outcomes)):
            raise CtxagentError(f"{len(failed)} of {len(outcomes)} attempts failed. The last: {failed[-1].detail}")


def outcomes_in(batch: Path) -> list[Outcome]:
    """Read a batch's outcomes. There are none if time ran out before it began."""
    return BatchFolder(batch).outcomes() if (batch / "batch.json").exists() else []
