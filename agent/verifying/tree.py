"""Finding, on the reviewer's machine, the very files that a run began with."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ctxagent.agent.checkout import Checkout, open_checkout
from ctxagent.agent.run_folder import output_paths
from ctxagent.agent.sharing import local_runs
from ctxagent.agent.verifying.record import StoredRun, stored_section
from ctxagent.sandbox.git import GitError, place_in_repository, user_git
from ctxagent.sandbox.snapshot import Snapshot, built_snapshot, earlier_snapshot, take_snapshot
from ctxagent.store.errors import InputError
from ctxagent.store.leases import lease_temporary
from ctxagent.store.text import shortened

COMMIT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class Tree(NamedTuple):
    """It `is_reviewers` if they chose these files. A run can name any folder, and any commit of a fork."""

    checkout: Checkout
    snapshot: Snapshot
    description: str
    is_reviewers: bool
    origin: Literal["folder", "commit", "cache"]


def open_tree(stack: contextlib.ExitStack, run: StoredRun, repo: str | None, let_in: Sequence[str]) -> Tree:
    """The working tree, the run's commit or an earlier copy, whichever is the run's. The checkout is not written."""
    commit = run.start.commit if COMMIT_ID.fullmatch(run.start.commit or "") else None
    checkout = stack.enter_context(open_checkout(_recorded_folder(run, commit) if repo is None else repo, commit))
    chosen = repo is not None and not checkout.cloned

    def copied(patterns: Sequence[str]) -> Snapshot:
        return stack.enter_context(
            contextlib.closing(take_snapshot(checkout.folder, output_paths(run.folder), patterns))
        )

    snapshot = copied(let_in)
    if snapshot.digest != run.start.tree and (patterns := _let_in_by_run(run, snapshot)) != list(let_in):
        # This copy is used only if it has the run's digest, which no one could name without having had these files.
        snapshot = copied(patterns)
    if snapshot.digest == run.start.tree:
        where = f"at commit {checkout.commit}" if checkout.cloned else "as it stands"
        return Tree(checkout, snapshot, f"{checkout.name}, {where}", chosen, "folder")
    if commit and _holds(checkout.folder, "cat-file", "-e", f"{commit}^{{commit}}"):
        with contextlib.suppress(GitError):
            snapshot = stack.enter_context(contextlib.closing(_snapshot_of_commit(checkout.folder, commit)))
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


def _snapshot_of_commit(folder: Path, commit: str) -> Snapshot:
    top, prefix = place_in_repository(folder)

    def fill(tree: Path) -> None:
        work = lease_temporary()
        try:
            env = {"GIT_INDEX_FILE": str(work.folder / "index")}
            user_git(top, "-c", "core.sparseCheckout=false", "read-tree", f"{commit}:{prefix}", env=env)
            user_git(top, "checkout-index", "--all", f"--prefix={tree}/", env=env)
        finally:
            work.discard()

    return built_snapshot((str(folder), commit), fill, source=folder, lasting=False)


def _holds(folder: Path, *arguments: str) -> bool:
    try:
        # In a partial clone, asking after an object would fetch it.
        user_git(folder, *arguments, env={"GIT_NO_LAZY_FETCH": "1"})
    except GitError:
        return False
    return True
