"""What lies under a folder. Each kind of folder is known by the file that its command writes first."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from ctxagent.evals.batch_folder import OUTCOME_NAME
from ctxagent.evals.importing.sources import SUFFIXES
from ctxagent.store.contest import CONTEST_NAME
from ctxagent.store.training import INFO_NAME, METRICS_NAME
from ctxagent.store.trajectory_file import TRAJECTORY_NAME

_NOT_ENTERED = {"node_modules", "site-packages", "__pycache__"}
OF_A_STATE_FOLDER = {"runs", "training", "nightly"}


class Found(NamedTuple):
    """A `run` is named by its trajectory, and a `file` may hold imported runs or pairs. `owner` made this batch."""

    kind: Literal["run", "file", "batches", "pairs", "training", "nightly"]
    path: Path
    owner: Path | None = None


def find(root: Path) -> Iterator[Found]:
    """Links to folders are not followed."""
    if root.is_file():
        yield Found("run" if root.name == TRAJECTORY_NAME else "file", root)
    for parent, children, names in os.walk(root):
        folder, entered = Path(parent), list[str]()
        if "batch.json" in names:
            yield Found("batches", folder)
        elif {TRAJECTORY_NAME, CONTEST_NAME} & set(names):
            yield Found("run", folder / TRAJECTORY_NAME)
        elif INFO_NAME in names:
            yield from _training(folder)
        elif folder.name == "nightly" and "ledger" in children:
            yield from _nightly(folder)
        elif _is_state_folder(folder):
            entered = [child for child in children if child in OF_A_STATE_FOLDER]
        else:
            entered = [child for child in children if not child.startswith(".") and child not in _NOT_ENTERED]
            yield from _loose_files(folder, names)
        children[:] = sorted(entered)


def attempts_of(batch: Path) -> list[Path]:
    return sorted(folder / TRAJECTORY_NAME for folder in batch.glob("attempts/*/*/") if folder.name.isdecimal())


def _is_state_folder(folder: Path) -> bool:
    """Its caches and sandboxes hold whole repositories, whose files are no runs."""
    return any(os.path.isdir(folder / part) for part in ("cache/snapshots", "nightly/ledger", "runs/elsewhere"))


def _loose_files(folder: Path, names: list[str]) -> Iterator[Found]:
    files = [name for name in sorted(names) if name.endswith(SUFFIXES) and not name.endswith(".report.json")]
    if OUTCOME_NAME in names:  # One attempt of a batch, by the baseline or from a file of predictions.
        yield Found("run", folder / TRAJECTORY_NAME)
    else:
        yield from (Found("file", folder / name) for name in files)


def _training(folder: Path) -> Iterator[Found]:
    yield Found("training", folder)
    yield from (Found("batches", path.parent, folder) for path in sorted(folder.glob("rollouts/*/attempts")))


def _nightly(folder: Path) -> Iterator[Found]:
    yield Found("nightly", folder)
    for night in sorted(folder.glob("nights/*"), reverse=True):
        batches = [*night.glob("data/*/batch.json"), *night.glob("work/evaluation/*/batch.json")]
        yield from (Found("batches", path.parent, folder) for path in sorted(batches))
        yield from (Found("pairs", path) for path in night.glob("data/pairs.jsonl") if os.path.getsize(path))
        for info in sorted(night.glob(f"work/*/{INFO_NAME}")):
            yield from _training(info.parent) if info.with_name(METRICS_NAME).exists() else ()
