"""Storing the candidate with its lineage, and acting on the gate's verdict."""

import hashlib
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from ctxagent.common.errors import CtxagentError
from ctxagent.models.adapters import read_adapter
from ctxagent.store.policy import Lineage
from ctxagent.store.registry import OvertakenError, Registry, digests
from ctxagent.store.training import read_info
from ctxagent.training.nightly import promotion as gate
from ctxagent.training.nightly.adapter_files import copy_adapter, make_blank
from ctxagent.training.nightly.context import Tonight

# After so many worse candidates in a row, the fault is taken to lie in what they were trained from.
MOST_SETBACKS = 3


def decide(tonight: Tonight) -> None:
    """It may run twice: a kill can come between the promotion and the night's record of it."""
    record, registry = tonight.record, Registry()
    if digests(tonight.folder.candidate) != record.candidate_files:
        raise CtxagentError("The candidate's files changed while it was evaluated. The next run makes it again.")
    candidate = registry.add(tonight.folder.candidate, _lineage(tonight)).id
    tonight.update(candidate=candidate, decision="rejected")
    if not record.counts.get("gate_attempts"):
        cure = "Raise --hours, or lower `gate.tasks`."
        return tonight.update(reason=f"The time budget ran out before it had been compared. {cure}")
    standing, reason = gate.judge(record.comparisons, tonight.settings.gate)
    if standing == "better":
        try:
            if not (current := registry.promotions().current) or current.policy != candidate:
                registry.promote(candidate, "night", over=record.served_before)
            return tonight.update(decision="promoted", reason=reason, carry=None, setbacks=0)
        except OvertakenError:
            reason += " But the served policy was changed during the night, and it was not compared with that one."
    elif standing == "no_worse" and not tonight.given:
        tonight.update(carry=candidate, setbacks=0)
        reason += " It is not shown to be worse, so the next night trains on from it."
    elif not tonight.given:
        gives_up = record.setbacks + 1 >= MOST_SETBACKS
        tonight.update(carry=None if gives_up else record.carry, setbacks=0 if gives_up else record.setbacks + 1)
        reason += f" The next night trains from {tonight.record.carry or 'the served policy'}."
    return tonight.update(reason=reason)


def _lineage(tonight: Tonight) -> Lineage:
    record, folder = tonight.record, tonight.folder
    adapter = read_adapter(str(folder.candidate))
    assert adapter
    root = _root(tonight, adapter.base)
    trainings = {out.name: info for out in (folder.imitation, folder.training) if (info := read_info(out))}
    used = {name: {"digest": info.data, **info.counts} for name, info in trainings.items()}
    return Lineage(
        kind="given" if tonight.given else "trained",
        created_at=datetime.now(UTC),
        base=adapter.base,
        source=str(tonight.given or ""),
        root=root,
        parent=None if tonight.given else record.parent or root,
        night=record.number,
        code=code_version(),
        seed=None if tonight.given else tonight.seed,
        recipe=record.settings,
        data={"repos": record.repos, **used},
        scores={name: each.candidate for name, each in record.comparisons.items() if name != "since_start"},
    )


def _root(tonight: Tonight, base: str) -> str:
    """What the first promotion replaces is stored too, so that a rollback has a version to go to."""
    record, registry = tonight.record, Registry()
    if record.incumbent:
        return registry.lineage(record.incumbent).root or record.incumbent
    start, files = Path(record.start), tonight.folder.work / "start"
    if read_adapter(record.start):
        copy_adapter(start, files, start)
    elif known := [each for each in registry.versions() if each.kind == "start" and each.source == record.start]:
        return known[0].id
    else:
        copy_adapter(tonight.folder.candidate, files, start)
        make_blank(files)
    return registry.add(files, Lineage(kind="start", created_at=datetime.now(UTC), base=base, source=record.start)).id


def code_version() -> str:
    """The release's number says too little of a checkout, so a digest of the source follows it."""
    digest, training = hashlib.sha256(), Path(__file__).parents[1]
    for package in ("store", "sandbox", "agent", "evals", "training"):
        for path in sorted((training.parent / package).rglob("*")):
            if path.suffix in (".py", ".jinja", ".sh"):
                digest.update(path.read_bytes())
    return f"{version('ctxagent')}+{digest.hexdigest()[:12]}"
