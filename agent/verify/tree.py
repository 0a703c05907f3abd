"""Finding the very files that a run began with, and checking the commit that it names against them."""

import contextlib
import os
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from ctxagent.agent.delivery.sharing import local_runs
from ctxagent.agent.run_folder import outputs_of_rounds
from ctxagent.agent.verify.record import StoredRun, stored_section
from ctxagent.agent.verify.report import Kind, Remark
from ctxagent.common.errors import InputError
from ctxagent.common.text import shortened, some_of
from ctxagent.sandbox.checkout import Checkout, open_checkout
from ctxagent.sandbox.git import GitError, blobs, user_git
from ctxagent.sandbox.history import find_history
from ctxagent.sandbox.snapshot import Snapshot, earlier_snapshot, snapshot_of_commit, take_snapshot
from ctxagent.store.trajectory import Start

COMMIT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class CommitCheck(NamedTuple):
    """`note` names the files in which the run's tree differs from its commit."""

    remark: Remark | None = None
    note: str | None = None


class Tree(NamedTuple):
    """It `is_reviewers` if they chose these files. A run can name any folder, and any commit of a fork."""

    checkout: Checkout
    snapshot: Snapshot
    description: str
    is_reviewers: bool
    origin: Literal["folder", "commit", "cache"]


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
    committed = blobs(user_git(tree.checkout.folder, "ls-tree", "-rz", commit))
    return sorted({path for path, _ in committed.items() ^ tree.snapshot.blobs.items()})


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


def open_tree(stack: contextlib.ExitStack, run: StoredRun, repo: str | None, let_in: Sequence[str]) -> Tree:
    """Find the run's files, with as much of the history as the run was shown. The checkout is not written."""
    tree, shown = _find_files(stack, run, repo, let_in), run.start.history
    history = find_history(tree.checkout.folder, run.start.commit, shown) if shown else None
    snapshot = tree.snapshot.as_in_format_1() if run.start.version == 1 else tree.snapshot.with_history(history)
    return tree._replace(snapshot=stack.enter_context(contextlib.closing(snapshot)))


def history_note(start: Start, tree: Tree) -> str | None:
    """Say what the replay lacks of the history that the run had, which may be why git prints something else."""
    history = tree.snapshot.git.history
    if not start.history or not history:
        return "The run had the git history, and the replay has not." if start.history else None
    if set(history.shallow) - set(start.history.shallow):
        return "Your clone is shallow, so the replay may have less history than the run. Run `git fetch --unshallow`."
    missing = sorted(set(start.history.tags) - {tag.name for tag in history.tags})
    return f"Your repository lacks tags that the run had: {some_of(missing)}. Fetch them." if missing else None


def _find_files(stack: contextlib.ExitStack, run: StoredRun, repo: str | None, let_in: Sequence[str]) -> Tree:
    """The working tree, the run's commit or an earlier copy, whichever is the run's."""
    commit = run.start.commit if COMMIT_ID.fullmatch(run.start.commit or "") else None
    place = _recorded_folder(run, commit) if repo is None else repo
    checkout = stack.enter_context(open_checkout(place, commit, history=run.start.history is not None))
    chosen = repo is not None and not checkout.cloned

    def copied(patterns: Sequence[str]) -> Snapshot:
        return stack.enter_context(
            contextlib.closing(take_snapshot(checkout.folder, outputs_of_rounds(run.folder, run.start), patterns))
        )

    snapshot = copied(let_in)
    if snapshot.digest != run.start.tree and (patterns := _let_in_by_run(run, snapshot)) != list(let_in):
        # This copy is used only if it has the run's digest, which no one could name without having had these files.
        snapshot = copied(patterns)
    if snapshot.digest == run.start.tree:
        where = f"at commit {checkout.commit}" if checkout.cloned else "as it stands"
        return Tree(checkout, snapshot, f"{checkout.name}, {where}", chosen, "folder")
    if commit and _holds(checkout.folder, "cat-file", "-e", f"{commit}^{{commit}}"):
        with contextlib.suppress(InputError):
            snapshot = stack.enter_context(contextlib.closing(snapshot_of_commit(checkout.folder, commit)))
        if snapshot.digest == run.start.tree:
            is_merged = _holds(checkout.folder, "merge-base", "--is-ancestor", commit, "HEAD")
            where = f"at commit {commit}" + ("" if is_merged else ", which is not in the history of your HEAD")
            return Tree(checkout, snapshot, f"{checkout.name}, {where}", chosen and is_merged, "commit")
        cure = f"Nor are those of its commit {commit}: it had uncommitted changes, sub-modules or other line ends."
    else:
        cure = f"Fetch its commit: `git fetch origin {commit}`." if commit else "It was not made at a git commit."
    if earlier := earlier_snapshot(checkout.folder, run.start.tree):
        stack.callback(earlier.close)
        where = "as it stood when an earlier command copied it"
        return Tree(checkout, earlier, f"{checkout.name}, {where}", chosen, "cache")
    raise InputError(
        f"The files of {checkout.name} are not those that the run began with. {cure} "
        "Give --repo a folder that holds exactly those files: without the patch (`git apply -R`), or any new file."
    )


def _let_in_by_run(run: StoredRun, snapshot: Snapshot) -> list[str]:
    """Patterns for the files of credentials that the run had. In format 1 it had all but the ignored ones."""
    if run.start.version == 1:
        paths = (path for path in snapshot.withheld if not snapshot.ignore_rules.ignores(path))
        return ["/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", path) for path in paths]
    patterns = stored_section(run.sessions[0].briefing, "sandbox").get("let_in")
    return list(map(str, patterns)) if isinstance(patterns, list) else []


def _recorded_folder(run: StoredRun, commit: str | None) -> Path:
    """Nothing is cloned, and no folder is read, on the word of the record alone."""
    folder = Path(run.start.repo)
    is_here = folder.is_absolute() and os.path.isdir(folder)
    if is_here and (run.folder in local_runs() or (commit and _holds(folder, "cat-file", "-e", commit))):
        return folder
    raise InputError(
        f"The run was made on {shortened(run.start.repo, 200)!r}. "
        "Say where you have that repository, as in `--repo .`, or give --repo its URL."
    )


def _holds(folder: Path, *arguments: str) -> bool:
    try:
        # In a partial clone, asking after an object would fetch it.
        user_git(folder, *arguments, env={"GIT_NO_LAZY_FETCH": "1"})
    except GitError:
        return False
    return True
