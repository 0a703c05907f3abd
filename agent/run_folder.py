"""The folder that a run writes its patch and trajectory into."""

import itertools
import os
import re
import secrets
import time
from contextlib import AbstractContextManager
from pathlib import Path

from ctxagent.common.errors import InputError
from ctxagent.common.files import locked, make_private_folder
from ctxagent.common.home import state_dir
from ctxagent.common.log import LOG_NAME
from ctxagent.sandbox.git import succeeds
from ctxagent.store.best_of import BEST_OF_NAME, read_best_of
from ctxagent.store.trajectory_file import TRAJECTORY_NAME

PATCH_NAME = "patch.diff"
INTERDIFF_NAME = "interdiff.diff"
PULL_REQUEST_NAME = "pull-request.json"
REPORT_NAME = "report.html"


def new_run_folder(kind: str = "runs") -> Path:
    return state_dir(kind) / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def round_folder(run: Path, number: int) -> Path:
    """Where a later round keeps its copy of the round `number`."""
    return run / f"round-{number}"


def claimed(folder: Path) -> AbstractContextManager[int]:
    """Make the folder, and keep a second run from writing into it."""
    busy = InputError(f"Another run is writing into {folder}. Wait for it, or choose another --out.")
    return locked(make_private_folder(folder), busy=busy)


def check_run_folder(folder: Path, *also: str) -> None:
    """Refuse a folder in which a run would move or replace files that are the user's own."""
    taken = [name for name in (TRAJECTORY_NAME, PATCH_NAME, BEST_OF_NAME, *also) if os.path.lexists(folder / name)]
    taken += [path.name for path in folder.glob("attempt-[0-9]*") if any(path.glob(PATCH_NAME))]
    for name in taken:
        is_foreign = not _holds_a_run(folder / name if (folder / name).is_dir() else folder)
        if is_foreign or succeeds(folder, "ls-files", "--error-unmatch", "--", name):
            owner = "no run wrote" if is_foreign else "git tracks"
            raise InputError(f"{folder} holds a {name} that {owner}, and a run would move it. Choose another --out.")


def set_aside_earlier_run(folder: Path) -> Path | None:
    """Move an earlier run's files into a sub-folder, which is returned."""
    earlier = [folder / name for name in (TRAJECTORY_NAME, PATCH_NAME) if (folder / name).is_file()]
    earlier += _best_of_paths(folder)
    if not earlier:
        return None
    target = next(path for number in itertools.count(1) if not (path := folder / f"earlier-{number}").exists())
    target.mkdir(mode=0o700)
    for file in earlier:
        file.rename(target / file.name)
    return target


def output_paths(folder: Path) -> list[Path]:
    """What runs write into `folder`. If it lies in the repository, these are no part of the project."""
    earlier = filter(_holds_a_run, folder.glob("earlier-[0-9]*"))
    return [folder / TRAJECTORY_NAME, folder / PATCH_NAME, folder / LOG_NAME, *earlier, *_best_of_paths(folder)]


def _holds_a_run(folder: Path) -> bool:
    try:
        if (folder / BEST_OF_NAME).exists():
            return read_best_of(folder) is not None
        with (folder / TRAJECTORY_NAME).open("rb") as file:
            return re.match(rb'{"type": ?"start"|$', file.read(20)) is not None  # A kill can leave it empty.
    except (OSError, InputError):
        return False


def _best_of_paths(folder: Path) -> list[Path]:
    return [*folder.glob("attempt-[0-9]*"), folder / BEST_OF_NAME] if (folder / BEST_OF_NAME).is_file() else []
