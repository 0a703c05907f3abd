"""The day's `solve` runs: each is read once, and only a redacted copy is kept."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ctxagent.agent import sharing
from ctxagent.agent.checkout import Checkout, is_url
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.evals.making.source import identifier
from ctxagent.evals.making.splits import split_of
from ctxagent.store.errors import InputError
from ctxagent.store.home import remove_tree, state_dir
from ctxagent.store.shared import Feedback, Folder, Place, SharedRun, Verdict, open_place, redacted_run, run_id
from ctxagent.store.text import without_credentials
from ctxagent.store.trajectory_file import TRAJECTORY_NAME, read_trajectory
from ctxagent.training.nightly.folder import NightFolder
from ctxagent.training.nightly.tonight import Tonight
from ctxagent.training.pairs.fix import Fix


def collect_runs(tonight: Tonight) -> None:
    """Copies them to `runs/REPO/ID`. They count as seen only once all are copied."""
    folder, left_out = tonight.folder, Counter[str]()
    earlier = {key for night in folder.earlier() for key in night.memo().seen}
    seen: set[str] = set()
    repos = {name: repo_name(repo) for repo in tonight.settings.nightly.repos for name in _names(repo)}
    remove_tree(folder.runs)
    for name, run in _new_runs(tonight, earlier, seen):
        tonight.status(f"Importing runs: {len(seen)} looked at")
        if not (repo := next((repos[each] for each in run.repo if each in repos), None)):
            left_out["runs_of_other_repos"] += 1
        elif _touches_held_out(run.patch):
            left_out["runs_in_held_out_functions"] += 1
        elif _cites_an_image(run):
            left_out["runs_that_cite_images"] += 1
        elif not _keep(run, folder.runs / repo / name):
            tonight.note(f"The shared run {name} cannot be read, and is left out.")
    folder.note(seen=sorted(seen))
    tonight.count(real_runs=len(kept_runs([folder])), **left_out)


def kept_runs(nights: list[NightFolder]) -> list[Path]:
    return [run for night in nights for run in sorted(night.runs.glob("*/*"))]


def verdicts(tonight: Tonight) -> dict[str, Verdict]:
    """The latest on each run that is still kept. A verdict may come days after its run."""
    kept = {run.name for run in kept_runs([*tonight.folder.earlier(), tonight.folder])}
    found: list[tuple[str, Feedback]] = []
    for place in _places(tonight, local=True):
        with _reachable(tonight):
            for name in kept.intersection(place.ids("feedback")):
                try:
                    found.append((name, Feedback.model_validate_json(place.get("feedback", name))))
                except ValueError:
                    tonight.note(f"The verdict on the run {name} cannot be read, and is left out.")
    return {name: feedback.verdict for name, feedback in sorted(found, key=lambda item: item[1].at.timestamp())}


def repo_name(repo: str) -> str:
    """As `tasks make` names it."""
    last = re.split("[/:]", repo.rstrip("/"))[-1]
    return identifier(last.removesuffix(".git") if is_url(repo) else last)


def _names(repo: str) -> list[str]:
    return sharing.repo_names(Checkout(repo, Path(repo), None, cloned=is_url(repo)))


def _new_runs(tonight: Tonight, earlier: set[str], seen: set[str]) -> Iterator[tuple[str, SharedRun]]:
    def is_new(key: str) -> bool:
        if key in earlier or key in seen:
            return False
        seen.add(key)
        return True

    for folder in sharing.local_runs():
        with contextlib.suppress(InputError, OSError):  # One that ends later will have another time.
            if is_new(f"{folder}@{(folder / TRAJECTORY_NAME).stat().st_mtime_ns}"):
                trajectory, patch = sharing.read_finished_run(folder)
                if is_new(name := run_id(trajectory, patch)):
                    yield name, redacted_run(trajectory, patch, sharing.names_of_run(trajectory))
    for place in _places(tonight, local=False):
        with _reachable(tonight):
            for name in [name for name in place.ids("runs") if name not in earlier and name not in seen]:
                data = place.get("runs", name)
                seen.add(name)
                try:
                    yield name, SharedRun.model_validate_json(data)
                except ValueError:
                    tonight.note(f"The shared run {name} cannot be read, and is left out.")


def _keep(run: SharedRun, target: Path) -> bool:
    """It is redacted again here, since another release, or another program, may have sent it."""

    def write(run: SharedRun) -> None:
        (target / TRAJECTORY_NAME).write_text("".join(json.dumps(record) + "\n" for record in run.records))
        (target / PATCH_NAME).write_bytes(run.patch.encode())

    target.mkdir(parents=True)
    write(run)
    try:
        write(redacted_run(*sharing.read_finished_run(target), run.repo))
        read_trajectory(target)
    except InputError:
        remove_tree(target)
    return target.exists()


def _touches_held_out(patch: str) -> bool:
    """Such a run shows the sound code of a held-out task. A class counts only where no method of it is named."""
    names = Fix.of(patch).functions
    innermost = [name for name in names if not any(other.startswith(f"{name}.") for other in names)]
    return any(split_of(name) != "train" for name in innermost)


def _cites_an_image(run: SharedRun) -> bool:
    """Images are not passed on, and a model must not learn to cite what it cannot see."""
    return '"region": [' in json.dumps(run.records)


def _places(tonight: Tonight, *, local: bool) -> list[Place]:
    shared = tonight.settings.share.place
    return [*([Folder(state_dir())] if local else []), *([open_place(shared)] if shared else [])]


@contextlib.contextmanager
def _reachable(tonight: Tonight) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = without_credentials(tonight.settings.share.place or "")
        tonight.note(f"{place} could not be read ({error}). Its runs wait for a later night.")
