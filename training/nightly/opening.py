"""Which night comes next: the one that was cut off, or a new one."""

from datetime import UTC, datetime
from pathlib import Path

from ctxagent.agent.policies.trained import base_of, read_adapter
from ctxagent.store.errors import InputError
from ctxagent.store.home import remove_tree
from ctxagent.store.night import Night, read_ledger
from ctxagent.store.registry import DamagedPolicyError, Registry, digests
from ctxagent.training.nightly.adapter_files import is_whole
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.settings import Settings


def open_night(settings: Settings, given: Path | None) -> Night:
    start = settings.model.name or ""
    _check_adapters(start, given)
    ledger = read_ledger()
    unfinished = ledger.pop() if ledger and not ledger[-1].ended_at else None
    if unfinished and unfinished.decision:
        return unfinished
    new = _new_night(settings, given, ledger[-1] if ledger else None)
    if not unfinished:
        return new
    is_same = (unfinished.settings, unfinished.served_before) == (new.settings, new.served_before)
    if is_same or _has_promoted(unfinished):
        return _with_sound_candidate(unfinished)
    if given and "rollouts" in unfinished.stages:
        raise InputError(f"Night {unfinished.number} was cut off. Finish it first, with the command that began it.")
    remove_tree(NightFolder(unfinished.number).root)
    note = "The settings or the served policy changed after this night was cut off, so it began again."
    return new.model_copy(update={"notes": [note]})


def _new_night(settings: Settings, given: Path | None, last: Night | None) -> Night:
    registry, start = Registry(), settings.model.name or ""
    served = registry.served()
    incumbent = registry.lineage(served.policy) if served else None
    if incumbent and incumbent.base != base_of(start):
        if incumbent.kind != "start":
            raise InputError(
                f"The served policy {incumbent.id} is an adapter on {incumbent.base}, and this night would train "
                f"{base_of(start)}. Pass --model {incumbent.base}, or give this night its own CTXAGENT_HOME."
            )
        incumbent = None
    goes_on = last is not None and (last.served_after, last.start) == (served, start)
    carry = _if_sound(last.carry) if last and goes_on else None
    return Night(
        number=last.number + 1 if last else 1,
        started_at=datetime.now(UTC),
        settings=settings.decisive_settings() | ({"candidate": digests(given)} if given else {}),
        repos=settings.shown_repos,
        start=start,
        served_before=served,
        incumbent=incumbent.id if incumbent else None,
        parent=carry or (incumbent.id if incumbent else None),
        carry=carry,
        setbacks=last.setbacks if last and carry else 0,
    )


def _has_promoted(night: Night) -> bool:
    current = Registry().promotions().current
    return "evaluate" in night.stages and bool(current and Registry().lineage(current.policy).night == night.number)


def _with_sound_candidate(night: Night) -> Night:
    folder = NightFolder(night.number)
    if "train" not in night.stages or digests(folder.candidate) == night.candidate_files:
        return night
    remove_tree(folder.evaluation)
    stages = {name: seconds for name, seconds in night.stages.items() if name not in ("train", "evaluate")}
    notes = [*night.notes, "The candidate's files were damaged, so it was made and evaluated again."]
    return night.model_copy(update={"stages": stages, "notes": notes})


def _if_sound(policy: str | None) -> str | None:
    try:
        return policy and Registry().mended(policy).name
    except DamagedPolicyError:
        return None


def _check_adapters(start: str, given: Path | None) -> None:
    for folder in filter(None, (given, Path(start) if read_adapter(start) else None)):
        if not is_whole(folder):
            raise InputError(f"{folder} is not a whole LoRA adapter. Give a folder that `ctxagent train` wrote.")
    if given and base_of(str(given)) != base_of(start):
        raise InputError(f"{given} is an adapter on {base_of(str(given))}. Pass that as --model.")
