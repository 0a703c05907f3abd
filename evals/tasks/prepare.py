"""Pulling and building tasks' environments ahead of a batch. The caches are what makes it resumable."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ctxagent.common.errors import CtxagentError, DiskFullError, PullLimitError, explained_os_errors
from ctxagent.common.files import size_on_disk
from ctxagent.common.home import state_dir
from ctxagent.common.pool import run_pool
from ctxagent.evals.tasks.workbench import Workbench
from ctxagent.store.task import Task


@dataclass
class Prepared:
    ready: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    over_budget: list[str] = field(default_factory=list)
    bytes: int = 0


async def prepare_tasks(
    tasks: Iterable[Task], bench: Workbench, *, budget: float | None, workers: int, done: Callable[[], None]
) -> Prepared:
    """Build each task's environment. No new one is begun once the cache and images take `budget` bytes."""
    prepared = Prepared(bytes=size_on_disk(state_dir("cache")))
    cached = {"files": prepared.bytes}
    entries: dict[str, int] = {}

    async def prepare(task: Task) -> None:
        if budget is not None and prepared.bytes >= budget:
            prepared.over_budget.append(task.instance_id)
            return done()
        try:
            with explained_os_errors():
                async with bench.stage(task, keep_image=True) as stage:
                    await bench.for_agent(task, stage)
                    cached.update([stage.image] if stage.image else [])
            prepared.ready.append(task.instance_id)
        except (DiskFullError, PullLimitError):
            raise
        except CtxagentError as error:
            prepared.failed[task.instance_id] = str(error)
        # A cache entry never changes, so each is measured once.
        present = list(map(str, state_dir("cache").glob("*/*")))
        entries.update({entry: size_on_disk(state_dir() / entry) for entry in present if entry not in entries})
        cached["files"] = sum(entries[entry] for entry in present)
        prepared.bytes = sum(cached.values())
        return done()

    await run_pool(tasks, prepare, workers)
    return prepared
