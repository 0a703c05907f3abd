"""Putting many questions to one model, and saying how far it has come."""

from collections.abc import Awaitable, Callable, Iterable, Sized
from typing import TypeVar

from ctxagent.agent.judge.judge import Judge
from ctxagent.common.pool import run_pool

T = TypeVar("T")
Progress = Callable[[str, int, int], None]
"""A label, how many are done, and of how many."""


async def run_counted(
    items: Iterable[T], work: Callable[[T], Awaitable[None]], judge: Judge, progress: Progress, total: int = 0
) -> None:
    """Do `work` on each item, reporting progress. Raises ModelError as soon as the judge seems to be down."""
    total, done = len(items) if isinstance(items, Sized) else total, 0

    async def counted(item: T) -> None:
        nonlocal done
        await work(item)
        judge.raise_if_down()
        done += 1
        progress(judge.model, done, total)

    await run_pool(items, counted, judge.settings.workers)
