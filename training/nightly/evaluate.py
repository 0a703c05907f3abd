"""The `evaluate` stage: measuring the candidate and the incumbent on the same tasks, each as it would be served."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from itertools import islice
from pathlib import Path

from pydantic import Field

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
from ctxagent.store.night import Comparison, TaskChange
from ctxagent.store.pair import Pair
from ctxagent.store.policy import Measure
from ctxagent.store.records import write_lines
from ctxagent.store.registry import Registry
from ctxagent.store.task import Task
from ctxagent.store.trajectory_file import read_trajectory
from ctxagent.training.nightly import promotion
from ctxagent.training.nightly.context import NightContext, StageResult
from ctxagent.training.nightly.mine import new_miner, task_pairs
from ctxagent.training.nightly.promotion import Paired
from ctxagent.training.nightly.rollouts import outcomes_in, run_batch
from ctxagent.training.nightly.settings import NightSettings
from ctxagent.training.nightly.tasks import general_tasks, held_out_tasks

Models = dict[str, str]
"""The model of each side: `incumbent`, `candidate`, and at times `start`."""
Metric = Callable[[Task, Outcome, Path], bool]
"""Whether an attempt at a task, with its outcome and its folder, is a success."""


class EvaluateResult(StageResult):
    """`gate_attempts` counts the whole rounds. If there is none, nothing was compared."""

    gate_attempts: int
    general_attempts: int | None = None
    comparisons: dict[Measure, Comparison] = Field(default_factory=dict)
    changes: list[TaskChange] = Field(default_factory=list)
    threshold: float | None = None
    detectable_gain: float | None = None


async def evaluate(context: NightContext) -> EvaluateResult:
    """Compare the sides in rounds of one attempt at each task. When time runs out, the whole rounds count."""
    config, out = context.settings.gate, context.folder.evaluation
    models = {"incumbent": context.model_of(context.night.incumbent), "candidate": str(context.folder.candidate)}
    held_out, general = held_out_tasks(context.settings), await general_tasks(context)
    items: dict[Measure, list[Paired]] = {}
    rounds = 0
    async with context.time_limit("evaluate", "the evaluation"):
        while rounds < config.attempts:
            await _run_round(context, models, "held-out", held_out, rounds + 1)
            await _run_round(context, models, "general", general, rounds + 1)
            if not rounds:
                items["probe"] = await _probe(context, models, held_out + general)
            rounds += 1
    if not rounds:
        return EvaluateResult(gate_attempts=0)

    resolved = _paired(out, "held-out", held_out, rounds)
    grounded = await asyncio.to_thread(_paired, out, "held-out", held_out, rounds, _is_grounded)
    items |= {"held_out": list(resolved.values()), "grounding": list(grounded.values())}
    items["general"] = list(_paired(out, "general", general, rounds).values())
    general_attempts = None
    if resolved and promotion.compare(promotion.by_unit(resolved.values()), config).p_better <= config.threshold:
        confirmed, general_attempts = await _confirm(context, models, general, rounds)
        items |= confirmed
    if left_out := len(held_out) - len(resolved):
        context.note(f"{left_out} held-out tasks could not be graded for both sides, and are left out.")

    units = {name: promotion.by_unit(items[name]) for name in promotion.LABELS if items.get(name)}
    return EvaluateResult(
        gate_attempts=rounds,
        general_attempts=general_attempts,
        comparisons={name: promotion.compare(own, config) for name, own in units.items()},
        changes=[
            TaskChange(task=task, incumbent=float(each.incumbent), candidate=float(each.candidate))
            for task, each in resolved.items()
            if each.incumbent != each.candidate
        ],
        threshold=config.threshold,
        detectable_gain=promotion.detectable_gain(units.get("held_out", []), rounds, config),
    )


async def _confirm(
    context: NightContext, models: Models, tasks: list[Task], done: int
) -> tuple[dict[Measure, list[Paired]], int]:
    """Give the general tasks more attempts before a promotion. Return the results, and the attempts at each task.

    The base version joins in, so that small falls cannot add up over many promotions.
    """
    incumbent, out, rounds = context.night.incumbent, context.folder.evaluation, 0
    if incumbent and (root := Registry().lineage(incumbent).root):
        models = {**models, "start": context.model_of(root)}
    async with context.time_limit("evaluate", "the further attempts at the general tasks"):
        for number in range(done, promotion.CONFIRMING_ATTEMPTS * done + 1):
            await _run_round(context, models, "general", tasks, number)
            rounds = number
    results: dict[Measure, list[Paired]] = {"general": list(_paired(out, "general", tasks, rounds).values())}
    if "start" in models:
        results["since_start"] = list(_paired(out, "general", tasks, rounds, against="start").values())
    return results, max(rounds, done)


async def _run_round(context: NightContext, models: Models, name: str, tasks: list[Task], number: int) -> None:
    """Bring each side's batch up to `number` attempts at each task."""
    if not tasks:
        return
    out = context.folder.evaluation
    file = write_lines(out / f"{name}.jsonl", tasks)
    for side, model in models.items():
        config = _as_served(context.settings, model)
        if name == "held-out":
            config = updated(config, environment=context.settings.environment)
        await run_batch(context, f"The {side} on {name} tasks", model, config, file, number, out / f"{name}-{side}")


def _as_served(settings: NightSettings, model: str) -> Config:
    """Return the settings that `solve` would use with this model, but with one try and no seed.

    A shared seed would tie together results that the promotion test takes as independent.
    """
    agent = AgentConfig(tries=1, redact=True)
    if settings.gate.max_steps:
        agent = updated(agent, max_steps=settings.gate.max_steps)
    config = Config(model=updated(settings.model, seed=None), agent=agent, sandbox=settings.sandbox)
    return with_policy_config(config, Path(model))


def _is_resolved(task: Task, outcome: Outcome, folder: Path) -> bool:
    return outcome.status == "resolved"


def _is_grounded(task: Task, outcome: Outcome, folder: Path) -> bool:
    return score_against(read_trajectory(folder), fix_of(task), task.FAIL_TO_PASS).is_grounded


def _paired(
    out: Path, name: str, tasks: list[Task], rounds: int, metric: Metric = _is_resolved, against: str = "incumbent"
) -> dict[str, Paired]:
    """Read both sides' shares of successes, for each task that was graded on both."""
    known, both = {task.instance_id: task for task in tasks}, (against, "candidate")
    results: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for side in both:
        batch = BatchFolder(out / f"{name}-{side}")
        for each in outcomes_in(batch.root):
            if each.is_graded and each.attempt <= rounds and (task := known.get(each.instance_id)):
                folder = batch.attempt(each.instance_id, each.attempt)
                results[each.instance_id][side].append(metric(task, each, folder))
    return {
        task: Paired(_unit(known[task]), *(Fraction(sum(sides[side]), len(sides[side])) for side in both))
        for task, sides in results.items()
        if len(sides) == len(both)
    }


def _unit(task: Task) -> str:
    return f"{task.repo} {task.origin.function}" if task.origin else task.instance_id


async def _probe(context: NightContext, models: Models, tasks: list[Task]) -> list[Paired]:
    """Put both sides to the selection probe, on pairs that no night trains on."""
    settings, out = context.settings, context.folder.evaluation / "probe"
    if not (file := out / "pairs.jsonl").exists():
        write_lines(file, await asyncio.to_thread(_probe_pairs, context, tasks))
    if not file.stat().st_size:
        return []
    items = read_items([str(file)], None, None)

    def show(side: str, done: int, total: int) -> None:
        context.status(f"The {side} on the probe: {done} of {total} questions")

    probe, results = Probe(items, out, settings.rollouts.workers, ignore, show), []
    kept = AnswerFile(out / "answers.jsonl")
    for side, model in models.items():
        async with context.host.sampling(model, settings.model) as config:
            results.append(await probe.results(ProbedModel(side, config, "logits"), kept))
    # Two mirrored pairs share their id up to the last hyphen, and count as one unit.
    return [
        Paired(first.item.id.rpartition("-")[0], first.accuracy, second.accuracy)
        for first, second in zip(*results, strict=True)
        if first.fits and second.fits
    ]


def _probe_pairs(context: NightContext, tasks: list[Task]) -> list[Pair]:
    """Mine the incumbent's held-out runs, and make up the number from `tasks`."""
    wanted, runs = context.settings.gate.probe_pairs, context.folder.evaluation / "held-out-incumbent"
    mined = [pair for mirrored in new_miner(context, [runs], wanted).mirrored_pairs() for pair in mirrored]
    return [*mined, *islice(task_pairs(tasks), wanted - len(mined))]
