"""Finding the files that a run's first round began with. The repository may have moved on since."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from ctxagent.agent.events import Listener
from ctxagent.common.errors import InputError
from ctxagent.common.events import Notice
from ctxagent.sandbox.checkout import is_url
from ctxagent.sandbox.history import find_history
from ctxagent.sandbox.snapshot import Snapshot, earlier_snapshot, snapshot_of_commit, take_snapshot
from ctxagent.store.config import Config
from ctxagent.store.trajectory import Start


def open_base(
    stack: contextlib.ExitStack,
    folder: Path,
    start: Start,
    leave_out: Sequence[Path],
    config: Config,
    listener: Listener,
) -> Snapshot:
    """The base, with as much of the history as the first round was shown."""
    listener(Notice("Copying the repository", transient=True))
    files = find_base(stack, folder, start, leave_out, config.sandbox.let_in, listener)
    history = find_history(folder, start.commit, start.history) if start.history else None
    if start.history and not history:
        listener(Notice("Warning: the run's commit is gone, so the model gets no git history from here on."))
    return stack.enter_context(contextlib.closing(files.with_history(history, listener)))


def find_base(
    stack: contextlib.ExitStack,
    folder: Path,
    start: Start,
    leave_out: Sequence[Path],
    let_in: Sequence[str],
    listener: Listener,
) -> Snapshot:
    """Take the checkout in `folder`, the run's commit or an earlier copy, whichever holds exactly those files."""
    now = stack.enter_context(contextlib.closing(take_snapshot(folder, leave_out, let_in)))
    if now.digest == start.tree:
        return now
    base = earlier_snapshot(folder, start.tree)
    if base is None and start.commit:
        with contextlib.suppress(InputError):
            base = snapshot_of_commit(folder, start.commit)
    if base:
        stack.callback(base.close)
    if base is None and is_url(start.repo):
        raise InputError(
            f"The run was made on {start.repo}, and {folder} lacks its commit. Name your clone with --repo, after "
            f"`git fetch origin {start.commit}` there."
        )
    if base is None or base.digest != start.tree:
        cure = f"Fetch its commit (`git fetch origin {start.commit}`)" if start.commit and not base else "Put them back"
        raise InputError(
            f"{folder} has changed since the run, and the files that it began with are no longer on this machine. "
            f"{cure}, or give --repo a folder that holds them. Or use `git apply` on the run's patch.diff."
        )
    if not (start.revision and start.revision.origin):  # A pull request's base was never the checkout.
        listener(Notice(f"{folder} has changed since the run. This round goes on from its files as they were then."))
    base.secrets = now.secrets  # A request may quote them, wherever the files come from.
    return base
