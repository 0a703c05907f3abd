"""The `collect` stage: copying the day's `solve` runs. Each is read once, and only a redacted copy is kept."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from ctxagent.agent.delivery import sharing
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.common.errors import InputError
from ctxagent.common.files import make_private_folder, remove_tree
from ctxagent.common.home import state_dir
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import without_credentials
from ctxagent.evals.tasks.splits import split_of
from ctxagent.sandbox.checkout import Checkout, is_url
from ctxagent.store.redacted_runs import why_withheld
from ctxagent.store.secrets import redactor_for
from ctxagent.store.shared import (
    Feedback,
    FeedbackVerdict,
    Folder,
    Kind,
    Place,
    SecretInPatchError,
    SharedRun,
    open_place,
    redacted_run,
    run_id,
)
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, read_trajectory
from ctxagent.training.nightly.context import NightContext, StageResult
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.settings import repo_name
from ctxagent.training.nightly.tasks import held_out_tasks
from ctxagent.training.pairs.fix import Fix


class CollectResult(StageResult):
    """`real_runs` counts the runs that were copied, and the other fields those that were left out, if any were."""

    real_runs: int
    runs_of_other_repos: int | None = None
    runs_in_held_out_functions: int | None = None
    runs_that_cite_images: int | None = None


def collect_runs(context: NightContext) -> CollectResult:
    """Copy the new runs to the night's `runs/REPO/ID`. They count as seen only once all are copied."""
    folder, left_out = context.folder, Counter[str]()
    earlier = {key for night in folder.earlier() for key in night.memo().seen}
    seen: set[str] = set()
    repos = {name: repo_name(repo) for repo in context.settings.nightly.repos for name in _names_of(repo)}
    held_out = {task.origin.function.rpartition("::")[2] for task in held_out_tasks(context.settings) if task.origin}
    remove_tree(folder.runs)
    redactor = redactor_for(context.settings)
    for name, run in _new_runs(context, earlier, seen, redactor):
        context.status(f"Importing runs: {len(seen)} looked at")
        if not (repo := next((repos[each] for each in run.repo if each in repos), None)):
            left_out["runs_of_other_repos"] += 1
        elif problem := why_withheld(run.patch.encode(), redactor):
            context.note(f"The run {name} is left out. {problem}")
        elif _touches_held_out(run.patch, held_out):
            left_out["runs_in_held_out_functions"] += 1
        elif _cites_an_image(run):
            left_out["runs_that_cite_images"] += 1
        elif not _write_copy(run, folder.runs / repo / name, redactor):
            context.note(f"The shared run {name} cannot be read, and is left out.")
    _fetch_verdicts(context)
    folder.update_memo(seen=sorted(seen))
    return CollectResult(real_runs=len(kept_runs([folder])), **left_out)


def kept_runs(nights: list[NightFolder]) -> list[Path]:
    """List the folders of the runs that these nights copied, and that have not been pruned."""
    return [run for night in nights for run in sorted(night.runs.glob("*/*"))]


def read_verdicts(folder: NightFolder) -> dict[str, FeedbackVerdict]:
    """Read users' verdicts on the runs of this night and earlier ones. An unreadable one counts as a rejection.

    Accepting a later round rejects the rounds that it changed, unless they have a verdict of their own.
    """
    own, runs = Folder(state_dir()), {run.name: run for run in kept_runs(folder.so_far())}
    verdicts: dict[str, FeedbackVerdict] = {
        name: feedback.verdict if (feedback := _read_feedback(own, name)) else "reject"
        for name in runs.keys() & own.ids("feedback")
    }
    accepted = [runs[name] for name, verdict in verdicts.items() if verdict == "accept"]
    replaced: dict[str, FeedbackVerdict] = {name: "reject" for run in accepted for name in _replaced_by(run, runs)}
    return replaced | verdicts


def _replaced_by(run: Path, runs: Mapping[str, Path]) -> Iterator[str]:
    """Name the earlier rounds of `run` that are among the `runs`, and had another patch."""
    if revision := read_trajectory(run).start.revision:
        patch = (run / PATCH_NAME).read_bytes()
        for name in (earlier.run for earlier in revision.earlier if earlier.run in runs):
            if (runs[name] / PATCH_NAME).read_bytes() != patch:
                yield name


def rejected_runs(folder: NightFolder) -> set[str]:
    """Name the runs that a user has rejected, which can happen days after they were copied."""
    return {name for name, verdict in read_verdicts(folder).items() if verdict == "reject"}


def _fetch_verdicts(context: NightContext) -> None:
    """Copy newer verdicts from the shared place, so that a rejection holds on a night when that is out of reach."""
    kept, own = {run.name for run in kept_runs(context.folder.so_far())}, Folder(state_dir())
    for place, names in _shared_ids(context, "feedback"):
        for name in kept.intersection(names):
            ours, theirs = _read_feedback(own, name), _read_feedback(place, name)
            if not theirs:
                context.note(f"The verdict on the run {name} cannot be read, and is left out.")
            elif not ours or theirs.at.timestamp() > ours.at.timestamp():
                own.put("feedback", name, theirs)


def _read_feedback(place: Place, name: str) -> Feedback | None:
    try:
        return Feedback.model_validate_json(place.get("feedback", name))
    except (OSError, ValueError):
        return None


def _names_of(repo: str) -> list[str]:
    return sharing.repo_names(Checkout(repo, Path(repo), None, cloned=is_url(repo)))


def _new_runs(
    context: NightContext, earlier: set[str], seen: set[str], redactor: Redactor
) -> Iterator[tuple[str, SharedRun]]:
    """Yield the id and content of each local or shared run that is not in `earlier`, and add it to `seen`."""

    def is_new(key: str) -> bool:
        if key in earlier or key in seen:
            return False
        seen.add(key)
        return True

    for folder in sharing.local_runs():
        with contextlib.suppress(InputError, OSError):  # An unfinished run has a new time once it has ended.
            if is_new(f"{folder}@{(folder / TRAJECTORY_NAME).stat().st_mtime_ns}"):
                trajectory, patch = sharing.read_finished_run(folder)
                if is_new(name := run_id(trajectory, patch)):
                    try:
                        yield name, redacted_run(trajectory, patch, sharing.names_of_run(trajectory), redactor)
                    except SecretInPatchError as error:
                        context.note(f"The run {name} is left out. {error}")
    for place, names in _shared_ids(context, "runs"):
        for name in [name for name in names if name not in earlier and name not in seen]:
            try:
                data = place.get("runs", name)
                seen.add(name)
                run = SharedRun.model_validate_json(data)
            except (OSError, ValueError):
                context.note(f"The shared run {name} cannot be read, and is left out.")
            else:
                yield name, run


def _write_copy(run: SharedRun, target: Path, redactor: Redactor) -> bool:
    """Write a run, unless it cannot be read back. It is redacted again, since any program may have sent it."""

    def write(run: SharedRun) -> None:
        (target / TRAJECTORY_NAME).write_text("".join(json.dumps(record) + "\n" for record in run.records))
        (target / PATCH_NAME).write_bytes(run.patch.encode())

    make_private_folder(target)
    write(run)
    try:
        write(redacted_run(*sharing.read_finished_run(target), run.repo, redactor))
        read_trajectory(target)
    except InputError:
        remove_tree(target)
    return target.exists()


def _touches_held_out(patch: str, held_out: set[str]) -> bool:
    """Whether a patch could show the answer to a held-out task. If a hunk names only a class, any task there counts."""
    names = [name.rpartition("::")[2] for name in Fix.of(patch).functions]
    for name in (name for name in names if not any(other.startswith(f"{name}.") for other in names)):
        is_class = "." not in name and name.lstrip("_")[:1].isupper()
        if any(each.startswith(f"{name}.") for each in held_out) or (not is_class and split_of(name) != "train"):
            return True
    return False


def _cites_an_image(run: SharedRun) -> bool:
    """Whether a run cites an image. Images are not copied, and a model must not learn to cite what it cannot see."""
    return '"region": [' in json.dumps(run.records)


def _shared_ids(context: NightContext, kind: Kind) -> list[tuple[Place, list[str]]]:
    """Return the shared place with its ids, or nothing if there is none within reach."""
    if not (url := context.settings.share.place):
        return []
    try:
        return [(place := open_place(url), place.ids(kind))]
    except (OSError, InputError) as error:
        context.note(f"{without_credentials(url)} could not be read ({error}). Its runs wait for a later night.")
        return []
