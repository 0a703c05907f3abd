"""An agent's turn as a change that `check` can examine. Its base holds the user's own uncommitted work."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from ctxagent.agent.change import ChangeOnBase
from ctxagent.agent.hooks.baseline import committed_between, read_copy
from ctxagent.agent.hooks.turns import Turn
from ctxagent.common.leases import temporary_folder
from ctxagent.common.text import some_of
from ctxagent.sandbox.copying import copy_files
from ctxagent.sandbox.credentials import holds_credentials
from ctxagent.sandbox.files import REGULAR, SYMLINK, Change, File, git_mode, write_file
from ctxagent.sandbox.git import offline_git, succeeds
from ctxagent.sandbox.history import find_history
from ctxagent.sandbox.snapshot import Snapshot, built_snapshot, snapshot_of_commit, take_snapshot


def read_turn(
    turn: Turn, stack: contextlib.ExitStack, leave_out: Sequence[Path], let_in: Sequence[str]
) -> ChangeOnBase:
    """Find how the working tree differs from the turn's start. `stack` keeps their files."""
    baseline, project = turn.baseline, Path(turn.baseline.project)
    commit, paths, notes = _foundation(turn), set(turn.paths), []
    if commit != baseline.head:
        # What a checkout, a pull or a rebase brought is not the agent's work.
        paths -= set(committed_between(project, baseline.head, commit)) - turn.now.stamps.keys()
        paths |= set(committed_between(project, commit, turn.now.head))
    tree = stack.enter_context(contextlib.closing(take_snapshot(project, leave_out, let_in)))
    committed = stack.enter_context(contextlib.closing(snapshot_of_commit(project, commit)))
    changes, left_out = [], []
    for path in _files(paths, tree, committed):
        before = committed.read(path)
        if path in baseline.stamps and commit == baseline.head:
            copy = read_copy(baseline, turn.copies_file, path)
            before = copy and File(copy[1], git_mode(copy[0]) or REGULAR)
            if not baseline.was_absent(path) and (not before or _is_withheld(path, before, committed)):
                left_out.append(path)
                continue
        if path in tree.withheld:
            left_out.append(path)
        elif before != tree.read(path):
            changes.append(Change(path, before, tree.read(path)))
    if changes and commit != baseline.head:
        notes.append(f"The turn moved to other commits, so its change is compared with {commit[:12]}.")
    if left_out:
        notes.append(f"Not checked, since they are too large or may hold credentials: {some_of(left_out)}.")
    base = _undone(stack, tree, changes, commit) if changes else tree
    description = f"An agent's turn in {project.name}"
    return ChangeOnBase(str(project), commit, base, changes, description, notes, tree.secrets, is_trusted=True)


def _foundation(turn: Turn) -> str:
    """The newest commit under the working tree that the turn did not make itself."""
    project, start = Path(turn.baseline.project), turn.baseline.head
    if turn.now.head == start:
        return start
    before = f"--min-age={turn.baseline.taken - 1}"
    has_older = offline_git(project, "rev-list", "-1", before, f"{start}..{turn.now.head}")
    if not has_older and succeeds(project, "merge-base", "--is-ancestor", start, turn.now.head):
        return start
    return offline_git(project, "rev-list", "-1", before, turn.now.head).decode().strip() or turn.now.head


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
