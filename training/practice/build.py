"""Building the practice data, each part once: tasks, demonstrations, pairs, and charts for a tiny vision model."""

import asyncio
from pathlib import Path

from ctxagent.agent.events import Listener
from ctxagent.common.digests import digest_of_file, digest_of_value
from ctxagent.common.events import Notice
from ctxagent.common.home import state_dir
from ctxagent.common.leases import temporary_folder
from ctxagent.common.records import updated
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.store.config import Config
from ctxagent.store.pair import Split
from ctxagent.store.records import write_lines
from ctxagent.training.pairs.images.render import RenderSettings, render
from ctxagent.training.pairs.saving import save_pairs
from ctxagent.training.practice.demonstrations import demonstrate
from ctxagent.training.practice.pairs import practice_pairs
from ctxagent.training.practice.tasks import practice_tasks
from ctxagent.training.recipe import Recipe

ALL_FUNCTIONS = 1000

_SOURCES = Path(__file__).parent
_CHART_KINDS = ("large-number", "large-bars")


class Practice:
    """The practice data in the state folder. `functions` limits each split. Work that was interrupted resumes."""

    def __init__(self, functions: int, config: Config, listener: Listener) -> None:
        self._folder = state_dir("practice", f"modules-{functions}-{_digest_of_sources()}")
        self._functions = functions
        self._config = Config(sandbox=config.sandbox)
        self._listener = listener

    async def tasks(self, split: Split) -> Path:
        path = self._folder / f"{split}.jsonl"
        if not path.exists():
            self._listener(Notice(f"Making the practice tasks of the {split} split, once."))
            write_lines(path, await asyncio.to_thread(practice_tasks, split, self._functions, self._folder / split))
        return path

    async def demonstrations(self, split: Split) -> Path:
        """Demonstrate one bug of each function. Those come first in the file."""
        runs = self._folder / f"demonstrations-{split}"
        tasks = list(TaskSet(str(await self.tasks(split))))
        functions = {task.origin.function for task in tasks if task.origin}
        await demonstrate(tasks[: len(functions)], runs, self._config, self._listener)
        return runs

    async def pairs(self, split: Split) -> Path:
        path = self._folder / f"pairs-{split}.jsonl"
        if not path.exists():
            self._listener(Notice(f"Making the practice pairs of the {split} split, once."))
            write_lines(path, await asyncio.to_thread(practice_pairs, split, self._functions))
        return path


def _digest_of_sources() -> str:
    """Name what the data is made from, so that an upgrade which changes it is not served the old data."""
    files = sorted([*_SOURCES.glob("*.py"), *_SOURCES.glob("modules/*")])
    return digest_of_value([digest_of_file(file) for file in files], 8)


async def with_practice_data(recipe: Recipe, listener: Listener) -> Recipe:
    """Give the practice data to a recipe that asks for it and names no data of its own."""
    data = recipe.data
    if not data.practice or data.tasks or data.pairs or data.runs:
        return recipe
    if recipe.is_visual:
        charts = [str(await practice_charts(data.practice, "train", listener))]
        return updated(recipe, data=updated(data, tasks=charts, pairs=charts))
    practice = Practice(data.practice, recipe, listener)
    found = {"tasks": [str(await practice.tasks("train"))]}
    if recipe.uses_pairs:
        found["pairs"] = [str(await practice.pairs("train"))]
    if not recipe.uses_tasks:
        found["runs"] = [str(await practice.demonstrations("train"))]
    return updated(recipe, data=updated(data, **found))


async def practice_charts(pairs: int, split: Split, listener: Listener) -> Path:
    """Draw a file of image pairs with large print, once. Each is also a question about its supporting image."""
    path = state_dir("practice", f"charts-{pairs}") / f"{split}.jsonl"
    if path.exists():
        return path

    def progress(_: str, done: int, total: int | None) -> None:
        listener(Notice(f"Drawing the practice charts, once: {done} of {total}", transient=True))

    with temporary_folder() as work:
        await save_pairs(render(RenderSettings(_CHART_KINDS, count=max(2, pairs), split=split), work, progress), path)
    return path
