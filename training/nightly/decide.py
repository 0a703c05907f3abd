"""The `decide` stage: storing the candidate with its lineage, and promoting it if it passes the promotion test."""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from ctxagent.common.digests import digest
from ctxagent.common.errors import CtxagentError
from ctxagent.models.adapters import base_of, read_adapter
from ctxagent.store.night import Decision
from ctxagent.store.policy import Lineage
from ctxagent.store.registry import OvertakenError, Registry, file_digests
from ctxagent.store.training import read_info
from ctxagent.training.nightly import promotion
from ctxagent.training.nightly.adapter_files import copy_adapter, make_blank
from ctxagent.training.nightly.context import NightContext, StageResult
from ctxagent.training.nightly.evaluate import EvaluateResult
from ctxagent.training.nightly.train import TrainStageResult

# After so many worse candidates in a row, the fault is taken to lie in what they were trained from.
MAX_SETBACKS = 3


class DecideResult(StageResult):
    """`candidate` is the stored version, and `carry` the one that the next night trains from, if not the served one."""

    candidate: str
    decision: Decision
    reason: str
    carry: str | None
    setbacks: int


def decide(context: NightContext, trained: TrainStageResult, evaluation: EvaluateResult) -> DecideResult:
    """Promote or reject the candidate. This can run twice, since a kill can come between a promotion and its record."""
    night, registry = context.night, Registry()
    if file_digests(context.folder.candidate) != trained.candidate_files:
        raise CtxagentError("The candidate's files changed while it was evaluated. The next run makes it again.")
    candidate = registry.add(context.folder.candidate, _lineage(context, evaluation)).id

    def rejected(reason: str, carry: str | None = night.carry, setbacks: int = night.setbacks) -> DecideResult:
        return DecideResult(candidate=candidate, decision="rejected", reason=reason, carry=carry, setbacks=setbacks)

    if not evaluation.gate_attempts:
        return rejected("The time budget ran out before it had been compared. Raise --hours, or lower `gate.tasks`.")
    standing, reason = promotion.assess(evaluation.comparisons, context.settings.gate)
    if standing == "better":
        try:
            if not (current := registry.promotions().current) or current.policy != candidate:
                registry.promote(candidate, "night", over=night.served_before)
        except OvertakenError:
            return rejected(
                f"{reason} But the served policy was changed during the night, and it was not compared with that one."
            )
        return DecideResult(candidate=candidate, decision="promoted", reason=reason, carry=None, setbacks=0)
    if context.given:
        return rejected(reason)
    if standing == "no_worse":
        return rejected(f"{reason} It is not shown to be worse, so the next night trains on from it.", candidate, 0)
    carry, setbacks = night.carry, night.setbacks + 1
    if setbacks >= MAX_SETBACKS:
        carry, setbacks = None, 0
    return rejected(f"{reason} The next night trains from {carry or 'the served policy'}.", carry, setbacks)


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
        code=_code_version(),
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


def _code_version() -> str:
    """Return the release's number and a digest of the source, since the number alone says too little of a checkout."""
    root, packages = Path(__file__).parents[2], ("common", "store", "sandbox", "models", "agent", "evals", "training")
    files = [path for package in packages for path in sorted((root / package).rglob("*"))]
    source = b"".join(path.read_bytes() for path in files if path.suffix in (".py", ".jinja", ".sh"))
    return f"{version('ctxagent')}+{digest(source, 12)}"
