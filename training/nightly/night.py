"""One night, stage by stage. `docs/nightly.md` describes it."""

import asyncio
import contextlib
import fcntl
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from ctxagent.agent.events import Listener
from ctxagent.common.errors import CtxagentError, InputError, explained_os_errors
from ctxagent.common.events import Notice
from ctxagent.common.files import remove_tree
from ctxagent.common.home import state_dir
from ctxagent.common.records import updated
from ctxagent.common.text import redact
from ctxagent.models.adapters import base_of, read_adapter
from ctxagent.store.night import Night, Stage, read_ledger, save_night
from ctxagent.store.registry import DamagedPolicyError, Registry, digests
from ctxagent.training.nightly import webhook
from ctxagent.training.nightly.adapter_files import is_whole
from ctxagent.training.nightly.collect import collect_runs
from ctxagent.training.nightly.context import Skip, Tonight
from ctxagent.training.nightly.decide import decide
from ctxagent.training.nightly.evaluate import evaluate
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.host import Host, open_host
from ctxagent.training.nightly.mine import mine_new_runs
from ctxagent.training.nightly.rollouts import roll_out
from ctxagent.training.nightly.serving import update_server
from ctxagent.training.nightly.settings import NightSettings, check_repos
from ctxagent.training.nightly.tasks import make_new_tasks
from ctxagent.training.nightly.train import train_candidate

# A fault in a night's own data must not hold up every later night.
MOST_FAILURES = 3

STAGES: dict[Stage, Callable[[Tonight], Awaitable[None]]] = {
    "tasks": make_new_tasks,
    "collect": lambda tonight: asyncio.to_thread(collect_runs, tonight),
    "rollouts": roll_out,
    "mine": lambda tonight: asyncio.to_thread(mine_new_runs, tonight),
    "train": train_candidate,
    "evaluate": evaluate,
    "decide": lambda tonight: asyncio.to_thread(decide, tonight),
}
_FOR_TRAINING = ("collect", "rollouts", "mine")


class BusyError(CtxagentError):
    exit_code = 4


async def run_night(settings: NightSettings, listener: Listener, given: Path | None = None) -> Night:
    """Finishes the night that was cut off, if there is one. `given` is an adapter to judge in place of training."""
    try:
        with explained_os_errors(), _only_night():
            check_repos(settings)
            night = await _run(settings, listener, given.expanduser().resolve() if given else None)
    except Exception as error:
        await webhook.report_failure(settings, error, listener)
        raise
    await webhook.report_night(settings, night, listener)
    return night


async def _run(settings: NightSettings, listener: Listener, given: Path | None) -> Night:
    began, record = asyncio.get_running_loop().time(), await asyncio.to_thread(open_night, settings, given)
    tonight = Tonight(settings, record, Host(), listener, given, began)
    listener(Notice(f"Night {record.number}" + " goes on where it stopped" * bool(record.stages) + "."))
    await asyncio.to_thread(prune, settings, record)
    if not record.decision:
        async with open_host(settings, record, listener) as tonight.host:
            tonight.update(on_vllm=tonight.host.endpoint is not None)
            await _run_stages(tonight)
    tonight.update(served_after=Registry().promotions().current)
    if warning := await update_server(settings, base_of(record.start), listener):
        tonight.note(warning)
    tonight.update(ended_at=datetime.now(UTC))
    save_night(tonight.record)
    return tonight.record


async def _run_stages(tonight: Tonight) -> None:
    for name, stage in STAGES.items():
        if name in tonight.record.stages or (tonight.given and name in _FOR_TRAINING) or tonight.record.decision:
            continue
        save_night(before := tonight.record)
        tonight.listener(Notice(f"Stage: {name}"))
        began = time.monotonic()
        try:
            with explained_os_errors():
                await stage(tonight)
        except Skip as skip:
            tonight.update(decision="skipped", reason=str(skip))
        except Exception as error:
            said = redact(webhook.described(error), tonight.host.reaching(tonight.settings.model).secrets)
            tonight.record = updated(before, failures=[*before.failures, f"{name}: {said}"])
            here = sum(failure.startswith(name) for failure in tonight.record.failures)
            if here >= MOST_FAILURES and name != "decide":
                reason = f"Its stage `{name}` failed {MOST_FAILURES} times, and was given up. The last failure: {said}"
                served = before.served_before
                tonight.update(decision="skipped", reason=reason, served_after=served, ended_at=datetime.now(UTC))
            with contextlib.suppress(OSError):
                save_night(tonight.record)
            raise
        tonight.update(stages=tonight.record.stages | {name: round(time.monotonic() - began, 1)})
    save_night(tonight.record)


@contextlib.contextmanager
def _only_night() -> Iterator[None]:
    with (state_dir("nightly") / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError("Another night is still running in this state folder. Wait for it to end.") from None
        yield


def open_night(settings: NightSettings, given: Path | None) -> Night:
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
    return updated(new, notes=[note])


def _new_night(settings: NightSettings, given: Path | None, last: Night | None) -> Night:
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
    return updated(night, stages=stages, notes=notes)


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


def prune(settings: NightSettings, tonight: Night) -> None:
    keep = settings.nightly
    for age, folder in enumerate(reversed(NightFolder(tonight.number).earlier()), 1):
        if age >= keep.keep_work:
            remove_tree(folder.work)
        if age >= keep.keep_data:
            remove_tree(folder.data)
    in_use = {policy for policy in (tonight.incumbent, tonight.parent, tonight.carry) if policy}
    Registry().prune(keep.keep_policies, in_use, settings.serve.retire_after)
