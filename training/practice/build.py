"""Building the practice data, each part once: tasks, demonstrations, pairs, and charts for a tiny vision model."""

import re
from collections.abc import Iterator
from pathlib import Path

from ctxagent.agent.events import Listener
from ctxagent.agent.run_folder import claimed
from ctxagent.common.events import Notice
from ctxagent.common.home import state_dir
from ctxagent.common.leases import temporary_folder
from ctxagent.common.records import updated
from ctxagent.evals.tasks.loading import TaskSet
from ctxagent.store.config import Config
from ctxagent.store.pair import Pair, Provenance, Split
from ctxagent.store.records import write_lines
from ctxagent.store.task import Task
from ctxagent.training.pairs.images.render import RenderSettings, render
from ctxagent.training.pairs.saving import save_pairs
from ctxagent.training.practice.demonstrations import demonstrate
from ctxagent.training.practice.tasks import broken_function, changed_line, function_name, practice_tasks
from ctxagent.training.recipe import Recipe

ALL_FUNCTIONS = 1000
NEAR_MISSES = 2

_CHART_KINDS = ("large-number", "large-bars")


class Practice:
    """The practice data in the state folder. `functions` limits each split. Work that was interrupted resumes."""

    def __init__(self, functions: int, config: Config, listener: Listener) -> None:
        self._folder = state_dir("practice", str(functions))
        self._functions = functions
        self._config = Config(sandbox=config.sandbox)
        self._listener = listener

    async def tasks(self, split: Split) -> Path:
        path = self._folder / f"{split}.jsonl"
        if not path.exists():
            self._listener(Notice(f"Making the practice tasks of the {split} split, once."))
            with claimed(work := self._folder / "work"):
                tasks = await practice_tasks(split, self._functions, work, self._config, self._listener)
            write_lines(path, tasks)
        return path

    async def demonstrations(self, split: Split) -> Path:
        batch = self._folder / f"demonstrations-{split}"
        await demonstrate(TaskSet(str(await self.tasks(split))), batch, self._config, self._listener)
        return batch

    async def pairs(self, split: Split) -> Path:
        path = self._folder / f"pairs-{split}.jsonl"
        if not path.exists():
            write_lines(path, practice_pairs(list(TaskSet(str(await self.tasks(split))))))
        return path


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


def practice_pairs(tasks: list[Task]) -> Iterator[Pair]:
    """Pair each broken function with the most similar other ones. `tasks` must be of one split.

    Matching names solves these pairs. They exercise the selection loss, and say little about reading real runs.
    """
    sources = {task.instance_id: broken_function(task) for task in tasks}
    words = {name: set(re.findall("[a-z]+", source)) for name, source in sources.items()}
    for task in tasks:
        assert task.origin
        own = words[task.instance_id]
        others = {function_name(other): other for other in tasks if function_name(other) != function_name(task)}
        likeness = {name: len(own & theirs) / len(own | theirs) for name, theirs in words.items()}
        for other in sorted(others.values(), key=lambda other: -likeness[other.instance_id])[:NEAR_MISSES]:
            yield Pair(
                id=f"{task.instance_id}/{other.instance_id}",
                kind="practice",
                query=task.problem_statement,
                answer=(changed_line(task) or ("", ""))[1].strip(),
                supporting=sources[task.instance_id],
                near_miss=sources[other.instance_id],
                supporting_from=Provenance(repo=task.repo, task=task.instance_id),
                near_miss_from=Provenance(repo=other.repo, task=other.instance_id),
                split=task.origin.split,
            )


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
