"""One night, stage by stage. `docs/nightly.md` describes it."""

import asyncio
import contextlib
import fcntl
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.policies.trained import base_of
from ctxagent.store.errors import CtxagentError, explained_os_errors
from ctxagent.store.home import state_dir
from ctxagent.store.night import Night, Stage, save_night
from ctxagent.store.registry import Registry
from ctxagent.store.text import redact
from ctxagent.training.nightly import webhook
from ctxagent.training.nightly.deciding import decide
from ctxagent.training.nightly.evaluation import evaluate
from ctxagent.training.nightly.host import Host, open_host
from ctxagent.training.nightly.learning import train_candidate
from ctxagent.training.nightly.mining import mine_new_runs
from ctxagent.training.nightly.new_tasks import make_new_tasks
from ctxagent.training.nightly.opening import open_night
from ctxagent.training.nightly.pruning import prune
from ctxagent.training.nightly.real_runs import collect_runs
from ctxagent.training.nightly.rollouts import roll_out
from ctxagent.training.nightly.serving import tell_server
from ctxagent.training.nightly.settings import Settings, check_repos
from ctxagent.training.nightly.tonight import Skip, Tonight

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


async def run_night(settings: Settings, listener: Listener, given: Path | None = None) -> Night:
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


async def _run(settings: Settings, listener: Listener, given: Path | None) -> Night:
    began, record = asyncio.get_running_loop().time(), await asyncio.to_thread(open_night, settings, given)
    tonight = Tonight(settings, record, Host(), listener, given, began)
    listener(Notice(f"Night {record.number}" + " goes on where it stopped" * bool(record.stages) + "."))
    await asyncio.to_thread(prune, settings, record)
    if not record.decision:
        async with open_host(settings, record, listener) as tonight.host:
            tonight.update(on_vllm=tonight.host.endpoint is not None)
            await _run_stages(tonight)
    tonight.update(served_after=Registry().promotions().current)
    if warning := await tell_server(settings, base_of(record.start), listener):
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
            tonight.record = before.model_copy(update={"failures": [*before.failures, f"{name}: {said}"]})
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
