"""Checking the commit that a run names against the files that it began with."""

import contextlib
import os
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from ctxagent.agent.verifying.report import Kind, Remark
from ctxagent.agent.verifying.tree import COMMIT_ID, Tree
from ctxagent.sandbox.git import GitError, private_git, user_git
from ctxagent.store.text import shortened, some_of
from ctxagent.store.trajectory import Start


class CommitCheck(NamedTuple):
    """`note` names the files in which the run's tree differs from its commit."""

    remark: Remark | None = None
    note: str | None = None


def check_commit(start: Start, tree: Tree) -> CommitCheck:
    """The commit must hold the run's files, or be the one that was checked out while they had uncommitted changes."""
    folder, commit = tree.checkout.folder, start.commit
    try:
        began = datetime.fromisoformat(start.started_at).timestamp()
    except (ValueError, OverflowError):
        return _doubt("contradicted", "The run's start is not a time.")
    if commit is None:
        if tree.checkout.name == start.repo and tree.checkout.commit and (heads := _heads_at(folder, began)):
            return _doubt("unconfirmed", f"The run names no commit, though this folder was then at {heads[0]}.")
        return CommitCheck()
    if not COMMIT_ID.fullmatch(commit):
        return _doubt("contradicted", f"{shortened(commit, 80)!r} is not the id of a commit.")
    if _git(folder, "cat-file", "-t", commit) != "commit":
        cure = f"If it exists, run `git fetch origin {commit}` and verify again."
        return _doubt("unconfirmed", f"Your repository does not have the commit that the run names. {cure}")
    if not _was_before(folder, commit, int(_git(folder, "log", "-1", "--format=%ct", commit) or 0), began):
        return _doubt("unconfirmed", f"The commit {commit} was made after the run began.")
    changed = [] if tree.origin == "commit" else _changed_paths(tree, commit)
    if not changed:
        return CommitCheck()
    named = some_of(changed)
    if (tree.origin == "folder" and commit == tree.checkout.commit) or commit in _heads_at(folder, began):
        return CommitCheck(note=f"The run began with files that are not as its commit has them: {named}.")
    message = f"The run's files are not those of the commit {commit}, nor was that checked out when the run began."
    return _doubt("unconfirmed", f"{message} They differ in {named}.")


def _doubt(kind: Kind, message: str) -> CommitCheck:
    return CommitCheck(Remark(kind=kind, where="commit", message=message))


def _changed_paths(tree: Tree, commit: str) -> list[str]:
    listings = (
        user_git(tree.checkout.folder, "ls-tree", "-rz", commit),
        private_git(tree.snapshot.root, "ls-tree", "-rz", "HEAD"),
    )
    committed, copied = (set(listing.split(b"\0")) for listing in listings)
    return sorted({os.fsdecode(entry.partition(b"\t")[2]) for entry in committed ^ copied} - {""})


def _heads_at(folder: Path, moment: float) -> list[str]:
    """What HEAD was at `moment`, by the reflog and by the dates of its history. A later clone has only the second."""
    heads = []
    for options in (["--walk-reflogs", "--date=unix", "--format=%H %gd"], ["--first-parent", "--format=%H %ct"]):
        for line in _git(folder, "log", *options, "HEAD", "--").splitlines():
            commit, _, when = line.partition(" ")
            if _was_before(folder, commit, int(when.rpartition("{")[2].rstrip("}")), moment):
                heads.append(commit)
                break
    return heads


def _was_before(folder: Path, commit: str, second: int, moment: float) -> bool:
    """Git keeps whole seconds. Within the same second, the time of the commit's own file decides, if it has one."""
    if second != int(moment):
        return second < moment
    with contextlib.suppress(OSError):
        written = (folder / _git(folder, "rev-parse", "--git-path", f"objects/{commit[:2]}/{commit[2:]}")).stat()
        return not moment < written.st_mtime < second + 1
    return True


def _git(folder: Path, *arguments: str) -> str:
    """Git's answer, or nothing if it has none."""
    try:
        # In a partial clone, asking after an object would fetch it.
        return os.fsdecode(
            user_git(folder, "-c", "log.showSignature=false", *arguments, env={"GIT_NO_LAZY_FETCH": "1"})
        ).strip()
    except GitError:
        return ""
