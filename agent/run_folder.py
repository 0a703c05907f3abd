"""The folder that a run writes its patch and trajectory into."""

import itertools
import json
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
from ctxagent.store.best_of import BEST_OF_NAME, attempt_folder, read_best_of
from ctxagent.store.records import read_record, write_record
from ctxagent.store.trajectory import PullRequest, Start
from ctxagent.store.trajectory_file import TRAJECTORY_NAME

PATCH_NAME = "patch.diff"
INTERDIFF_NAME = "interdiff.diff"
PULL_REQUEST_NAME = "pull-request.json"
REPORT_NAME = "report.html"
_RUN_FILES = (TRAJECTORY_NAME, PATCH_NAME, BEST_OF_NAME, INTERDIFF_NAME, PULL_REQUEST_NAME)


def new_run_folder(kind: str = "runs") -> Path:
    return state_dir(kind) / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def round_folder(run: Path, number: int) -> Path:
    """Where a later round keeps its copy of the round `number`."""
    return run / f"round-{number}"


def pull_request_of(run: Path) -> PullRequest | None:
    """The pull request that a run's patch belongs to, if it has one."""
    return read_record(PullRequest, run / PULL_REQUEST_NAME)


def note_pull_request(run: Path, pull: PullRequest) -> None:
    write_record(run / PULL_REQUEST_NAME, pull)


def claimed(folder: Path) -> AbstractContextManager[int]:
    """Make the folder, and keep a second run from writing into it."""
    busy = InputError(f"Another run is writing into {folder}. Wait for it, or choose another --out.")
    return locked(make_private_folder(folder), busy=busy)


def check_run_folder(folder: Path, *also: str) -> None:
    """Refuse a folder in which a run would move or replace files that are the user's own."""
    taken = [name for name in (*_RUN_FILES, *also) if os.path.lexists(folder / name)]
    taken += [path.name for path in folder.glob("attempt-[0-9]*") if any(path.glob(PATCH_NAME))]
    for name in taken:
        is_foreign = not _holds_a_run(folder / name if (folder / name).is_dir() else folder)
        if is_foreign or succeeds(folder, "ls-files", "--error-unmatch", "--", name):
            owner = "no run wrote" if is_foreign else "git tracks"
            raise InputError(f"{folder} holds a {name} that {owner}, and a run would move it. Choose another --out.")


def check_room_for_rounds(folder: Path) -> None:
    """Refuse a folder in which a later round's copies would replace the user's own files or runs."""
    if taken := set(folder.glob("round-[0-9]*")).difference(_round_paths(folder)):
        raise InputError(f"{folder} holds {min(taken).name}, and a later round needs that name. Choose another --out.")


def set_aside_earlier_run(folder: Path, *, with_rounds: bool = True) -> Path | None:
    """Move an earlier run's files into a sub-folder, which is returned. A new try leaves the copies of the rounds."""
    earlier = [folder / name for name in (TRAJECTORY_NAME, PATCH_NAME) if (folder / name).is_file()]
    earlier += _best_of_paths(folder)
    earlier += [path for path in _round_paths(folder) if with_rounds or path.name == INTERDIFF_NAME]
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
    own = [folder / name for name in (TRAJECTORY_NAME, PATCH_NAME, LOG_NAME)]
    return [*own, *earlier, *_best_of_paths(folder), *_round_paths(folder)]


def outputs_of_rounds(folder: Path, start: Start) -> list[Path]:
    """The same for the run in `folder` and for each round before it."""
    earlier = [Path(each.folder) for each in start.revision.earlier] if start.revision else []
    return [path for run in (folder, *filter(_holds_a_run, earlier)) for path in output_paths(run)]


def _round_paths(folder: Path) -> list[Path]:
    """What a later round, or a delivery to a pull request, has added to the run in `folder`."""
    if not _holds_a_run(folder):
        return []
    files = [folder / name for name in (INTERDIFF_NAME, PULL_REQUEST_NAME) if (folder / name).is_file()]
    copies = list(filter(_holds_a_run, folder.glob("round-[0-9]*")))
    are_its_own = copies and any(map(_holds_a_later_round, (folder, attempt_folder(folder, 1))))
    return [*files, *copies] if are_its_own else files


def _holds_a_later_round(folder: Path) -> bool:
    try:
        with (folder / TRAJECTORY_NAME).open("rb") as file:
            return bool(json.loads(file.readline()).get("revision"))
    except (OSError, ValueError, AttributeError):
        return False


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
