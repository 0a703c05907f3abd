"""The folder that a run writes its patch and trajectory into."""

import contextlib
import fcntl
import itertools
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from ctxagent.store.contest import CONTEST_NAME
from ctxagent.store.errors import InputError
from ctxagent.store.home import home
from ctxagent.store.trajectory_file import TRAJECTORY_NAME

PATCH_NAME = "patch.diff"


def new_run_folder() -> Path:
    return home() / "runs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep a second run from writing into the same folder."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is writing into {folder}. Wait for it, or choose another --out.") from None
        yield
    finally:
        os.close(descriptor)


def set_aside_earlier_run(folder: Path) -> Path | None:
    """Move an earlier run's files into a sub-folder, which is returned."""
    earlier = [folder / name for name in (TRAJECTORY_NAME, PATCH_NAME) if (folder / name).is_file()]
    earlier += _contest_paths(folder)
    if not earlier:
        return None
    target = next(path for number in itertools.count(1) if not (path := folder / f"earlier-{number}").exists())
    target.mkdir()
    for file in earlier:
        file.rename(target / file.name)
    return target


def output_paths(folder: Path) -> list[Path]:
    """What runs write into `folder`. If it lies in the repository, these are no part of the project."""
    return [folder / TRAJECTORY_NAME, folder / PATCH_NAME, *folder.glob("earlier-[0-9]*"), *_contest_paths(folder)]


def _contest_paths(folder: Path) -> list[Path]:
    return [*folder.glob("attempt-[0-9]*"), folder / CONTEST_NAME] if (folder / CONTEST_NAME).is_file() else []
