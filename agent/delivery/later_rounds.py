"""Applying a later round's patch to a checkout that may hold an earlier round's already."""

from collections.abc import Sequence
from pathlib import Path

from ctxagent.agent.delivery.merge import merge_patch
from ctxagent.agent.gate.change_records import from_record
from ctxagent.agent.gate.tracker import FileTracker, line_distance
from ctxagent.agent.run_folder import round_folder
from ctxagent.common.leases import temporary_folder
from ctxagent.sandbox.files import FOLDER, Change, File, read_file
from ctxagent.sandbox.patch import make_patch
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.trajectory import FileChange, Revision
from ctxagent.store.trajectory_file import read_trajectory

State = dict[str, File | None]


def missing_part(run: Path, revision: Revision, patch: bytes, base: Snapshot, checkout: Path) -> tuple[bytes, State]:
    """Return the part of `patch` that the checkout lacks, and the files which that part is against.

    Those are the base's or an earlier round's, whichever are most like the checkout's own.
    """
    copies = (round_folder(run, earlier.number) for earlier in reversed(revision.earlier))
    # Each round records the files that it began with: those of the round before it, or a pull request's head.
    revisions = [revision, *(read_trajectory(copy).start.revision for copy in copies if copy.is_dir())]
    states = [{}, *(_files(each.changes, base) for each in revisions if each), _patched(patch, base)]
    paths = sorted({path for state in states for path in state})
    *earlier, final = ({path: state.get(path, base.read(path)) for path in paths} for state in states)
    nearest = min(
        earlier, key=lambda state: sum(line_distance(state[path], read_file(checkout, path)) for path in paths)
    )
    return make_patch(
        [Change(path, nearest[path], final[path]) for path in paths if nearest[path] != final[path]]
    ), nearest


def _files(changes: Sequence[FileChange], base: Snapshot) -> State:
    tracker = FileTracker(base)
    files = {change.path: from_record(change, tracker) for change in changes if change.role == "patch"}
    return {path: None if file == FOLDER else file for path, file in files.items()}


def _patched(patch: bytes, base: Snapshot) -> State:
    with temporary_folder() as work:
        files = merge_patch(patch, base.root, lambda path: [base.read(path)], work).files
        return {path: file and File(file.data, file.mode) for path, file in files.items()}
