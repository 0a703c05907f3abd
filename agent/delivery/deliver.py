"""What `--apply`, `--branch` and `--pr` check before a run, and do after it."""

import asyncio
import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ctxagent.agent.delivery.apply import apply_round, apply_to, report_merged
from ctxagent.agent.delivery.branch import Committer
from ctxagent.agent.delivery.pull_branch import (
    NO_PROMPT,
    PUSH,
    PullBranch,
    changes_a_submodule,
    fetch,
    paths_changed,
    remote_for,
)
from ctxagent.agent.delivery.pull_request import pull_request_body
from ctxagent.agent.delivery.replies import reply, why_not_pushed
from ctxagent.agent.events import Listener
from ctxagent.agent.issues import github
from ctxagent.agent.issues.issue import Issue
from ctxagent.agent.issues.pull_requests import find_pull, read_pull
from ctxagent.agent.proof.on_commit import holds_on_commit
from ctxagent.agent.result import SUCCESSES, Result
from ctxagent.agent.run_folder import PATCH_NAME, note_pull_request
from ctxagent.common.errors import CtxagentError, InputError, SandboxError, explained_os_errors
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.common.text import printable, shortened, some_of, without_credentials
from ctxagent.sandbox.checkout import Checkout
from ctxagent.sandbox.files import Files
from ctxagent.sandbox.git import GitError, succeeds, user_git
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import Config
from ctxagent.store.secrets import redactor_for
from ctxagent.store.trajectory import Proof, PullRequest, Revision
from ctxagent.store.trajectory_file import read_trajectory


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """`apply` writes the patch into the checkout. `branch` commits it on a new branch of that name, and leaves the
    checkout alone. `pull_request` also pushes that branch to `origin`, and opens a draft if the patch is unproven or
    rewrites a test. For a run that belongs to a pull request, it adds a commit to that one's branch, and replies."""

    apply: bool = False
    branch: str | None = None
    pull_request: bool = False

    @property
    def options(self) -> list[str]:
        """The command line's words for this delivery."""
        flags = [flag for flag, is_set in (("--apply", self.apply), ("--pr", self.pull_request)) if is_set]
        return [*flags, "--branch", self.branch] if self.branch else flags

    @property
    def commits(self) -> bool:
        return self.branch is not None or self.pull_request


def check_delivery(delivery: Delivery, checkout: Checkout, listener: Listener, pull: PullRequest | None = None) -> None:
    """Refuse now what would fail only after the model has been paid for, and say what could."""
    if checkout.cloned and pull and (delivery.apply or delivery.branch):
        raise InputError("--apply and --branch need a checkout of yours. Name it with --repo, or use --pr.")
    if checkout.cloned and (delivery.apply or (delivery.branch and not delivery.pull_request)):
        raise InputError("--apply and --branch need a checkout of yours, and REPO is a URL. Clone it, or use --pr.")
    if delivery.apply and not os.access(checkout.folder, os.W_OK):
        raise InputError(f"--apply cannot write to {checkout.name}. Check its permissions, or drop --apply.")
    if not delivery.commits:
        return
    if checkout.commit is None or not succeeds(checkout.folder, "cat-file", "-e", checkout.commit):
        raise InputError(f"{checkout.name} has no git commit to branch from. Commit first, or use --apply.")
    if delivery.branch is not None:
        _check_branch_name(delivery.branch, checkout)
    if pull:
        listener(Notice(f"The commit will go on top of {pull.url}."))
        _check_pull_branch(pull, checkout, will_push=delivery.pull_request)
    elif delivery.pull_request:
        _pull_request_base(checkout)
        _check_push(delivery.branch or _branch_name(""), checkout)
    with Committer(checkout) as committer:
        committer.try_committing()
        if names := ", ".join(committer.submodules):
            listener(Notice(f"Warning: a branch cannot hold a fix in a submodule ({names}). --apply can deliver one."))
        if committer.hook("pre-commit"):
            listener(Notice("Your pre-commit hook will not run: it could run the model's code outside the sandbox."))
    if not pull and user_git(checkout.folder, "--no-optional-locks", "status", "--porcelain", "."):
        said = "A fix to their lines or files cannot be committed, and a proof counts only if it holds without them."
        listener(Notice(f"Warning: the branch will lack your uncommitted changes. {said}"))


class _Commit(NamedTuple):
    """`result` is as it stands for this commit, which lacks the user's changes to the `uncommitted` files.

    The `id` is None if a pull request's branch has the patch already.
    """

    id: str | None
    result: Result
    uncommitted: set[str]


@dataclass(frozen=True)
class Courier:
    """Delivers the patch of a run that began from `snapshot`.

    A later round has a `revision`. If it belongs to a `pull` request, its commit goes on top of that one's head.
    """

    delivery: Delivery
    checkout: Checkout
    snapshot: Snapshot
    issue: Issue
    config: Config
    listener: Listener
    revision: Revision | None = None
    pull: PullRequest | None = None

    @cached_property
    def redactor(self) -> Redactor:
        return redactor_for(self.config, self.snapshot.secrets)

    async def deliver(self, result: Result) -> Result:
        """Hand the patch over. A step that fails becomes the result's `error`, and what was done before it stands."""
        if not (result.patch or self.revision) or result.stop_reason in ("error", "interrupted"):
            return result
        doing = "commit the patch"
        try:
            with explained_os_errors():
                # The push comes before --apply, or a pre-push hook would run the model's code outside the sandbox.
                commit = _Commit(None, result, set())
                if self.delivery.commits and result.patch:
                    commit = await self._commit(result)
                    result = replace(result, branch=commit.result.branch)
                if self.delivery.pull_request and self.pull:
                    doing = "push to the pull request"
                    branch = await asyncio.to_thread(PullBranch.find, self.checkout, self.pull)
                    pushed = await asyncio.to_thread(self._push, branch, commit)
                    result = replace(result, pushed=pushed, pull_request=self.pull.url)
                    doing = "reply on the pull request"
                    threads = self.revision.threads if self.revision else []
                    told = replace(commit.result, pushed=pushed)
                    url = await asyncio.to_thread(reply, branch.pull, told, threads, self.redactor, commit.uncommitted)
                    result = replace(result, reply=url)
                elif self.delivery.pull_request and commit.id:
                    doing = "open the pull request"
                    url = await asyncio.to_thread(self._open_pull_request, commit.result, commit.uncommitted)
                    result = replace(result, pull_request=url)
                    note_pull_request(result.out, PullRequest(url=url, head=commit.id))
                if self.delivery.apply:
                    doing = "apply the patch, so your checkout is as it was"
                    report_merged(await asyncio.to_thread(self._apply, result), self.listener)
                    result = replace(result, applied=True)
        except CtxagentError as error:
            said = without_credentials(" ".join(str(error).split())).removesuffix(".")
            message = f"Could not {doing}: {said}. The patch is kept in {result.out / PATCH_NAME}."
            return replace(result, error=message, exit_code=InputError.exit_code)
        return result

    def _apply(self, result: Result) -> list[str]:
        if self.revision:
            return apply_round(self.checkout.folder, result.out, self.revision, result.patch, self.snapshot)
        return apply_to(self.checkout.folder, result.patch, lambda path: [self.snapshot.read(path)])

    async def _commit(self, result: Result) -> _Commit:
        with Committer(self.checkout) as committer:
            committed = await asyncio.to_thread(committer.uncommitted, self.snapshot)
            tree, patched = await asyncio.to_thread(committer.patched_tree, result.patch, self.snapshot)
            proof = result.proof if result.status == "proven" else None
            if proof and (doubt := await self._doubt(proof, result, committer, committed, patched)):
                self.listener(Notice(f"Warning: the branch does not claim the proof. {doubt}"))
                unclaimed = updated(proof, proven=False, reason=doubt, before=None, after=None)
                result = replace(result, status="unproven", proof=unclaimed)
            body = self.redactor.for_publishing("\n\n".join(filter(None, [result.summary, *_claims(result)])))
            message, branch = printable(f"{self._subject()}\n\n{body}\n"), self.delivery.branch
            if self.pull:
                commit = await asyncio.to_thread(self._commit_on_head, self.pull.head, committer, patched, message)
            else:
                branch = branch or _branch_name(self._title())
                commit = await asyncio.to_thread(committer.commit, tree, message, branch)
        return _Commit(commit, replace(result, branch=branch if commit else None), set(committed))

    def _commit_on_head(self, head: str, of_base: Committer, patched: Files, message: str) -> str | None:
        """Commit whatever gives `head` the very files that were examined: the base's, with the whole patch."""
        changed = paths_changed(self.checkout.folder, self.checkout.commit or "HEAD", head)
        with Committer(replace(self.checkout, commit=head)) as committer:
            tree = committer.tree_with({**of_base.files(changed), **patched})
            return committer.commit(tree, message, self.delivery.branch) if tree else None

    def _push(self, branch: PullBranch, commit: _Commit) -> str | None:
        """Returns the commit, if it was pushed."""
        if why := why_not_pushed(commit.result):
            self.listener(Notice(f"Nothing is pushed, because {why}."))
        if why or not commit.id:
            return None
        # What the branch holds already is published, whoever wrote it.
        added = user_git(self.checkout.folder, "diff-tree", "--patch", "--binary", f"{commit.id}^", commit.id)
        if path := self.redactor.leak_in_patch(added):
            raise InputError(f"the patch adds a secret to {path}. Remove it first")
        branch.push(commit.id)
        note_pull_request(commit.result.out, PullRequest(url=branch.pull.url, head=commit.id))
        return commit.id

    async def _doubt(
        self, proof: Proof, result: Result, committer: Committer, committed: Files, patched: Files
    ) -> str | None:
        """Why the proof cannot be claimed for the commit. None if it can."""
        if origin := self.revision and self.revision.origin:  # Its files came from commits, and not from the checkout.
            if changes_a_submodule(self.checkout.folder, self.checkout.commit or "HEAD", origin.head):
                return "The proof ran without the pull request's change to a submodule."
        elif committer.submodules_differ():
            return "The proof ran with changes to a submodule that this commit lacks."
        if not committed:
            return None
        self.listener(Notice("Running the proof again without your uncommitted changes", transient=True))
        try:
            if await holds_on_commit(
                proof, read_trajectory(result.out), self.snapshot, committed, patched, self.config
            ):
                return None
        except SandboxError:
            return "The proof ran with uncommitted changes, and its environment could not be built without them."
        return "The proof holds only with uncommitted changes that this commit lacks."

    def _open_pull_request(self, result: Result, uncommitted: set[str]) -> str:
        if path := self.redactor.leak_in_patch(result.patch):
            raise InputError(f"the patch adds a secret to {path}, so {result.branch} was not pushed. Remove it first")
        repo, base = _pull_request_base(self.checkout)
        reference = f"refs/heads/{result.branch}"
        user_git(self.checkout.folder, *PUSH, "origin", f"{reference}:{reference}", env=NO_PROMPT)
        return repo.open_pull_request(
            title=self._subject(),
            body=pull_request_body(result, self.issue.url, self.redactor, uncommitted),
            head=result.branch or "",
            base=base,
            draft=result.status not in SUCCESSES or bool(result.changed_tests),
        )

    def _title(self) -> str:
        # The whole issue is redacted, since a secret may run on past its first line.
        return replace(self.issue, text=self.redactor.for_publishing(self.issue.text)).title

    def _subject(self) -> str:
        if self.pull:
            return shortened(f"Revise: {self._title()}", 72)
        return shortened(f"Fix: {self._title()}" if self.config.agent.kind == "fix" else self._title(), 72)


def _claims(result: Result) -> Iterator[str]:
    """The lines of a commit's message that say what was established."""
    if result.status == "proven" and result.proof:
        yield f"Proof: {result.proof.command}"
    elif result.status != "checked":
        yield "The fix is not proven."
    for label, tests in (("Regressions", result.regressions), ("Changed tests", result.changed_tests)):
        if tests:
            yield f"{label}: {some_of(tests)}"


def _check_branch_name(branch: str, checkout: Checkout) -> None:
    is_valid = succeeds(checkout.folder, "check-ref-format", f"refs/heads/{branch}")
    if branch.startswith("-") or branch == "HEAD" or not is_valid:
        raise InputError(f"{branch!r} is not a valid branch name. Choose another for --branch.")
    for taken in user_git(checkout.folder, "for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads").split():
        name = taken.decode(errors="replace")
        if f"{name}/".startswith(f"{branch}/") or branch.startswith(f"{name}/"):
            raise InputError(f"The branch {name} exists already. Choose another name for --branch.")


def _check_pull_branch(pull: PullRequest, checkout: Checkout, *, will_push: bool) -> None:
    if will_push:
        branch = PullBranch.find(checkout, pull)
        fetch(checkout.folder, branch.remote, pull.head)
        branch.push(pull.head, as_trial=True)
    elif not succeeds(checkout.folder, "cat-file", "-e", "--end-of-options", pull.head):
        fetch(checkout.folder, remote_for(checkout, read_pull(find_pull(pull.url)).target), pull.head)


def _check_push(branch: str, checkout: Checkout) -> None:
    trial = (*PUSH, "--dry-run", "--no-verify", "--porcelain", "--force", "origin")
    try:
        answer = user_git(checkout.folder, *trial, f"{checkout.commit}:refs/heads/{branch}", env=NO_PROMPT)
    except GitError as error:
        said = without_credentials(" ".join(str(error).split()))
        raise InputError(
            f"--pr cannot push to `origin` ({said}). Check that `git push` can, or use --branch."
        ) from None
    if b"[new branch]" not in answer:
        raise InputError(f"The branch {branch} exists already on `origin`. Choose another name for --branch.")


def _pull_request_base(checkout: Checkout) -> tuple[github.GitHubRepo, str]:
    """The current branch if `origin` has the run's commit on it, else the default branch, else any that has it."""
    repo = github.GitHubRepo.of_remote(checkout.origin())
    if repo is None:
        raise InputError(f"--pr needs a remote called `origin` on {github.host()}. Add one, or use --branch.")
    if not github.token():
        raise InputError("--pr needs a GitHub token. Set GITHUB_TOKEN, or run `gh auth login`.")
    listing = ("for-each-ref", "--format=%(refname:lstrip=3)", f"--contains={checkout.commit}", "refs/remotes/origin")
    holders = [name for name in os.fsdecode(user_git(checkout.folder, *listing)).split() if name != "HEAD"]
    if not holders and not checkout.cloned:
        raise InputError("--pr would also publish commits of yours that `origin` lacks. Push them first.")
    default = repo.default_branch()
    current = os.fsdecode(user_git(checkout.folder, "branch", "--show-current")).strip()
    return repo, next((name for name in (current, default, *holders) if name in holders), default)


def _branch_name(title: str) -> str:
    return "ctxagent/" + "-".join([*re.findall(r"[a-z0-9]{1,20}", title.lower())[:5], secrets.token_hex(2)])
