"""An agent's turn as a change that `check` can examine. Its base holds the user's own uncommitted work."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from ctxagent.agent.change import ChangeOnBase
from ctxagent.agent.hooks.baseline import read_copy
from ctxagent.agent.hooks.moves import Move
from ctxagent.agent.hooks.turns import Turn
from ctxagent.common.leases import temporary_folder
from ctxagent.common.text import some_of
from ctxagent.sandbox.copying import copy_files
from ctxagent.sandbox.credentials import holds_credentials
from ctxagent.sandbox.files import REGULAR, SYMLINK, Change, File, git_mode, write_file
from ctxagent.sandbox.history import find_history
from ctxagent.sandbox.snapshot import Snapshot, built_snapshot, take_snapshot


def read_turn(
    turn: Turn, stack: contextlib.ExitStack, leave_out: Sequence[Path], let_in: Sequence[str]
) -> ChangeOnBase:
    """Find how the working tree differs from the turn's start. `stack` keeps their files."""
    baseline, project = turn.baseline, Path(turn.baseline.project)
    move, notes = Move(turn, stack), []
    commit = move.commits[0] if move.commits else baseline.head
    tree = stack.enter_context(contextlib.closing(take_snapshot(project, leave_out, let_in)))
    changes, left_out = [], []
    for path in _files(turn.paths, tree, move.start):
        at_prompt = move.start.read(path)
        if path in baseline.stamps:
            copy = read_copy(baseline, turn.copies_file, path)
            at_prompt = copy and File(copy[1], git_mode(copy[0]) or REGULAR)
            if not baseline.was_absent(path) and (not at_prompt or _is_withheld(path, at_prompt, move.start)):
                left_out.append(path)
                continue
        if path in tree.withheld:
            left_out.append(path)
        elif (now := tree.read(path)) != (before := move.before_the_agent(path, at_prompt, now)):
            changes.append(Change(path, before, now))
    if changes and move.commits:
        notes.append(f"The turn moved to other commits. What came with {commit[:12]} is not counted as its change.")
    if left_out:
        notes.append(f"Not checked, since they are too large or may hold credentials: {some_of(left_out)}.")
    base = _undone(stack, tree, changes, commit) if changes else tree
    description = f"An agent's turn in {project.name}"
    return ChangeOnBase(str(project), commit, base, changes, description, notes, tree.secrets, is_trusted=True)


def _files(paths: Iterable[str], *snapshots: Snapshot) -> list[str]:
    """The paths, with each submodule's files in its place."""
    files = {path for path in paths if not path.endswith("/")}
    submodules = [path.removesuffix("/") for path in paths if path.endswith("/")]
    return sorted(files.union(*(snapshot.under(path) for path in submodules for snapshot in snapshots)))


def _is_withheld(path: str, copy: File, committed: Snapshot) -> bool:
    """Whether a snapshot would have kept the earlier content of this file out of the sandbox."""
    if path in committed or copy.mode == SYMLINK:
        return False
    with temporary_folder() as folder:
        write_file(folder / path, copy)
        return holds_credentials(folder, path)


def _undone(stack: contextlib.ExitStack, tree: Snapshot, changes: list[Change], commit: str) -> Snapshot:
    """`tree` without the changes. Every round of a turn finds the same one, with the results of its tests."""
    changed = {change.path for change in changes}
    kept = {path: blob for path, blob in tree.blobs.items() if path not in changed}
    earlier = {change.path: change.before for change in changes if change.before}

    def fill(folder: Path) -> None:
        copy_files(tree.root, kept, folder)
        for path, file in earlier.items():
            write_file(folder / path, file)

    key = str(tree.source), sorted(kept.items()), [(path, file.mode, file.sha256) for path, file in earlier.items()]
    with contextlib.closing(built_snapshot(key, fill, source=tree.source, lasting=False)) as files:
        return stack.enter_context(contextlib.closing(files.with_history(find_history(tree.source, commit))))
