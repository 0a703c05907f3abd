"""What `ctxagent solve` and `ctxagent revise` do, as functions."""

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctxagent.agent.checkouts import check_out
from ctxagent.agent.delivery.deliver import Courier, Delivery, check_delivery
from ctxagent.agent.delivery.sharing import find_run, pass_on
from ctxagent.agent.events import Listener
from ctxagent.agent.first_base import open_base
from ctxagent.agent.issues.issue import Issue, checked_request, github_link, read_attachments, read_issue, with_images
from ctxagent.agent.result import Result
from ctxagent.agent.revising.from_run import LastRound
from ctxagent.agent.run import Run, new_start, storable_settings
from ctxagent.agent.run_folder import (
    check_run_folder,
    claimed,
    new_run_folder,
    output_paths,
    outputs_of_rounds,
    pull_request_of,
    set_aside_earlier_run,
)
from ctxagent.common.errors import InputError, explained_os_errors
from ctxagent.common.events import Notice, ignore
from ctxagent.common.records import updated
from ctxagent.common.text import some_of
from ctxagent.models.trained import with_trained_settings
from ctxagent.sandbox.checkout import Checkout, is_url
from ctxagent.sandbox.history import find_history
from ctxagent.sandbox.snapshot import Snapshot, take_snapshot
from ctxagent.store.best_of import BEST_OF_NAME, attempt_folder, read_best_of
from ctxagent.store.config import Config
from ctxagent.store.config_sources import load_config, with_repo_config
from ctxagent.store.resumed_settings import load_resumed_config, load_revised_config, remember_as_own
from ctxagent.store.secrets import redactor_for
from ctxagent.store.trajectory import Briefing, Fold, Image, Start, Step
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, Trajectory, read_trajectory

StrPath = str | os.PathLike[str]


def solve(
    repo: StrPath,
    issue: str | Path | int,
    *,
    attach: Sequence[StrPath] = (),
    config: Config | None = None,
    out: StrPath | None = None,
    delivery: Delivery | None = None,
    on_event: Listener | None = None,
) -> Result:
    """Fix `issue` in a sandbox, and write `patch.diff` and `trajectory.jsonl` into `out`.

    `repo` is a folder or a git URL. `issue` is text or a GitHub URL (str), a file (Path), or a GitHub number (int).
    `attach` names image files, which the model is shown with the issue.
    `config` defaults to `load_config()`, and `out` to a new folder in the state folder.
    With `agent.best_of` above 1, those files are the winner's, and the attempts lie in sub-folders.

    Raises CtxagentError if the run cannot begin. Once it has, a failure comes back as the result's `error`.
    """
    return asyncio.run(
        solve_async(repo, issue, attach=attach, config=config, out=out, delivery=delivery, on_event=on_event)
    )


async def solve_async(
    repo: StrPath,
    issue: str | Path | int,
    *,
    attach: Sequence[StrPath] = (),
    config: Config | None = None,
    out: StrPath | None = None,
    delivery: Delivery | None = None,
    on_event: Listener | None = None,
) -> Result:
    """`solve`, inside a running event loop. If it is cancelled, it still writes the patch."""
    config, delivery, listener = config or load_config(), delivery or Delivery(), on_event or ignore
    folder = Path(out).expanduser().resolve() if out else new_run_folder()
    _check_best_of(config)
    for given in (repo, issue):
        if isinstance(given, str) and (link := github_link(given)) and link.is_pull_request:
            raise _use_revise(given.strip())
    attached = await _read_attached(attach)
    with explained_os_errors(), contextlib.ExitStack() as stack:
        check_run_folder(folder)
        checkout = await check_out(stack, repo, None, listener, history=config.sandbox.history)
        await asyncio.to_thread(check_delivery, delivery, checkout, listener)
        found = await asyncio.to_thread(read_issue, issue, checkout)
        if found.is_pull_request:
            raise _use_revise(found.url)
        found = await with_images(found, attached, found.image_host.fetch, listener)
        config = with_trained_settings(with_repo_config(config, checkout.folder, trusted=not checkout.cloned))
        remember_as_own(checkout.name, storable_settings(config))
        snapshot = await _snapshot(stack, checkout, folder, config, listener)
        found = replace(found, text=redactor_for(config, snapshot.secrets).for_model(found.text))
        _claim(stack, folder, listener)
        start = new_start(checkout.name, checkout.commit, snapshot, found)
        return await _run_and_deliver(start, checkout, snapshot, config, folder, delivery, listener)


def revise(
    target: StrPath | int,
    message: str = "",
    *,
    repo: StrPath | None = None,
    attach: Sequence[StrPath] = (),
    config: Config | None = None,
    out: StrPath | None = None,
    delivery: Delivery | None = None,
    on_event: Listener | None = None,
) -> Result:
    """Go on from a finished run or a pull request, as a new run in `out` whose patch is against the same base.

    `target` is a run's folder, or a pull request's URL (str) or number (int). `message` is the request, to which a
    pull request adds its open reviews and failed checks. `repo` is the user's checkout. By default it is the run's
    own, and a pull request's repository is cloned. `config` defaults to the run's settings if the run is the user's
    own, and otherwise to `load_config()`.

    Raises CtxagentError if the run cannot begin. Once it has, a failure comes back as the result's `error`.
    """
    work = revise_async(
        target, message, repo=repo, attach=attach, config=config, out=out, delivery=delivery, on_event=on_event
    )
    return asyncio.run(work)


async def revise_async(
    target: StrPath | int,
    message: str = "",
    *,
    repo: StrPath | None = None,
    attach: Sequence[StrPath] = (),
    config: Config | None = None,
    out: StrPath | None = None,
    delivery: Delivery | None = None,
    on_event: Listener | None = None,
) -> Result:
    """`revise`, inside a running event loop. If it is cancelled, it still writes the patch."""
    from ctxagent.agent.revising.rounds import (  # `solve` need not load them.
        ReviseOptions,
        after_pull_request,
        after_run,
    )

    delivery, listener = delivery or Delivery(), on_event or ignore
    folder = Path(out).expanduser().resolve() if out else new_run_folder()
    asked = ReviseOptions(checked_request(message), repo, await _read_attached(attach), folder, delivery, listener)
    with explained_os_errors(), contextlib.ExitStack() as stack:
        check_run_folder(folder)
        if isinstance(target, int) or is_url(target):
            _check_best_of(config := config or load_config())
            begun = await after_pull_request(stack, target if isinstance(target, int) else str(target), asked, config)
        else:
            last = await asyncio.to_thread(LastRound.read, find_run(os.fspath(target)))
            _check_best_of(config := config or revised_config(last.trajectory))
            begun = await after_run(stack, last, asked, config)
        remember_as_own(begun.checkout.name, storable_settings(begun.config))
        _claim(stack, folder, listener)
        begun.copy_earlier_rounds(folder)
        return await _run_and_deliver(begun.start, begun.checkout, begun.base, begun.config, folder, delivery, listener)


def resume(
    out: StrPath, *, config: Config | None = None, delivery: Delivery | None = None, on_event: Listener | None = None
) -> Result:
    """Continue the run in the folder `out`. Its files are rebuilt from the trajectory; no command runs again.

    `config` defaults to the settings that the run had. Limits count from its first step.
    """
    return asyncio.run(resume_async(out, config=config, delivery=delivery, on_event=on_event))


async def resume_async(
    out: StrPath, *, config: Config | None = None, delivery: Delivery | None = None, on_event: Listener | None = None
) -> Result:
    """`resume`, inside a running event loop."""
    delivery, listener = delivery or Delivery(), on_event or ignore
    folder = Path(out).expanduser().resolve()
    folder = folder.parent if folder.is_file() else folder
    stored_run(folder)  # Before the folder is claimed, which would create it.
    with explained_os_errors(), contextlib.ExitStack() as stack:
        stack.enter_context(claimed(folder))
        earlier, best_of = stored_run(folder), read_best_of(folder)
        start = earlier.start
        config = config or resumed_config(earlier)
        _check_resumable(earlier, best_of.size if best_of else 1, config)
        agent = updated(config.agent, best_of=best_of.size if best_of else 1)
        config = updated(config, agent=agent)
        _check_best_of(config)
        checkout = await check_out(stack, start.repo, start.commit, listener, history=start.history is not None)
        checkout = replace(checkout, commit=start.commit)  # The user may have committed or switched branches since.
        pull = pull_request_of(folder) if start.revision else None
        await asyncio.to_thread(check_delivery, delivery, checkout, listener, pull)
        if start.revision:
            leave_out = outputs_of_rounds(folder, start)
            snapshot = await asyncio.to_thread(open_base, stack, checkout.folder, start, leave_out, config, listener)
        else:
            snapshot = await _snapshot(stack, checkout, folder, config, listener, start)
        config = with_repo_config(
            config, snapshot.root if start.revision else checkout.folder, trusted=not checkout.cloned
        )
        if snapshot.digest != start.tree:
            cure = "Put it back as it was, or start a new run."
            if snapshot.withheld:
                cure += " If the run had files that are now kept out, name them with --let-in."
            raise InputError(f"{start.repo} has changed since the run began. {cure}")
        attempts = "Resuming the attempts that have not been submitted."
        listener(Notice(attempts if best_of else f"Resuming after step {len(earlier.steps)}."))
        return await _run_and_deliver(start, checkout, snapshot, config, folder, delivery, listener, earlier.events)


def stored_run(folder: Path) -> Trajectory:
    """The trajectory that holds a run's issue and settings. Of several attempts, any that has begun does."""
    folder = folder.parent if folder.is_file() and (folder.parent / BEST_OF_NAME).is_file() else folder
    if not (best_of := read_best_of(folder)):
        return read_trajectory(folder)
    files = [attempt_folder(folder, number + 1) / TRAJECTORY_NAME for number in range(best_of.size)]
    attempts = [read_trajectory(file) for file in files if file.exists()] or [read_trajectory(files[0])]
    return max(attempts, key=lambda attempt: attempt.briefing is not None)


def resumed_config(
    earlier: Trajectory, file: StrPath | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """The run's own settings stand between the environment's and `overrides`."""
    stored = earlier.briefing.config if earlier.briefing else {}
    return load_resumed_config(earlier.start.repo, stored, file, overrides or {})


def revised_config(last: Trajectory, file: StrPath | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """The settings of the round that follows `last`."""
    return load_revised_config(last.start.repo, last.briefing.config if last.briefing else {}, file, overrides or {})


async def _read_attached(attach: Sequence[StrPath]) -> list[Image]:
    paths = [attach] if isinstance(attach, str | os.PathLike) else attach
    return await asyncio.to_thread(read_attachments, list(map(Path, paths)))


def _claim(stack: contextlib.ExitStack, folder: Path, listener: Listener) -> None:
    stack.enter_context(claimed(folder))
    if kept := set_aside_earlier_run(folder):
        listener(Notice(f"The earlier run in this folder was moved to {kept}."))


async def _run_and_deliver(
    start: Start,
    checkout: Checkout,
    snapshot: Snapshot,
    config: Config,
    folder: Path,
    delivery: Delivery,
    listener: Listener,
    earlier: list[Briefing | Step | Fold] | None = None,
) -> Result:
    """`earlier` holds the records of a run that is being resumed. Several attempts each read their own."""
    if config.agent.best_of > 1:
        from ctxagent.agent.best_of.attempts import BestOf  # With the judge, it would slow the start of every run.

        result = await BestOf(start, snapshot, config, folder, listener).execute()
    else:
        result = await Run(start, snapshot, config, folder, listener, earlier).execute()
    await asyncio.to_thread(pass_on, folder, checkout, config.share, listener, redactor_for(config, snapshot.secrets))
    issue, pull = Issue(start.issue, start.issue_url), pull_request_of(folder) if start.revision else None
    return await Courier(delivery, checkout, snapshot, issue, config, listener, start.revision, pull).deliver(result)


def _use_revise(url: str | None) -> InputError:
    return InputError(f"That is a pull request, and not an issue. To go on from it, run `ctxagent revise {url}`.")


def _check_best_of(config: Config) -> None:
    if config.agent.best_of > 1 and config.model.name == "manual":
        raise InputError("--best-of runs its attempts at once, so they cannot be typed. Drop it, or name a model.")


def _check_resumable(earlier: Trajectory, size: int, config: Config) -> None:
    if earlier.briefing and config.agent.best_of != size:
        raise InputError(f"That run has `--best-of {size}`, which cannot change midway. Start a new one.")
    if size == 1 and any(reply.final for step in earlier.steps for reply in step.replies) and earlier.end:
        raise InputError(f"That run has ended with a submission ({earlier.end.status}). Use `ctxagent revise`.")
    if earlier.start.history and not config.sandbox.history:
        raise InputError("That run has the git history, which cannot change midway. Pass --set sandbox.history=true.")
    if earlier.end and earlier.end.stop_reason == "submitted" and not earlier.briefing:
        raise InputError("That folder holds the result of `ctxagent check`, which has no steps to go on from.")
    if earlier.briefing and (kind := earlier.briefing.config.get("agent", {}).get("kind", "fix")) != config.agent.kind:
        raise InputError(f"That run has `--kind {kind}`, which cannot change midway. Start a new one.")
    if earlier.briefing and earlier.briefing.evidence != config.agent.evidence:
        raise InputError(f"That run has `--evidence {earlier.briefing.evidence}`, which cannot change midway.")


async def _snapshot(
    stack: contextlib.ExitStack,
    checkout: Checkout,
    out: Path,
    config: Config,
    listener: Listener,
    resumed: Start | None = None,
) -> Snapshot:
    """Copy the checkout. A run that is `resumed` gets the history that it began with."""
    listener(Notice("Copying the repository", transient=True))
    shown = resumed.history if resumed else None
    commit = checkout.commit if shown or (config.sandbox.history and not resumed) else None
    files, history = await asyncio.gather(
        asyncio.to_thread(take_snapshot, checkout.folder, output_paths(out), config.sandbox.let_in),
        asyncio.to_thread(find_history, checkout.folder, commit, shown),
    )
    stack.callback(files.close)
    snapshot = files.as_in_format_1() if resumed and resumed.version == 1 else files.with_history(history, listener)
    stack.callback(snapshot.close)
    if shown and not history:
        listener(Notice("Warning: the run's commit is gone, so the model gets no git history from here on."))
    if snapshot.withheld:
        said = f"Kept out of the sandbox, since they may hold credentials: {some_of(snapshot.withheld)}."
        listener(Notice(f"{said} To let one in, pass --let-in PATH."))
    return snapshot
