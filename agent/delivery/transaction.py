"""Changing several files of a checkout all at once or not at all, whatever stops the process.

New content is written to a staging folder first, so a full disk changes nothing. The checkout is then changed by
renames alone, which a journal lists. If this process dies, a guardian process reverses them. If both die, the next
command on that checkout does.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ctxagent.common.digests import digest
from ctxagent.common.files import locked, write_atomically

Stamp = list[int]


class Disturbed(Exception):
    """Something else changed a file in the middle of the transaction."""


@dataclass
class Steps:
    """The changes to a checkout, in the order of these fields. Paths are absolute."""

    taken: list[tuple[str, str, Stamp]] = field(default_factory=list)
    """Files that leave the checkout: the place, the name in the staging folder, and the stamp that each must have."""
    removed_folders: list[tuple[str, int]] = field(default_factory=list)
    """Folders that a file replaces, innermost first, with their permissions."""
    made_folders: list[tuple[str, int | None]] = field(default_factory=list)
    """Outermost first, with their permissions if those are not the usual ones."""
    placed: list[tuple[str, str, Stamp]] = field(default_factory=list)
    """Files that enter the checkout, in the form of `taken`."""
    emptied_folders: list[str] = field(default_factory=list)
    """Folders to remove afterwards if nothing is left in them, innermost first."""


def stamp_of(place: str | Path) -> Stamp:
    """What any write to a file changes, and a rename does not."""
    status = os.lstat(place)
    return [status.st_mode, status.st_size, status.st_mtime_ns]


@contextlib.contextmanager
def transaction(journals: Path, checkout: Path, stage: Path) -> Iterator[Steps]:
    """Make the folder `stage` for the block to fill, and then carry out the steps that the block has listed.

    Journals are kept outside the checkout, where a repository cannot bring a forged one along.
    """
    journal = journals / digest(os.fsencode(checkout), 16)
    with locked(journals) as lock, _guarded(journal, lock):
        _settle(journal)
        try:
            journal.mkdir()
            _record(journal / "places", [str(checkout), str(stage)])
            stage.mkdir(mode=0o700)
            (stage / ".gitignore").write_text("*\n")
            yield (steps := Steps())
            _record(journal / "steps", asdict(steps))
            _carry_out(steps, journal)
            (journal / "steps").rename(journal / "done")
        finally:
            _settle(journal)


def settle_all(journals: Path, folder: Path) -> bool:
    """Reverse what dead processes left half done in or around `folder`. Returns whether there was any."""
    if not any(journals.glob("*/places")):
        return False
    with locked(journals):
        checkouts = {places.parent: Path(json.loads(places.read_text())[0]) for places in journals.glob("*/places")}
        near = [journal for journal, at in checkouts.items() if at.is_relative_to(folder) or folder.is_relative_to(at)]
        return any([_settle(journal) for journal in near])  # noqa: C419 (each one must be settled)


def _carry_out(steps: Steps, journal: Path) -> None:
    for place, staged, stamp in steps.taken:
        os.rename(place, staged)
        if stamp_of(staged) != stamp:
            raise Disturbed(f"{place} was changed at the same moment")
    for place, _ in steps.removed_folders:
        os.rmdir(place)
    # A file that moves is both taken and placed. Without this mark, its two places could not be told apart.
    _record(journal / "placing", None)
    for place, permissions in steps.made_folders:
        os.mkdir(place)
        if permissions is not None:
            os.chmod(place, permissions)
    for place, staged, _ in steps.placed:
        if os.path.lexists(place):
            raise Disturbed(f"{place} exists already")
        os.rename(staged, place)


def _settle(journal: Path) -> bool:
    """Reverse a transaction that was not finished, and clear up. It can itself be stopped and begun again."""
    unfinished = (journal / "steps").exists()
    if (journal / "places").exists():
        stage = json.loads((journal / "places").read_text())[1]
        if unfinished and os.path.isdir(stage):
            _reverse(Steps(**json.loads((journal / "steps").read_text())), journal, stage)
        (journal / "steps").unlink(missing_ok=True)
        if (journal / "done").exists():
            for place in json.loads((journal / "done").read_text())["emptied_folders"]:
                with contextlib.suppress(OSError):
                    os.rmdir(place)
        shutil.rmtree(stage, ignore_errors=True)
    shutil.rmtree(journal, ignore_errors=True)
    return unfinished


def _reverse(steps: Steps, journal: Path, stage: str) -> None:
    def disturbed(place: str) -> Disturbed:
        return Disturbed(
            f"A patch was left half applied, and {place} has been changed since. Your files from before the patch are "
            f"in {stage}, and {journal / 'steps'} says where each belongs. Take what you need, and remove {stage}"
        )

    if (journal / "placing").exists():
        for place, staged, stamp in reversed(steps.placed):
            if not os.path.lexists(staged) and os.path.lexists(place):
                if stamp_of(place) != stamp:
                    raise disturbed(place)
                os.rename(place, staged)
        for place, _ in reversed(steps.made_folders):
            with contextlib.suppress(OSError):
                os.rmdir(place)
        (journal / "placing").unlink()
    for place, permissions in reversed(steps.removed_folders):
        if not os.path.lexists(place):
            os.mkdir(place)
            os.chmod(place, permissions)
    for place, staged, _ in reversed(steps.taken):
        if os.path.lexists(staged):
            if os.path.lexists(place):
                raise disturbed(place)
            os.rename(staged, place)


def _record(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value).encode(), durable=True)


@contextlib.contextmanager
def _guarded(journal: Path, lock: int) -> Iterator[None]:
    """Start the guardian. It waits for one line, and runs this file if its input closes without one."""
    command = ["sh", "-c", 'read -r _ || exec "$@"', "guardian", sys.executable, "-P", __file__, str(journal)]
    guardian = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[lock], start_new_session=True)
    try:
        yield
    finally:
        guardian.communicate(b"\n")


if __name__ == "__main__":
    try:
        _settle(Path(sys.argv[1]))
    except (OSError, Disturbed) as error:
        sys.exit(f"ctxagent could not undo a half-applied patch: {error}.")
