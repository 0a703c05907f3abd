"""One night from beginning to end: open or resume it, prune, run the stages, and bring the server up to date."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from ctxagent.agent.events import Listener
from ctxagent.common.errors import CtxagentError, InputError, explained_os_errors
from ctxagent.common.events import Notice
from ctxagent.common.files import locked, remove_tree
from ctxagent.common.home import state_dir
from ctxagent.common.records import updated
from ctxagent.common.text import redact
from ctxagent.models.adapters import base_of, read_adapter
from ctxagent.store.night import Night, Stage, read_ledger, save_night
from ctxagent.store.registry import DamagedPolicyError, Registry, file_digests
from ctxagent.training.nightly import webhook
from ctxagent.training.nightly.adapter_files import is_whole
from ctxagent.training.nightly.collect import CollectResult, collect_runs
from ctxagent.training.nightly.context import NightContext, SkipNight, StageResult
from ctxagent.training.nightly.decide import DecideResult, decide
from ctxagent.training.nightly.evaluate import EvaluateResult, evaluate
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.host import open_host
from ctxagent.training.nightly.mine import MineResult, mine_pairs
from ctxagent.training.nightly.results import prune_results
from ctxagent.training.nightly.rollouts import RolloutsResult, roll_out
from ctxagent.training.nightly.serving import update_server
from ctxagent.training.nightly.settings import NightSettings, as_begun, check_repos, same_settings
from ctxagent.training.nightly.tasks import TasksResult, make_night_tasks
from ctxagent.training.nightly.teach import TeachResult, teach
from ctxagent.training.nightly.train import TrainStageResult, check_training_fits, train_candidate

# A fault in a night's own data must not hold up every later night.
MAX_STAGE_FAILURES = 3

ResultT = TypeVar("ResultT", bound=StageResult)

log = logging.getLogger(__name__)


class BusyError(CtxagentError):
    """Another night is running in this state folder."""

    exit_code = 4


async def run_night(settings: NightSettings, listener: Listener, given: Path | None = None) -> Night:
    """Run a new night, or finish the one that was cut off. `given` is an adapter to judge in place of training."""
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
    began = asyncio.get_running_loop().time()
    if (ledger := read_ledger()) and not ledger[-1].ended_at:
        settings = as_begun(settings, ledger[-1].settings)
    night = await asyncio.to_thread(open_night, settings, given)
    listener(Notice(f"Night {night.number} goes on where it stopped." if night.stages else f"Night {night.number}."))
    await asyncio.to_thread(prune, settings, night)
    if not night.decision:
        async with open_host(settings, night, listener) as host:
            if not given and "train" not in night.stages:
                await asyncio.to_thread(check_training_fits, settings, night.start, host)
            night = updated(night, on_vllm=host.endpoint is not None)
            runner = StageRunner(night, listener, host.connected(settings.model).secrets)
            with contextlib.suppress(SkipNight):  # The runner has recorded the reason.
                await _run_stages(runner, NightContext(settings, night, host, given, began, listener, runner.note))
        night = runner.night
    night = updated(night, served_after=Registry().promotions().current)
    if warning := await update_server(settings, base_of(night.start), listener):
        listener(Notice(warning))
        night = _with_note(night, warning)
    night = updated(night, ended_at=datetime.now(UTC))
    save_night(night)
    return night


async def _run_stages(runner: "StageRunner", context: NightContext) -> None:
    tasks = await runner.run("tasks", TasksResult, lambda: make_night_tasks(context))
    mined = None
    if not context.given:
        runs = await runner.run("collect", CollectResult, lambda: asyncio.to_thread(collect_runs, context))
        await runner.run("rollouts", RolloutsResult, lambda: roll_out(context, tasks, runs))
        if context.settings.nightly.teacher:
            await runner.run("teach", TeachResult, lambda: teach(context))
        mined = await runner.run("mine", MineResult, lambda: asyncio.to_thread(mine_pairs, context))
    candidate = await runner.run("train", TrainStageResult, lambda: train_candidate(context, mined))
    evaluation = await runner.run("evaluate", EvaluateResult, lambda: evaluate(context))
    await runner.run("decide", DecideResult, lambda: asyncio.to_thread(decide, context, candidate, evaluation))


class StageRunner:
    """Runs each stage once, and saves how it ended to the ledger. `night` is the record so far."""

    def __init__(self, night: Night, listener: Listener, secrets: list[str]) -> None:
        self.night = night
        self._listener = listener
        self._secrets = secrets

    def note(self, text: str) -> None:
        """Show a sentence, and keep it for the morning report."""
        self._listener(Notice(text))
        self.night = _with_note(self.night, text)

    async def run(self, stage: Stage, kind: type[ResultT], work: Callable[[], Awaitable[ResultT]]) -> ResultT:
        """Return the stage's result, from the ledger if an earlier command finished the stage."""
        if stage in self.night.stages:
            return kind.read_from(self.night)
        before = self.night
        save_night(before)
        self._listener(Notice(f"Stage: {stage}"))
        began = time.monotonic()
        try:
            with explained_os_errors():
                result = await work()
        except SkipNight as skip:
            self._finish(stage, updated(self.night, decision="skipped", reason=str(skip)), began)
            raise
        except Exception as error:
            log.debug("The stage %s failed", stage, exc_info=True)
            with contextlib.suppress(OSError):
                save_night(_with_failure(before, stage, redact(webhook.described(error), self._secrets)))
            raise
        self._finish(stage, result.added_to(self.night), began)
        return result

    def _finish(self, stage: Stage, night: Night, began: float) -> None:
        self.night = updated(night, stages=night.stages | {stage: round(time.monotonic() - began, 1)})
        save_night(self.night)


def _with_note(night: Night, text: str) -> Night:
    return night if text in night.notes else updated(night, notes=[*night.notes, text])


def _with_failure(night: Night, stage: Stage, message: str) -> Night:
    """Add a failure, and close the night if it is one too many. `decide` may have promoted, so it is never given up."""
    night = updated(night, failures=[*night.failures, f"{stage}: {message}"])
    if stage == "decide" or sum(failure.startswith(stage) for failure in night.failures) < MAX_STAGE_FAILURES:
        return night
    reason = f"Its stage `{stage}` failed {MAX_STAGE_FAILURES} times, and was given up. The last failure: {message}"
    return updated(
        night, decision="skipped", reason=reason, served_after=night.served_before, ended_at=datetime.now(UTC)
    )


def _only_night() -> contextlib.AbstractContextManager[int]:
    (lock := state_dir("nightly") / "lock").touch()
    return locked(lock, busy=BusyError("Another night is still running in this state folder. Wait for it to end."))


def open_night(settings: NightSettings, given: Path | None) -> Night:
    """Return the night that was cut off, if it can go on, and else a new one."""
    _check_adapters(settings.model.name or "", given)
    ledger = read_ledger()
    unfinished = ledger.pop() if ledger and not ledger[-1].ended_at else None
    if unfinished and unfinished.decision:
        return unfinished
    new = _new_night(settings, given, ledger[-1] if ledger else None)
    if not unfinished:
        return new
    is_same = unfinished.served_before == new.served_before and same_settings(unfinished.settings, new.settings)
    if is_same or _has_promoted(unfinished):
        return _without_damaged_candidate(unfinished)
    if given and "rollouts" in unfinished.stages:
        raise InputError(f"Night {unfinished.number} was cut off. Finish it first, with the command that began it.")
    remove_tree(NightFolder(unfinished.number).root)
    note = "The settings or the served policy changed after this night was cut off, so it began again."
    return _with_note(new, note)


def _check_adapters(start: str, given: Path | None) -> None:
    for folder in (given, Path(start) if read_adapter(start) else None):
        if folder and not is_whole(folder):
            raise InputError(f"{folder} is not a whole LoRA adapter. Give a folder that `ctxagent train` wrote.")
    if given and base_of(str(given)) != base_of(start):
        raise InputError(f"{given} is an adapter on {base_of(str(given))}. Pass that as --model.")


def _new_night(settings: NightSettings, given: Path | None, last: Night | None) -> Night:
    """Choose the incumbent, which the candidate must beat, and the parent, which it is trained from."""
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
    earlier = last if last and last.served_after == served and (incumbent or last.start == start) else None
    carry, best = (_if_usable(each, start) for each in ((earlier.carry, earlier.best) if earlier else (None, None)))
    return Night(
        number=last.number + 1 if last else 1,
        started_at=datetime.now(UTC),
        settings=settings.decisive_settings() | ({"candidate": file_digests(given)} if given else {}),
        repos=settings.shown_repos,
        start=start,
        served_before=served,
        incumbent=incumbent.id if incumbent else None,
        parent=carry or (incumbent.id if incumbent else None),
        carry=carry,
        best=best,
        setbacks=earlier.setbacks if earlier and carry else 0,
    )


def _if_usable(policy: str | None, start: str) -> str | None:
    """Keep a version if it is whole and on the start's base. An upgrade can give the starter policy another."""
    with contextlib.suppress(DamagedPolicyError):
        if policy and Registry().lineage(policy).base == base_of(start):
            return Registry().verified_folder(policy).name
    return None


def _has_promoted(night: Night) -> bool:
    """Whether the night was killed between its promotion and its record of that."""
    current = Registry().promotions().current
    if "evaluate" not in night.stages or not current:
        return False
    return current.policy == night.challenger or Registry().lineage(current.policy).night == night.number


def _without_damaged_candidate(night: Night) -> Night:
    """Go back to the `train` stage if the candidate's files are no longer those that it wrote."""
    folder = NightFolder(night.number)
    if "train" not in night.stages or file_digests(folder.candidate) == night.candidate_files:
        return night
    remove_tree(folder.evaluation)
    stages = {name: seconds for name, seconds in night.stages.items() if name not in ("train", "evaluate")}
    note = "The candidate's files were damaged, so it was made and evaluated again."
    return _with_note(updated(night, stages=stages), note)


def prune(settings: NightSettings, night: Night) -> None:
    """Delete old nights' work and data, and old policies' weights. The ledger, tasks and users' own runs stay."""
    keep = settings.nightly
    for folder in NightFolder(night.number).earlier():
        age = night.number - folder.number
        if age >= keep.keep_work:
            remove_tree(folder.work)
        if age >= keep.keep_data:
            remove_tree(folder.data)
    prune_results(max(keep.keep_work - 1, 1))
    in_use = {policy for policy in (night.incumbent, night.parent, night.carry, night.best) if policy}
    Registry().prune(keep.keep_policies, in_use, settings.serve.retire_after)
