"""Measuring the candidate and the incumbent on the same tasks, on the same night, each as it would be served."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from itertools import islice
from pathlib import Path

from ctxagent.common.events import ignore
from ctxagent.common.records import updated
from ctxagent.evals.batch.folder import BatchFolder
from ctxagent.evals.grounding.score import fix_of, score_against
from ctxagent.evals.probe.items import read_items
from ctxagent.evals.probe.probed_models import ProbedModel
from ctxagent.evals.probe.run import AnswerFile, Probe
from ctxagent.store.config import AgentConfig, Config
from ctxagent.store.config_sources import with_policy_config
from ctxagent.store.evaluation import Outcome
from ctxagent.store.night import TaskChange
from ctxagent.store.pair import Pair
from ctxagent.store.policy import Measure
from ctxagent.store.records import write_lines
from ctxagent.store.registry import Registry
from ctxagent.store.task import Task
from ctxagent.store.trajectory_file import read_trajectory
from ctxagent.training.nightly import promotion as gate
from ctxagent.training.nightly.context import Tonight
from ctxagent.training.nightly.mine import new_miner, task_pairs
from ctxagent.training.nightly.promotion import Paired
from ctxagent.training.nightly.rollouts import attempt_all, outcomes_in
from ctxagent.training.nightly.tasks import general_tasks, held_out_tasks

Test = Callable[[Task, Outcome, Path], bool]


async def evaluate(tonight: Tonight) -> None:
    """In rounds of one attempt at each task. When time runs out, the rounds that all sides finished count."""
    config, folder = tonight.settings.gate, tonight.folder
    models = {"incumbent": tonight.model(tonight.record.incumbent), "candidate": str(folder.candidate)}
    held_out, general, rounds = held_out_tasks(tonight), await general_tasks(tonight), 0
    items: dict[Measure, list[Paired]] = {}
    async with tonight.in_time("evaluate", "the evaluation"):
        while rounds < config.attempts:
            await _one_round(tonight, models, "held-out", held_out, rounds + 1)
            await _one_round(tonight, models, "general", general, rounds + 1)
            if not rounds:
                runs = folder.evaluation / "held-out-incumbent"
                items["probe"] = await probe_both(tonight, models, runs, held_out + general)
            rounds += 1
    tonight.count(gate_attempts=rounds)
    if not rounds:
        return
    resolved = _paired(tonight, "held-out", held_out, rounds)
    grounded = await asyncio.to_thread(_paired, tonight, "held-out", held_out, rounds, _is_grounded)
    items |= {"held_out": list(resolved.values()), "grounding": list(grounded.values())}
    items["general"] = list(_paired(tonight, "general", general, rounds).values())
    if resolved and gate.compare(gate.by_unit(resolved.values()), config).p_better <= config.threshold:
        items |= await _confirm(tonight, models, general, rounds)
    units = {name: gate.by_unit(items[name]) for name in gate.LABELS if items.get(name)}
    changed = {name: each for name, each in resolved.items() if each.incumbent != each.candidate}
    tonight.update(
        comparisons={name: gate.compare(own, config) for name, own in units.items()},
        changes=[
            TaskChange(task=n, incumbent=float(p.incumbent), candidate=float(p.candidate)) for n, p in changed.items()
        ],
        threshold=config.threshold,
        detectable_gain=gate.detectable_gain(units.get("held_out", []), rounds, config),
    )
    if left_out := len(held_out) - len(resolved):
        tonight.note(f"{left_out} held-out tasks could not be graded for both sides, and are left out.")


async def _confirm(
    tonight: Tonight, models: dict[str, str], tasks: list[Task], done: int
) -> dict[Measure, list[Paired]]:
    """Before a promotion the general tasks get more attempts. The start joins in, so that small falls cannot add up."""
    incumbent, rounds = tonight.record.incumbent, 0
    if incumbent and (root := Registry().lineage(incumbent).root):
        models = {**models, "start": tonight.model(root)}
    async with tonight.in_time("evaluate", "the further attempts at the general tasks"):
        for number in range(done, gate.CONFIRMING_ATTEMPTS * done + 1):
            await _one_round(tonight, models, "general", tasks, number)
            rounds = number
    tonight.count(general_attempts=max(rounds, done))
    results: dict[Measure, list[Paired]] = {"general": list(_paired(tonight, "general", tasks, rounds).values())}
    if "start" in models:
        results["since_start"] = list(_paired(tonight, "general", tasks, rounds, against="start").values())
    return results


async def _one_round(tonight: Tonight, models: dict[str, str], name: str, tasks: list[Task], number: int) -> None:
    folder, settings = tonight.folder.evaluation, tonight.settings
    for side, model in models.items() if tasks else ():
        config = _as_served(tonight, model)
        config = updated(config, environment=settings.environment) if name == "held-out" else config
        file, label = write_lines(folder / f"{name}.jsonl", tasks), f"The {side} on {name} tasks"
        await attempt_all(tonight, label, model, config, file, number, folder / f"{name}-{side}")


def _as_served(tonight: Tonight, model: str) -> Config:
    """With one try. There is no seed: a shared one would tie together results that the test takes as independent."""
    settings, limit = tonight.settings, tonight.settings.gate.max_steps
    agent = AgentConfig.model_validate({"tries": 1, "redact": True} | ({"max_steps": limit} if limit else {}))
    config = Config(model=updated(settings.model, seed=None), agent=agent, sandbox=settings.sandbox)
    return with_policy_config(config, Path(model))


def _is_resolved(task: Task, outcome: Outcome, folder: Path) -> bool:
    return outcome.status == "resolved"


def _is_grounded(task: Task, outcome: Outcome, folder: Path) -> bool:
    return score_against(read_trajectory(folder), fix_of(task), task.FAIL_TO_PASS).is_grounded


def _paired(
    tonight: Tonight, name: str, tasks: list[Task], rounds: int, test: Test = _is_resolved, against: str = "incumbent"
) -> dict[str, Paired]:
    """By task, for those that were graded on both sides."""
    known, both = {task.instance_id: task for task in tasks}, (against, "candidate")
    results: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for side in both:
        batch = BatchFolder(tonight.folder.evaluation / f"{name}-{side}")
        for each in outcomes_in(batch.root):
            if each.is_graded and each.attempt <= rounds and (task := known.get(each.instance_id)):
                results[each.instance_id][side].append(test(task, each, batch.attempt(each.instance_id, each.attempt)))
    return {
        task: Paired(_unit(known[task]), *(Fraction(sum(sides[side]), len(sides[side])) for side in both))
        for task, sides in results.items()
        if len(sides) == len(both)
    }


def _unit(task: Task) -> str:
    return f"{task.repo} {task.origin.function}" if task.origin else task.instance_id


async def probe_both(tonight: Tonight, models: dict[str, str], runs: Path, tasks: list[Task]) -> list[Paired]:
    """The pairs come from the held-out `runs`, and where those give too few, from `tasks`."""
    settings, out = tonight.settings, tonight.folder.evaluation / "probe"
    if not (file := out / "pairs.jsonl").exists():
        write_lines(file, await asyncio.to_thread(_pairs, tonight, runs, tasks))
    if not file.stat().st_size:
        return []
    items = read_items([str(file)], None, None)

    def show(side: str, done: int, total: int) -> None:
        tonight.status(f"The {side} on the probe: {done} of {total} questions")

    probe, results = Probe(items, out, settings.rollouts.workers, ignore, show), []
    kept = AnswerFile(out / "answers.jsonl")
    for side, model in models.items():
        async with tonight.host.sampling(model, settings.model) as config:
            results.append(await probe.results(ProbedModel(side, config, "logits"), kept))
    # The two pairs of a couple mirror each other, so they count as one.
    return [
        Paired(first.item.id.rpartition("-")[0], first.accuracy, second.accuracy)
        for first, second in zip(*results, strict=True)
        if first.fits and second.fits
    ]


def _pairs(tonight: Tonight, runs: Path, tasks: list[Task]) -> list[Pair]:
    wanted = tonight.settings.gate.probe_pairs
    mined = [pair for couple in new_miner(tonight, [runs], wanted).mirrored_pairs() for pair in couple]
    return [*mined, *islice(task_pairs(tasks), wanted - len(mined))]
