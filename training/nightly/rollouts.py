"""Trying the policy on tonight's tasks. That shows which it sometimes solves, and gives runs to mine."""

from collections import Counter

from ctxagent.store.records import write_lines
from ctxagent.training.nightly.attempts import attempt_all, outcomes_in
from ctxagent.training.nightly.curriculum import latest, sometimes_solved
from ctxagent.training.nightly.new_tasks import training_tasks
from ctxagent.training.nightly.tonight import Skip, Tonight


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
