"""The `evaluate` stage: measuring the candidate, and the best version so far, against the incumbent."""

import asyncio
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import Field

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import CtxagentError, DiskFullError
from ctxagent.common.events import ignore
from ctxagent.common.records import updated
from ctxagent.evals.probe.items import read_items
from ctxagent.evals.probe.probed_models import ProbedModel
from ctxagent.evals.probe.run import AnswerFile, Probe
from ctxagent.store.config import AgentConfig, Config
from ctxagent.store.config_sources import with_policy_config
from ctxagent.store.night import Comparison, TaskChange, nightly_root
from ctxagent.store.pair import Pair
from ctxagent.store.policy import Measure, Score
from ctxagent.store.records import write_lines
from ctxagent.store.registry import LINEAGE_NAME, Registry, file_digests
from ctxagent.store.task import Task
from ctxagent.training.nightly import promotion
from ctxagent.training.nightly.context import NightContext, StageResult, code_version
from ctxagent.training.nightly.mine import task_pairs
from ctxagent.training.nightly.promotion import Paired
from ctxagent.training.nightly.results import AttemptResult, PolicyResults, TaskGroup, unit_of
from ctxagent.training.nightly.rollouts import run_batch
from ctxagent.training.nightly.settings import NightSettings
from ctxagent.training.nightly.tasks import general_tasks, held_out_tasks, recent_fixes
from ctxagent.training.pairs.evidence import evidence_pairs

Side = Literal["incumbent", "candidate", "best", "start"]


class EvaluateResult(StageResult):
    """`gate_attempts` counts the candidate's whole rounds. If there is none, nothing was compared."""

    gate_attempts: int
    general_attempts: int | None = None
    comparisons: dict[Measure, Comparison] = Field(default_factory=dict)
    changes: list[TaskChange] = Field(default_factory=list)
    threshold: float | None = None
    detectable_gain: float | None = None
    lead: float | None = None
    nights_of_the_best: int | None = None
    challenger: str | None = None
    challenger_comparisons: dict[Measure, Comparison] = Field(default_factory=dict)
    recent_fixes: dict[str, Score] = Field(default_factory=dict)


async def evaluate(context: NightContext) -> EvaluateResult:
    """Measure the candidate. Unless that wins or leads, add to the evidence on the best version so far."""
    config, best = context.settings.gate, None if context.given else context.night.best
    trial = Trial(context, {"held-out": held_out_tasks(context.settings), "general": await general_tasks(context)})
    if not (rounds := await trial.measure("candidate")):
        return EvaluateResult(gate_attempts=0)
    comparisons, resolved = trial.comparisons("candidate"), trial.paired("held-out", "candidate")
    if left_out := len(trial.tasks["held-out"]) - len(resolved):
        context.note(f"{left_out} held-out tasks could not be graded for both sides, and are left out.")
    result = EvaluateResult(
        gate_attempts=rounds,
        general_attempts=trial.results("candidate").rounds_tonight("general"),
        comparisons=comparisons,
        changes=list(trial.changes()),
        threshold=config.threshold,
        detectable_gain=promotion.detectable_gain(promotion.by_unit(resolved.values()), config),
        lead=trial.lead() if best else None,
        nights_of_the_best=trial.results("best").earlier_nights() if best else None,
    )
    has_won = promotion.assess(comparisons, config).standing == "better"
    if (
        result.lead is not None
        and not has_won
        and not promotion.replaces_best(result.lead, result.nights_of_the_best or 1)
        and await trial.measure("best")
    ):
        result = updated(result, challenger=best, challenger_comparisons=trial.comparisons("best"))
    return updated(result, recent_fixes=await trial.on_recent_fixes())


class Trial:
    """Tonight's attempts by each side. A side's nth attempt at a task is compared with the incumbent's nth."""

    def __init__(self, context: NightContext, tasks: dict[TaskGroup, list[Task]]) -> None:
        self._context, self.tasks, night = context, tasks, context.night
        self._models: dict[Side, str] = {"incumbent": context.model_of(night.incumbent)}
        self._models["candidate"] = str(context.folder.candidate)
        if night.best and not context.given:
            self._models["best"] = context.model_of(night.best)
        if night.incumbent and (root := Registry().lineage(night.incumbent).root):
            self._models["start"] = context.model_of(root)
        self._results = {side: PolicyResults(self._key(model), night.number) for side, model in self._models.items()}
        self._probed: dict[Side, list[Paired]] = {}
        self._confirmed: set[Side] = set()

    def results(self, side: Side) -> PolicyResults:
        return self._results[side]

    async def measure(self, side: Side) -> int:
        """Run tonight's rounds, and count those that both sides finished in time."""
        config, rounds = self._context.settings.gate, 0
        parts = 2 if side == "candidate" and "best" in self._models else 1
        async with self._context.time_limit("evaluate", f"the evaluation of the {side}", parts):
            while rounds < config.attempts:
                await self._round("held-out", side, rounds + 1, ["incumbent"])
                await self._round("general", side, rounds + 1, ["incumbent"])
                if not rounds:
                    self._probed[side] = await self._probe(side)
                rounds += 1
        held_out = self.comparisons(side).get("held_out")
        if rounds and held_out and promotion.is_better(held_out, config):
            await self._confirm(side, rounds)
        return rounds

    async def _confirm(self, side: Side, done: int) -> None:
        """Give the general tasks more attempts. The base version joins in, so that small falls cannot add up."""
        others: list[Side] = ["incumbent", "start"] if "start" in self._models else ["incumbent"]
        self._confirmed.add(side)
        async with self._context.time_limit("evaluate", "the further attempts at the general tasks"):
            for number in range(done + 1, promotion.CONFIRMING_ATTEMPTS * done + 1):
                await self._round("general", side, number, others)

    def comparisons(self, side: Side) -> dict[Measure, Comparison]:
        has_start = side in self._confirmed and "start" in self._models
        items = {
            "held_out": self.paired("held-out", side).values(),
            "general": self.paired("general", side).values(),
            "since_start": self.paired("general", side, against="start").values() if has_start else (),
            "grounding": self.paired("held-out", side, grounding=True).values(),
            "probe": self._probed.get(side, ()),
        }
        if has_start and not items["since_start"]:  # Time ran out before the general tasks were confirmed.
            items["general"] = ()
        config = self._context.settings.gate
        units = {name: promotion.by_unit(items[name]) for name in promotion.LABELS if items[name]}
        comparisons = {name: promotion.compare(own, config) for name, own in units.items()}
        if "held_out" in comparisons:  # Retired tasks still count, since an e-value that forgets losses is not valid.
            looks = self._results[side].looks(self._results["incumbent"])
            comparisons["held_out"] = promotion.pooled(comparisons["held_out"], looks, config)
        return comparisons

    def paired(
        self, group: TaskGroup, side: Side, *, against: Side = "incumbent", grounding: bool = False
    ) -> dict[str, Paired]:
        """Sum up both sides' attempts at each task that both have tried."""
        return {
            task.instance_id: Paired.of(
                unit_of(task),
                [(a.grounded, b.grounded) if grounding else (a.resolved, b.resolved) for a, b in attempts],
            )
            for task, attempts in self._side_by_side(group, against, side)
        }

    def changes(self) -> Iterator[TaskChange]:
        """Yield each held-out task that the candidate gained or lost, with two runs that show it."""
        for task, attempts in self._side_by_side("held-out", "incumbent", "candidate"):
            before, after = (fmean(each.resolved for each in side) for side in zip(*attempts, strict=True))
            if before != after:
                shown = next((a, b) for a, b in attempts if a.resolved != b.resolved == (after > before))
                first, second = (str(each.run.relative_to(nightly_root())) for each in shown)
                yield TaskChange(task=task.instance_id, incumbent=before, candidate=after, runs=(first, second))

    def lead(self) -> float:
        """Measure how far the candidate is ahead of the best version so far on the held-out tasks."""
        ours, theirs = (self._attempts("held-out", side) for side in ("candidate", "best"))
        shares = (
            [fmean(each.resolved for each in side[name]) for side in (ours, theirs)] for name in ours if name in theirs
        )
        return promotion.lead([own - other for own, other in shares])

    async def on_recent_fixes(self) -> dict[str, Score]:
        """Try the served and the best version once on each real fix that was committed after they were trained."""
        context, scores = self._context, {}
        versions: dict[Side, str | None] = {"incumbent": context.night.incumbent, "best": context.night.best}
        async with context.time_limit("evaluate", "the attempts at recent fixes"):
            for side in (side for side in versions if side in self._models):
                tasks = self.tasks["recent"] = recent_fixes(context, versions[side])
                tried = self._attempts("recent", side)
                try:
                    await self._run("recent", side, [task for task in tasks if task.instance_id not in tried])
                except DiskFullError:
                    raise
                except CtxagentError as error:  # They have no say in promotion, so they must not hold one up.
                    context.note(f"The recent fixes could not be tried. {error}")
                if tried := self._attempts("recent", side):
                    scores[versions[side] or "start"] = promotion.score(
                        [Fraction(each[0].resolved) for each in tried.values()]
                    )
        return scores

    async def _round(self, group: TaskGroup, side: Side, number: int, others: list[Side]) -> None:
        """Make sure that `side` has had tonight's round `number`. The `others` run only what they lack to match it."""
        if self._results[side].rounds_tonight(group) < number:
            await self._run(group, side, self.tasks[group])
        own = self._attempts(group, side)
        for other in others:
            tried = self._attempts(group, other)
            lacking = [task for task in self.tasks[group] if len(tried[task.instance_id]) < len(own[task.instance_id])]
            await self._run(group, other, lacking)

    async def _run(self, group: TaskGroup, side: Side, tasks: list[Task]) -> None:
        if not tasks:
            return
        context, model, results = self._context, self._models[side], self._results[side]
        config = _as_served(context.settings, model)
        if group != "general":
            config = updated(config, environment=context.settings.environment)
        out = results.folder(group, results.rounds_tonight(group) + 1)
        file = write_lines(context.folder.evaluation / "round.jsonl", tasks)
        await run_batch(context, f"The {side} on {group} tasks", model, config, file, 1, out, len(self.tasks[group]))
        await asyncio.to_thread(results.close_round, out, tasks)

    def _attempts(self, group: TaskGroup, side: Side) -> dict[str, list[AttemptResult]]:
        return self._results[side].attempts(group, self.tasks[group])

    def _side_by_side(
        self, group: TaskGroup, first: Side, second: Side
    ) -> Iterator[tuple[Task, list[tuple[AttemptResult, AttemptResult]]]]:
        ours, theirs = self._attempts(group, first), self._attempts(group, second)
        for task in self.tasks[group]:
            if attempts := list(zip(ours[task.instance_id], theirs[task.instance_id], strict=False)):
                yield task, attempts

    def _key(self, model: str) -> str:
        """Digest all that decides a policy's results. They start afresh with a promotion, whose winner was lucky."""
        context = self._context
        files = {name: digest for name, digest in file_digests(Path(model)).items() if LINEAGE_NAME not in name}
        served = _as_served(context.settings, model).model_dump(mode="json", exclude={"model": {"name", "base_url"}})
        setting = context.settings.environment.model_dump(), context.night.on_vllm, context.night.served_before
        limits = context.settings.rollouts.test_timeout, context.settings.serve.model_dump(mode="json")
        # A candidate that equals the incumbent must still make attempts of its own.
        is_incumbent = model == self._models["incumbent"]
        return digest_of_value((files or model, is_incumbent, served, setting, limits, code_version()), 16)

    async def _probe(self, side: Side) -> list[Paired]:
        """Put a side and the incumbent to the selection probe, on pairs that no night trains on."""
        context, out = self._context, self._context.folder.evaluation / "probe"
        if not (file := out / "pairs.jsonl").exists():
            write_lines(file, await asyncio.to_thread(self._probe_pairs))
        if not file.stat().st_size:
            return []

        def show(side: str, done: int, total: int) -> None:
            context.status(f"The {side} on the probe: {done} of {total} questions")

        probe = Probe(read_items([str(file)], None, None), out, context.settings.rollouts.workers, ignore, show)
        kept, results = AnswerFile(out / "answers.jsonl"), []
        for each in ("incumbent", side):
            async with context.host.sampling(self._models[each], context.settings.model) as config:
                results.append(await probe.results(ProbedModel(each, config, "logits"), kept))
        # Two mirrored pairs share their id up to the last hyphen, and count as one unit.
        return [
            Paired.of(first.item.id.rpartition("-")[0], [(first.accuracy, second.accuracy)])
            for first, second in zip(*results, strict=True)
            if first.fits and second.fits
        ]

    def _probe_pairs(self) -> list[Pair]:
        settings, held_out = self._context.settings, self.tasks["held-out"]
        hard = chain.from_iterable(evidence_pairs(held_out, {}, settings.pair_tokens))
        return list(islice(chain(hard, task_pairs(held_out + self.tasks["general"])), settings.gate.probe_pairs))


def _as_served(settings: NightSettings, model: str) -> Config:
    """Return the settings that `solve` would use with this model, but with one try and no seed.

    A shared seed would tie together results that the promotion test takes as independent.
    """
    agent = AgentConfig(tries=1, redact=True)
    if settings.gate.max_steps:
        agent = updated(agent, max_steps=settings.gate.max_steps)
    config = Config(model=updated(settings.model, seed=None), agent=agent, sandbox=settings.sandbox)
    return with_policy_config(config, Path(model))
