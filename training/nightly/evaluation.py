"""Measuring the candidate and the incumbent on the same tasks, with the same settings, on the same night."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

from ctxagent.evals.batch_folder import BatchFolder
from ctxagent.evals.grounding import fix_of, score_against
from ctxagent.evals.tasks.source import Selection, TaskSet
from ctxagent.store.config import Config
from ctxagent.store.config_sources import with_policy_config
from ctxagent.store.errors import InputError
from ctxagent.store.evaluation import Outcome
from ctxagent.store.night import Change, nightly_root
from ctxagent.store.policy import Measure
from ctxagent.store.task import Task
from ctxagent.store.trajectory_file import read_trajectory
from ctxagent.training.nightly import gate
from ctxagent.training.nightly.attempts import attempt_all
from ctxagent.training.nightly.gate import Paired
from ctxagent.training.nightly.new_tasks import forget_tasks, held_out_tasks, write_lines
from ctxagent.training.nightly.probing import probe_both
from ctxagent.training.nightly.rollouts import outcomes_in
from ctxagent.training.nightly.tonight import Tonight
from ctxagent.training.practice.build import Practice

SIDES = ("incumbent", "candidate")

Test = Callable[[Task, Outcome, Path], bool]


async def evaluate(tonight: Tonight) -> None:
    """In rounds of one attempt at each task. When time runs out, the rounds that both sides finished count."""
    settings, folder = tonight.settings, tonight.folder
    models = dict(zip(SIDES, (tonight.model(tonight.record.incumbent), str(folder.candidate)), strict=True))
    held_out, general, probe, rounds = held_out_tasks(tonight), list[Task](), list[Paired](), 0
    async with tonight.in_time("evaluate", "the evaluation"):
        general = await _general_tasks(tonight)
        while rounds < settings.gate.attempts:
            for name, tasks in (("held-out", held_out), ("general", general)):
                await _one_round(tonight, models, name, tasks, rounds + 1)
            if not rounds:
                probe = await probe_both(tonight, models, folder.evaluation / "held-out-incumbent", held_out + general)
            rounds += 1
    tonight.count(gate_attempts=rounds)
    if rounds:
        await asyncio.to_thread(_compare, tonight, held_out, general, probe, rounds)


def _compare(tonight: Tonight, held_out: list[Task], general: list[Task], probe: list[Paired], rounds: int) -> None:
    folder, config = tonight.folder.evaluation, tonight.settings.gate
    resolved = _paired(folder, "held-out", held_out, rounds, _is_resolved)
    items: dict[Measure, list[Paired]] = {
        "held_out": list(resolved.values()),
        "general": list(_paired(folder, "general", general, rounds, _is_resolved).values()),
        "grounding": list(_paired(folder, "held-out", held_out, rounds, _is_grounded).values()),
        "probe": probe,
    }
    units = {name: gate.by_unit(own) for name, own in items.items() if own}
    changed = {name: each for name, each in resolved.items() if each.incumbent != each.candidate}
    tonight.update(
        comparisons={name: gate.compare(own, config) for name, own in units.items()},
        changes=[
            Change(task=n, incumbent=float(p.incumbent), candidate=float(p.candidate)) for n, p in changed.items()
        ],
        threshold=config.threshold,
        detectable_gain=gate.detectable_gain(units.get("held_out", []), rounds, config),
    )
    if left_out := len(held_out) - len(resolved):
        tonight.note(f"{left_out} held-out tasks could not be graded for both sides, and are left out.")
    gone = {each.instance_id for each in outcomes_in(folder / "held-out-incumbent") if each.status == "malformed"}
    forget_tasks([*config.splits], gone)


async def _one_round(tonight: Tonight, models: dict[str, str], name: str, tasks: list[Task], number: int) -> None:
    """There is no seed: a shared one would tie the tasks' results together, and the test takes them as independent."""
    settings, folder = tonight.settings, tonight.folder
    plain = Config(model=settings.model, agent=settings.agent, sandbox=settings.sandbox)
    config = with_policy_config(plain, folder.candidate)
    config = config.model_copy(update={"model": config.model.model_copy(update={"seed": None})})
    if name == "held-out":
        config = config.model_copy(update={"environment": settings.environment})
    for side, model in models.items() if tasks else ():
        file, label = write_lines(folder.evaluation / f"{name}.jsonl", tasks), f"The {side} on {name} tasks"
        await attempt_all(tonight, label, model, config, file, number, folder.evaluation / f"{name}-{side}")


async def _general_tasks(tonight: Tonight) -> list[Task]:
    """They are copied when first used, so that they stay the same from night to night."""
    config = tonight.settings.gate
    name = f"general-{Path(config.general).stem}-{config.general_tasks}.jsonl"
    if not (fixed := nightly_root() / "tasks" / name).exists():
        source = config.general
        if source == "practice":
            tonight.status("Making the general tasks, once")
            source = str(await Practice(config.general_tasks, tonight.settings, tonight.listener).tasks("dev"))
        if not (tasks := list(TaskSet(source, Selection(limit=config.general_tasks)))):
            raise InputError(f"`gate.general` names {source}, which holds no usable task. Name another.")
        write_lines(fixed, tasks)
    return list(TaskSet(str(fixed)))


def _paired(folder: Path, name: str, tasks: list[Task], rounds: int, test: Test) -> dict[str, Paired]:
    """By task, for those that were graded on both sides."""
    known = {task.instance_id: task for task in tasks}
    results: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for side in SIDES:
        batch = BatchFolder(folder / f"{name}-{side}")
        for each in outcomes_in(batch.root):
            if each.is_graded and each.attempt <= rounds and (task := known.get(each.instance_id)):
                results[each.instance_id][side].append(test(task, each, batch.attempt(each.instance_id, each.attempt)))
    return {
        task: Paired(_unit(known[task]), *(Fraction(sum(sides[side]), len(sides[side])) for side in SIDES))
        for task, sides in results.items()
        if len(sides) == len(SIDES)
    }


def _unit(task: Task) -> str:
    return f"{task.repo} {task.origin.function}" if task.origin else task.instance_id


def _is_resolved(task: Task, outcome: Outcome, folder: Path) -> bool:
    return outcome.status == "resolved"


def _is_grounded(task: Task, outcome: Outcome, folder: Path) -> bool:
    return score_against(read_trajectory(folder), fix_of(task), task.FAIL_TO_PASS).is_grounded
