"""Beginning a later round, after a run or after a pull request. Either way it is a new run on the same base."""

import asyncio
import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from ctxagent.agent.checkouts import check_out
from ctxagent.agent.delivery.deliver import Delivery, check_delivery
from ctxagent.agent.delivery.pull_branch import remote_for
from ctxagent.agent.events import Listener
from ctxagent.agent.first_base import open_base
from ctxagent.agent.issues import github
from ctxagent.agent.issues.issue import MAX_IMAGES, GitHubLink, Issue, read_issue, with_images, with_links
from ctxagent.agent.issues.pull_requests import Pull, find_pull, read_pull
from ctxagent.agent.revising.from_pull_request import read_pull_files
from ctxagent.agent.revising.from_run import LastRound
from ctxagent.agent.revising.review import read_review
from ctxagent.agent.run import new_start
from ctxagent.agent.run_folder import (
    check_room_for_rounds,
    note_pull_request,
    output_paths,
    outputs_of_rounds,
    pull_request_of,
)
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.common.records import updated
from ctxagent.models.trained import with_trained_settings
from ctxagent.sandbox.checkout import Checkout, is_url
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import Config
from ctxagent.store.config_sources import with_repo_config
from ctxagent.store.resumed_settings import is_own
from ctxagent.store.secrets import redactor_for
from ctxagent.store.trajectory import FORMAT_VERSION, Image, PullRequest, Revision, Start


@dataclass(frozen=True)
class ReviseOptions:
    """What the user gave to `revise`, apart from its target and its settings."""

    message: str
    repo: str | os.PathLike[str] | None
    images: list[Image]
    out: Path
    delivery: Delivery
    listener: Listener


@dataclass(frozen=True)
class BegunRound:
    """All that a round's run needs. `pull` is the pull request that it belongs to, and `last` the run before it."""

    start: Start
    checkout: Checkout
    base: Snapshot
    config: Config
    pull: PullRequest | None
    last: LastRound | None = None

    def copy_earlier_rounds(self, folder: Path) -> None:
        """Put into the run's folder what it keeps of the rounds before it."""
        if self.last and self.start.revision:
            self.last.copy_rounds_into(folder, self.start.revision)
        if self.pull:
            note_pull_request(folder, self.pull)


async def after_run(stack: contextlib.ExitStack, last: LastRound, asked: ReviseOptions, config: Config) -> BegunRound:
    first, listener = last.trajectory.start, asked.listener
    if not asked.message:
        raise InputError('Say what to change, as in `ctxagent revise RUN "Also handle an empty list."`.')
    if asked.out.is_relative_to(last.folder) or last.folder in output_paths(asked.out):
        raise InputError(f"The run in {last.folder} stays as it is. Choose another --out, outside that folder.")
    check_room_for_rounds(asked.out)
    if len(images := (*first.images, *asked.images)) > MAX_IMAGES:
        raise InputError(
            f"The run has {len(first.images)} images already, and the limit is {MAX_IMAGES}. Attach fewer."
        )
    if (briefing := last.trajectory.briefing) and not is_own(first.repo, briefing.config):
        listener(Notice("That run was not made with your state folder, so this round uses your own settings."))
    if asked.repo is None and not is_url(first.repo) and not os.path.isdir(first.repo):
        raise InputError(f"The run was made on {first.repo}, which is not here. Name your checkout with --repo.")
    checkout = await check_out(
        stack, asked.repo or first.repo, first.commit, listener, history=first.history is not None
    )
    checkout, pull = replace(checkout, commit=first.commit), pull_request_of(last.folder)
    await asyncio.to_thread(check_delivery, asked.delivery, checkout, listener, pull)
    leave_out = [*output_paths(asked.out), *outputs_of_rounds(last.folder, first)]
    base = await asyncio.to_thread(open_base, stack, checkout.folder, first, leave_out, config, listener)
    config = with_trained_settings(with_repo_config(config, base.root, trusted=not checkout.cloned))
    request = redactor_for(config, base.secrets).for_model(asked.message)
    revision = await asyncio.to_thread(last.followed_by, request, base)
    issue = Issue(first.issue, first.issue_url, images=images, missing_images=tuple(first.missing_images))
    listener(Notice(f"Round {revision.number} goes on from {last.folder}."))
    return BegunRound(_start(checkout, base, issue, revision), checkout, base, config, pull, last)


async def after_pull_request(
    stack: contextlib.ExitStack, target: str | int, asked: ReviseOptions, config: Config
) -> BegunRound:
    listener = asked.listener
    listener(Notice("Reading the pull request", transient=True))
    pull, place = await asyncio.to_thread(_find, target, asked.repo)
    review = await asyncio.to_thread(read_review, pull, asked.message, listener)
    checkout = await check_out(stack, place, None, listener, history=True)
    listener(Notice("Fetching the pull request", transient=True))
    checkout, base, changes = await asyncio.to_thread(read_pull_files, stack, checkout, pull, listener)
    origin = PullRequest(url=pull.url, head=pull.head)
    await asyncio.to_thread(check_delivery, asked.delivery, checkout, listener, origin)
    if not config.sandbox.history:
        base = stack.enter_context(contextlib.closing(base.with_history(None)))
    # The pull request may be a stranger's, so the set-up and the checks are those of the base.
    is_users = not checkout.cloned and remote_for(checkout, pull.target) == "origin"
    config = with_trained_settings(with_repo_config(config, base.root, trusted=is_users))
    issue = with_links(await asyncio.to_thread(read_issue, pull.url, checkout), pull.repo, review.image_links)
    issue = await with_images(issue, asked.images, issue.image_host.fetch, listener)
    hide = redactor_for(config, base.secrets).for_model
    threads = [updated(thread, text=hide(thread.text)) for thread in review.threads]
    revision = Revision(number=2, request=hide(review.request), origin=origin, threads=threads, changes=changes)
    listener(Notice(f"Going on from {pull.branch} at {pull.head[:12]}. The base is {(checkout.commit or '')[:12]}."))
    start = _start(checkout, base, replace(issue, text=hide(issue.text)), revision)
    return BegunRound(start, checkout, base, config, origin)


def _find(target: str | int, repo: str | os.PathLike[str] | None) -> tuple[Pull, str | os.PathLike[str]]:
    """Read the pull request, and say where its repository is to be had."""
    if isinstance(target, str):
        pull = read_pull(find_pull(target))
        return pull, repo or pull.target.https
    origin = str(repo) if repo and is_url(repo) else Checkout("", Path(repo or ".").expanduser(), None, False).origin()
    if not origin or not (found := github.GitHubRepo.of_remote(origin)):
        raise InputError(f"Cannot look up pull request {target}: `origin` is not on {github.host()}. Give its URL.")
    return read_pull(GitHubLink(found, target, is_pull_request=True)), repo or origin


def _start(checkout: Checkout, base: Snapshot, issue: Issue, revision: Revision) -> Start:
    return updated(new_start(checkout.name, checkout.commit, base, issue), version=FORMAT_VERSION, revision=revision)
