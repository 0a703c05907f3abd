"""Letting the nightly job know of a run, and of the user's verdict on it."""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from ctxagent.agent.events import Listener
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.common.digests import digest
from ctxagent.common.errors import CtxagentError, InputError
from ctxagent.common.events import Notice
from ctxagent.common.home import home, state_dir
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import encodable, without_credentials
from ctxagent.sandbox.checkout import Checkout
from ctxagent.store.config import ShareConfig
from ctxagent.store.secrets import redactor_for
from ctxagent.store.shared import (
    Feedback,
    FeedbackVerdict,
    Folder,
    SecretInPatchError,
    open_place,
    redacted_run,
    run_id,
)
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, Trajectory, read_trajectory

_SUFFIXES_IN_A_RUN = (".jsonl", ".json", ".diff")


def pass_on(folder: Path, checkout: Checkout, share: ShareConfig, listener: Listener, redactor: Redactor) -> None:
    """Note where the run lies, and send it to the shared place if there is one. It never fails the run."""
    with contextlib.suppress(OSError):
        _remember(folder)
    if share.place:
        try:
            trajectory, patch = read_finished_run(folder)
        except InputError:
            return
        try:
            shared = redacted_run(trajectory, patch, repo_names(checkout), redactor)
            open_place(share.place).put("runs", run_id(trajectory, patch), shared)
        except SecretInPatchError as error:
            listener(Notice(f"Warning: The run was not shared. {error}"))
        except (OSError, CtxagentError) as error:
            listener(Notice(f"Warning: {_not_sent('run', share, error)} `ctxagent feedback` sends it again."))


def give_feedback(
    run: str, verdict: FeedbackVerdict, note: str, share: ShareConfig, redactor: Redactor | None = None
) -> Path:
    """Store the user's verdict on a run, in place of any earlier one. `run` is as for `find_run`."""
    folder = find_run(run)
    trajectory, patch = read_finished_run(folder)
    redactor = redactor or redactor_for()
    feedback = Feedback(verdict=verdict, note=redactor.for_publishing(encodable(note)), at=datetime.now(UTC))
    _remember(folder)
    Folder(state_dir("feedback").parent).put("feedback", run_id(trajectory, patch), feedback)
    if share.place:
        try:
            place = open_place(share.place)
            # First, since a rejection must reach a copy of the run that an earlier release has sent.
            place.put("feedback", run_id(trajectory, patch), feedback)
            shared = redacted_run(trajectory, patch, names_of_run(trajectory), redactor)
            place.put("runs", run_id(trajectory, patch), shared)
        except SecretInPatchError as error:
            raise CtxagentError(f"The verdict was sent, but not its run, which is never trained on. {error}") from None
        except OSError as error:
            said = _not_sent("verdict", share, error)
            raise CtxagentError(f"{said} It is kept on this machine. Run the command again to send it.") from None
    return folder


def local_runs() -> Iterator[Path]:
    """The folders of this machine's `solve` runs, wherever their --out was."""
    files = [*home().glob(f"runs/*/{TRAJECTORY_NAME}"), *home().glob(f"runs/elsewhere/*/{TRAJECTORY_NAME}")]
    return (file.parent.resolve() for file in sorted(files))


def read_finished_run(folder: Path) -> tuple[Trajectory, bytes]:
    """Read a run that has ended, and its patch. One without a patch is refused, since it teaches nothing."""
    trajectory = read_trajectory(folder)
    if not trajectory.end or trajectory.end.stop_reason in ("error", "interrupted"):
        raise InputError(f"The run in {folder} has not ended. Finish it with `ctxagent solve --resume {folder}`.")
    if not (folder / PATCH_NAME).is_file() or not (patch := (folder / PATCH_NAME).read_bytes()):
        raise InputError(f"The run in {folder} has no patch, so it is never trained on. It needs no verdict.")
    return trajectory, patch


def repo_names(checkout: Checkout) -> list[str]:
    """Name a repository by the last part of its path and of its origin's URL, since paths differ between machines."""
    places = [checkout.name, checkout.origin() if not checkout.cloned and checkout.folder.is_dir() else None]
    return sorted(
        {encodable(re.split("[/:]", place.rstrip("/"))[-1]).removesuffix(".git").lower() for place in places if place}
    )


def names_of_run(trajectory: Trajectory) -> list[str]:
    return repo_names(Checkout(trajectory.start.repo, Path(trajectory.start.repo), None, cloned=False))


def _remember(folder: Path) -> None:
    if folder.parent != home() / "runs":
        link = state_dir("runs", "elsewhere") / digest(os.fsencode(folder), 16)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(folder)


def find_run(run: str) -> Path:
    """Find a run by its folder, its name in the state folder, or the word `last`."""
    for place in (Path(run).expanduser(), home() / "runs" / run):
        if run and (os.path.isdir(place) or (place.suffix in _SUFFIXES_IN_A_RUN and os.path.isfile(place))):
            return (place.parent if place.is_file() else place).resolve()
    if run == "last" and (runs := list(local_runs())):
        return max(runs, key=lambda folder: (folder / TRAJECTORY_NAME).stat().st_mtime)
    raise InputError(f"There is no run {run!r}. Give the folder that `ctxagent solve` printed, or `last`.")


def _not_sent(what: str, share: ShareConfig, error: Exception) -> str:
    return f"The {what} could not be sent to {without_credentials(share.place or '')} ({error})."
