"""Going on from a pull request, whoever wrote it. Its base is where its branch left the one that it is for."""

import contextlib
import os
from dataclasses import replace
from typing import NamedTuple

from ctxagent.agent.change import MAX_PATCH_BYTES
from ctxagent.agent.delivery.pull_branch import fetch, paths_changed, remote_for, tip_of
from ctxagent.agent.events import Listener
from ctxagent.agent.issues.pull_requests import Pull
from ctxagent.agent.revising.inheritance import as_records
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.text import one_line, some_of
from ctxagent.sandbox.checkout import Checkout
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.git import GitError, user_git
from ctxagent.sandbox.snapshot import Snapshot, snapshot_of_commit
from ctxagent.store.trajectory import FileChange


class PullFiles(NamedTuple):
    """`checkout` names the base's commit, and `changes` lead from `base` to the pull request's head."""

    checkout: Checkout
    base: Snapshot
    changes: list[FileChange]


def read_pull_files(stack: contextlib.ExitStack, checkout: Checkout, pull: Pull, listener: Listener) -> PullFiles:
    """Fetch the pull request. A checkout of the user's gets its objects, and no ref or file."""
    if checkout.commit is None:
        raise InputError(
            f"{checkout.name} is no git repository. Give --repo a clone of {pull.target.slug}, or drop it."
        )
    folder, remote = checkout.folder, remote_for(checkout, pull.target)
    if not (tip := tip_of(folder, remote, pull.base_branch)):
        raise InputError(f"The branch {pull.base_branch}, which {pull.url} is for, is gone. Change its base on GitHub.")
    fetch(folder, remote, pull.head, tip)
    try:
        commit = user_git(folder, "merge-base", pull.head, tip).decode().strip()
    except GitError:
        raise InputError(
            f"{checkout.name} has no commit that {pull.branch} and {pull.base_branch} share. If the clone is shallow, "
            "run `git fetch --unshallow`, or in GitHub Actions check out with `fetch-depth: 0`."
        ) from None
    if checkout.cloned:
        try:  # Only the base, whose files and submodules are the maintainers'.
            user_git(folder, "checkout", "--quiet", "--detach", commit)
            user_git(folder, "submodule", "update", "--quiet", "--init", "--recursive")
        except GitError as error:
            raise InputError(
                f"Could not check out {commit} ({one_line(error, 300)}). Try --repo with a clone."
            ) from None
    base = stack.enter_context(contextlib.closing(snapshot_of_commit(folder, commit)))
    changes = changes_up_to(pull.head, checkout := replace(checkout, commit=commit), base)
    everything = os.fsdecode(user_git(folder, "diff-tree", "-r", "-z", "--name-only", commit, pull.head, "--", ":/"))
    prefix = os.fsdecode(user_git(folder, "rev-parse", "--show-prefix")).rstrip("\n")
    if unseen := sorted(set(everything.split("\0")) - {"", *(prefix + change.path for change in changes)}):
        said = "are submodules or lie outside the project, so they stay as they are and are not tested"
        listener(Notice(f"Warning: these changes of the pull request {said}: {some_of(unseen)}."))
    return PullFiles(checkout, base, as_records(base, changes, {}))


def changes_up_to(head: str, checkout: Checkout, base: Snapshot) -> list[Change]:
    """How the files of the commit `head` differ from `base`, which is a snapshot of the checkout's commit."""
    with contextlib.closing(snapshot_of_commit(checkout.folder, head)) as files:
        after = {path: files.read(path) for path in paths_changed(checkout.folder, checkout.commit or "HEAD", head)}
        after = {path: file for path, file in after.items() if file != base.read(path)}
        if sum(file.size for file in after.values() if file) > MAX_PATCH_BYTES:
            raise InputError(
                f"The files that the pull request changes hold over {MAX_PATCH_BYTES >> 20} MB. "
                "Check out its branch, and use `ctxagent solve` there."
            )
        return [Change(path, base.read(path), file and File(file.data, file.mode)) for path, file in after.items()]
