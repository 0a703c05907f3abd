"""Handing a patch over: into the checkout, onto a branch, or as a pull request."""

import contextlib
import os
import re
import secrets
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from ctxagent.agent import github
from ctxagent.agent.annotated_patch import annotate
from ctxagent.agent.checkout import Checkout, is_url
from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.issue import Issue
from ctxagent.agent.pull_request import pull_request_body
from ctxagent.agent.result import Result
from ctxagent.agent.run_folder import PATCH_NAME
from ctxagent.sandbox.git import GitError, place_in_repository, user_git
from ctxagent.sandbox.patch import apply_patch
from ctxagent.store.errors import InputError
from ctxagent.store.leases import lease_temporary
from ctxagent.store.text import printable, shortened, without_credentials


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """`apply` writes the patch into the checkout. `branch` commits it on a new branch of that name, and leaves the
    checkout alone. `pull_request` also pushes that branch to `origin`, and opens a draft unless the fix is proven."""

    apply: bool = False
    branch: str | None = None
    pull_request: bool = False


def check_delivery(delivery: Delivery, checkout: Checkout, listener: Listener) -> None:
    """Refuse now what would fail only after the model has been paid for."""
    if checkout.cloned and (delivery.apply or (delivery.branch and not delivery.pull_request)):
        raise InputError("--apply and --branch need a checkout of yours, and REPO is a URL. Clone it, or use --pr.")
    if (delivery.branch or delivery.pull_request) and checkout.commit is None:
        raise InputError(f"{checkout.name} has no git commit to branch from. Commit first, or use --apply.")
    if delivery.branch is not None:
        reference = f"refs/heads/{delivery.branch}"
        if delivery.branch.startswith("-") or not _succeeds(checkout, "check-ref-format", reference):
            raise InputError(f"{delivery.branch!r} is not a valid branch name. Choose another for --branch.")
        for taken in user_git(checkout.folder, "for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads").split():
            name = taken.decode(errors="replace")
            if f"{name}/".startswith(f"{delivery.branch}/") or delivery.branch.startswith(f"{name}/"):
                raise InputError(f"The branch {name} exists already. Choose another name for --branch.")
    if delivery.pull_request:
        _pull_request_base(checkout)
    status = ("--no-optional-locks", "status", "--porcelain", ".")
    if (delivery.branch or delivery.pull_request) and user_git(checkout.folder, *status):
        listener(Notice("Warning: the proof will run with your uncommitted changes, and the branch will lack them."))


def apply_command(result: Result) -> str:
    """For the user to type. Inside a repository, git silently skips paths that lack the sub-folder."""
    command = ["git", "apply"] if is_url(result.repo) else ["git", "-C", result.repo, "apply"]
    with contextlib.suppress(GitError):
        _, prefix = place_in_repository(Path(result.repo))
        if prefix:
            command.append(f"--directory={prefix}")
    return shlex.join([*command, str(result.out / PATCH_NAME)])


def deliver(delivery: Delivery, checkout: Checkout, issue: Issue, result: Result) -> Result:
    """A step that fails becomes the result's `error`. What was done before it stands."""
    doing = "commit the patch on top of HEAD"
    try:
        if delivery.branch or delivery.pull_request:
            result = replace(result, branch=_commit(checkout, delivery.branch or _branch_name(issue), issue, result))
        if delivery.apply:
            doing = "apply the patch, perhaps because the files have changed since"
            apply_patch(checkout.folder, result.patch)
            result = replace(result, applied=True)
        if delivery.pull_request and result.branch:
            doing = "open the pull request"
            result = replace(result, pull_request=_open_pull_request(checkout, result.branch, issue, result))
    except InputError as error:
        said = without_credentials(" ".join(str(error).split()))
        message = f"Could not {doing} ({said}). The patch is kept in {result.out / PATCH_NAME}."
        return replace(result, error=message, exit_code=error.exit_code)
    return result


def _commit(checkout: Checkout, branch: str, issue: Issue, result: Result) -> str:
    """Through an index of our own, so that the user's index, files and uncommitted changes play no part."""
    top, prefix = place_in_repository(checkout.folder)
    parent = checkout.commit or "HEAD"
    work = lease_temporary()
    env = {"GIT_INDEX_FILE": str(work.folder / "index")}
    if not _succeeds(checkout, "var", "GIT_COMMITTER_IDENT"):
        for role in ("AUTHOR", "COMMITTER"):
            env |= {f"GIT_{role}_NAME": "ctxagent", f"GIT_{role}_EMAIL": "ctxagent@localhost"}
    try:
        user_git(top, "read-tree", parent, env=env)
        # The patch is of checked-out files, whose line ends and filters may differ from what git stores.
        files = work.folder / "files"
        (files / prefix).mkdir(parents=True)
        paths = {os.fsencode(prefix + hunk.path) for hunk in annotate(result.patch, [])}
        tracked = paths.intersection(user_git(top, "ls-files", "-z", env=env).split(b"\0"))
        in_files = (f"--git-dir={user_git(top, 'rev-parse', '--absolute-git-dir').decode().strip()}", "--work-tree=.")
        user_git(files, *in_files, "checkout-index", "-z", "--stdin", stdin=b"\0".join(tracked), env=env)
        apply_patch(files / prefix, result.patch)
        user_git(
            files, *in_files, "update-index", "--add", "--remove", "-z", "--stdin", stdin=b"\0".join(paths), env=env
        )
        tree = user_git(top, "write-tree", env=env).decode().strip()
    finally:
        work.discard()
    proof = f"Proof: {result.proof.command}" if result.proof and result.proof.proven else "The fix is not proven."
    message = printable("\n\n".join(filter(None, [_title(issue), result.summary, proof])) + "\n")
    commit = user_git(top, "commit-tree", tree, "-p", parent, stdin=message.encode(), env=env).decode().strip()
    user_git(top, "branch", "--", branch, commit)
    return branch


def _open_pull_request(checkout: Checkout, branch: str, issue: Issue, result: Result) -> str:
    repo, base = _pull_request_base(checkout)
    user_git(checkout.folder, "push", "origin", f"refs/heads/{branch}", env={"GIT_TERMINAL_PROMPT": "0"})
    body = pull_request_body(result, issue.url)
    return repo.open_pull_request(
        title=_title(issue), body=body, head=branch, base=base, draft=result.status != "proven"
    )


def _pull_request_base(checkout: Checkout) -> tuple[github.GitHubRepo, str]:
    """The current branch if `origin` has it, and else the default one."""
    repo = github.GitHubRepo.of_remote(checkout.origin())
    if repo is None:
        raise InputError(f"--pr needs a remote called `origin` on {github.host()}. Add one, or use --branch.")
    if not github.token():
        raise InputError("--pr needs a GitHub token. Set GITHUB_TOKEN, or run `gh auth login`.")
    if not user_git(checkout.folder, "branch", "--remotes", "--contains", "HEAD", "--list", "origin/*"):
        raise InputError("--pr would also publish commits of yours that `origin` lacks. Push them first.")
    default = repo.default_branch()
    current = user_git(checkout.folder, "branch", "--show-current").decode().strip()
    return repo, current if _succeeds(checkout, "show-ref", "--verify", f"refs/remotes/origin/{current}") else default


def _succeeds(checkout: Checkout, *arguments: str) -> bool:
    try:
        user_git(checkout.folder, *arguments)
    except GitError:
        return False
    return True


def _title(issue: Issue) -> str:
    return shortened(f"Fix: {issue.title}", 72)


def _branch_name(issue: Issue) -> str:
    return "ctxagent/" + "-".join([*re.findall(r"[a-z0-9]{1,20}", issue.title.lower())[:5], secrets.token_hex(2)])
