"""The `decide` stage: storing the candidate with its lineage, and promoting a version that passed the test."""

from datetime import UTC, datetime
from pathlib import Path

from ctxagent.common.errors import CtxagentError
from ctxagent.common.records import updated
from ctxagent.models.adapters import base_of, read_adapter
from ctxagent.store.night import Decision, Night
from ctxagent.store.policy import Lineage
from ctxagent.store.registry import OvertakenError, Registry, file_digests
from ctxagent.store.training import read_info
from ctxagent.training.nightly import promotion
from ctxagent.training.nightly.adapter_files import copy_adapter, make_blank
from ctxagent.training.nightly.context import NightContext, StageResult, code_version
from ctxagent.training.nightly.evaluate import EvaluateResult
from ctxagent.training.nightly.settings import PromotionConfig
from ctxagent.training.nightly.train import TrainStageResult

# After so many worse candidates in a row, the fault is taken to lie in what they were trained from.
MAX_SETBACKS = 3


class DecideResult(StageResult):
    """`candidate` is the stored version, and `carry` the one that the next night trains from, if not the served one."""

    candidate: str
    decision: Decision
    reason: str
    carry: str | None
    best: str | None
    setbacks: int


def decide(context: NightContext, trained: TrainStageResult, evaluation: EvaluateResult) -> DecideResult:
    """Promote the candidate, the best so far, or neither. A kill after the promotion makes this run twice."""
    night, config, registry = context.night, context.settings.gate, Registry()
    if file_digests(context.folder.candidate) != trained.candidate_files:
        raise CtxagentError("The candidate's files changed while it was evaluated. The next run makes it again.")
    candidate = registry.add(context.folder.candidate, _lineage(context, evaluation)).id

    unchanged = DecideResult(
        candidate=candidate, decision="rejected", reason="", carry=night.carry, best=night.best, setbacks=night.setbacks
    )
    if not evaluation.gate_attempts:
        reason = "The time budget ran out before it had been compared. Raise --hours, or lower `gate.tasks`."
        return updated(unchanged, reason=reason)
    standing, reason = promotion.assess(evaluation.comparisons, config)
    has_fallen = standing == "worse" or promotion.falls_behind(evaluation.lead or 0, config)
    winner = candidate if standing == "better" else None
    if challenger := evaluation.challenger:
        earlier = promotion.assess(evaluation.challenger_comparisons, config)
        reason = f"{candidate}: {reason} {challenger}, the best so far, over all its nights: {earlier.reason}"
        winner = challenger if earlier.standing == "better" else None
    if winner:
        if not _promote(winner, night):
            cause = "But the served policy was changed during the night, and it was not compared with that one."
            return updated(unchanged, reason=f"{reason} {cause}")
        carry = None if winner == candidate or has_fallen else candidate
        return DecideResult(candidate=candidate, decision="promoted", reason=reason, carry=carry, best=None, setbacks=0)
    if context.given:
        return updated(unchanged, reason=reason)

    setbacks = night.setbacks + 1 if has_fallen else 0
    best = _best_so_far(night.best, candidate, evaluation, config)
    fallback = best if setbacks < MAX_SETBACKS else None
    if has_fallen:
        behind = "" if standing == "worse" else f" {candidate} has fallen behind {night.best}."
        reason += f"{behind} The next night trains from {fallback or 'the served policy'}."
    else:
        reason += f" {candidate} is not shown to be worse, so the next night trains on from it."
    carry = fallback if has_fallen else candidate
    return updated(unchanged, reason=reason, carry=carry, best=best, setbacks=setbacks % MAX_SETBACKS)


def _best_so_far(best: str | None, candidate: str, evaluation: EvaluateResult, config: PromotionConfig) -> str | None:
    if evaluation.challenger and not promotion.is_promising(evaluation.challenger_comparisons, config):
        best = None
    promising = candidate if promotion.is_promising(evaluation.comparisons, config) else None
    return promotion.best_so_far(best, promising, evaluation.lead or 0, evaluation.nights_of_the_best or 1)


def _promote(winner: str, night: Night) -> bool:
    """Serve `winner`, unless someone has changed the served policy during the night."""
    registry = Registry()
    try:
        if not (current := registry.promotions().current) or current.policy != winner:
            registry.promote(winner, "night", over=night.served_before)
    except OvertakenError:
        return False
    return True


def _lineage(context: NightContext, evaluation: EvaluateResult) -> Lineage:
    night, folder = context.night, context.folder
    base = base_of(str(folder.candidate))
    root = _base_version(context, base)
    trainings = {out.name: info for out in (folder.imitation, folder.training) if (info := read_info(out))}
    used = {name: {"digest": info.data, **info.counts} for name, info in trainings.items()}
    return Lineage(
        kind="given" if context.given else "trained",
        created_at=datetime.now(UTC),
        base=base,
        source=str(context.given or ""),
        root=root,
        parent=None if context.given else night.parent or root,
        night=night.number,
        code=code_version(),
        seed=None if context.given else context.seed,
        recipe=night.settings,
        data={"repos": night.repos, **used},
        scores={name: each.candidate for name, each in evaluation.comparisons.items() if name != "since_start"},
    )


def _base_version(context: NightContext, base: str) -> str:
    """Find or store the version that the first promotion replaces, so that a rollback has one to go to."""
    night, registry = context.night, Registry()
    if night.incumbent:
        return registry.lineage(night.incumbent).root or night.incumbent
    start, files = Path(night.start), context.folder.work / "start"
    if read_adapter(night.start):
        copy_adapter(start, files, start)
    elif known := [each for each in registry.versions() if each.kind == "start" and each.source == night.start]:
        return known[0].id
    else:
        copy_adapter(context.folder.candidate, files, start)
        make_blank(files)
    return registry.add(files, Lineage(kind="start", created_at=datetime.now(UTC), base=base, source=night.start)).id
