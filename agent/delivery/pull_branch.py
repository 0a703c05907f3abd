"""The branch of an existing pull request: fetching it, and adding a commit to it, never by force."""

import os
from dataclasses import dataclass
from pathlib import Path

from ctxagent.agent.issues.github import GitHubRepo
from ctxagent.agent.issues.pull_requests import Pull, Remote, find_pull, read_pull
from ctxagent.common.errors import InputError
from ctxagent.common.text import one_line, without_credentials
from ctxagent.sandbox.checkout import Checkout
from ctxagent.sandbox.git import GITLINK, GitError, blobs, succeeds, user_git
from ctxagent.store.trajectory import PullRequest

NO_PROMPT = {"GIT_TERMINAL_PROMPT": "0"}
# The user's settings could otherwise publish their tags and their submodules' commits too.
PUSH = ("push", "--no-follow-tags", "--recurse-submodules=no")
_FETCH = ("fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--recurse-submodules=no", "--no-auto-gc")


@dataclass(frozen=True)
class PullBranch:
    """A branch that is still at the commit which a run knows of. `remote` is git's name or URL for its repository."""

    pull: Pull
    folder: Path
    remote: str

    @classmethod
    def find(cls, checkout: Checkout, known: PullRequest) -> "PullBranch":
        """Raises InputError if the pull request has been closed, or its branch is gone or has moved."""
        pull = read_pull(find_pull(known.url))
        remote = remote_for(checkout, pull.source) if pull.source else None
        # A plain push would also bring back a branch that was deleted, or commits that were taken off it.
        if not remote or not (tip := tip_of(checkout.folder, remote, pull.branch)):
            raise InputError(f"The branch of {pull.url} has been deleted. Restore it, or drop --pr.")
        if tip != known.head:
            raise InputError(
                f"The branch {pull.branch} has moved from {known.head[:12]} to {tip[:12]}, and nothing is pushed over "
                f"that. Run `ctxagent revise {pull.url}` to go on from its new head."
            )
        return cls(pull, checkout.folder, remote)

    def push(self, commit: str, *, as_trial: bool = False) -> None:
        options = ["--dry-run", "--no-verify"] if as_trial else []
        try:
            user_git(
                self.folder,
                *PUSH,
                *options,
                "--",
                self.remote,
                f"{commit}:refs/heads/{self.pull.branch}",
                env=NO_PROMPT,
            )
        except GitError as error:
            where = f"{self.pull.branch} of {self.pull.source.slug if self.pull.source else ''}"
            cure = "Check that `git push` can"
            if self.pull.is_from_fork:
                cure = "That is a fork, so its author must allow edits by maintainers"
            raise InputError(f"Cannot push to {where} ({_said(error)}). {cure}, or drop --pr.") from None


def remote_for(checkout: Checkout, repo: Remote) -> str:
    """`origin` if that is the repository. Otherwise its URL, in the protocol that the user has set up for `origin`."""
    origin = checkout.origin() or ""
    if not (ours := GitHubRepo.of_remote(origin)):
        return repo.https
    if ours.slug.lower() == repo.slug.lower():
        return "origin"
    return repo.https if origin.startswith("http") else repo.ssh


def tip_of(folder: Path, remote: str, branch: str) -> str | None:
    try:
        listing = user_git(folder, "ls-remote", "--", remote, f"refs/heads/{branch}", env=NO_PROMPT)
    except GitError as error:
        raise InputError(f"Cannot reach {remote} ({_said(error)}). Check that `git fetch` can.") from None
    rows = (row.split("\t") for row in os.fsdecode(listing).splitlines())
    return next((commit for commit, name in rows if name == f"refs/heads/{branch}"), None)


def fetch(folder: Path, remote: str, *commits: str) -> None:
    """Get those of the commits that are missing. No ref changes."""
    if missing := [commit for commit in commits if not succeeds(folder, "cat-file", "-e", "--end-of-options", commit)]:
        try:
            user_git(folder, *_FETCH, "--", remote, *missing, env=NO_PROMPT)
        except GitError as error:
            raise InputError(f"Cannot fetch from {remote} ({_said(error)}). Check that `git fetch` can.") from None


def paths_changed(folder: Path, base: str, head: str) -> list[str]:
    """The files under `folder` in which two commits differ. A submodule is not a file."""
    differing = _differing(folder, base, head)
    return sorted({path for path, _ in differing} - {path for path, mode in differing if mode == GITLINK})


def changes_a_submodule(folder: Path, base: str, head: str) -> bool:
    return any(mode == GITLINK for _, mode in _differing(folder, base, head))


def _differing(folder: Path, base: str, head: str) -> list[tuple[str, int]]:
    """The path and the mode of each entry that only one of the commits has."""
    before, after = (blobs(user_git(folder, "ls-tree", "-rz", commit)) for commit in (base, head))
    return [(path, mode) for path, (mode, _) in before.items() ^ after.items()]


def _said(error: GitError) -> str:
    return without_credentials(one_line(error, 400))
