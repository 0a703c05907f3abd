"""Opening the repository for a run."""

import asyncio
import contextlib
import os

from ctxagent.agent.delivery.apply import undo_unfinished
from ctxagent.agent.events import Listener
from ctxagent.common.events import Notice
from ctxagent.sandbox.checkout import Checkout, is_url, open_checkout


async def check_out(
    stack: contextlib.ExitStack, repo: str | os.PathLike[str], commit: str | None, listener: Listener, *, history: bool
) -> Checkout:
    """Open a folder, or clone a URL at `commit`. A patch that a crash left half applied is undone first."""
    if is_url(repo):
        listener(Notice("Cloning the repository", transient=True))
    checkout = await asyncio.to_thread(stack.enter_context, open_checkout(repo, commit, history=history))
    await asyncio.to_thread(undo_unfinished, checkout.folder, listener)
    return checkout
