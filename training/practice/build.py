"""Building the practice data, each part once."""

from pathlib import Path

from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.run_folder import claimed
from ctxagent.evals.tasks.source import TaskSet
from ctxagent.store.config import Config
from ctxagent.store.home import state_dir
from ctxagent.store.pair import Split
from ctxagent.store.records import write_lines
from ctxagent.training.practice.charts import practice_charts
from ctxagent.training.practice.demonstrations import demonstrate
from ctxagent.training.practice.pairs import practice_pairs
from ctxagent.training.practice.tasks import practice_tasks
from ctxagent.training.recipe import Recipe

ALL_FUNCTIONS = 1000


class Practice:
    """`functions` limits each split. Work that was interrupted resumes."""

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
    """A recipe that names no data of its own, and allows it, gets the practice data."""
    data = recipe.data
    if not data.practice or data.tasks or data.pairs or data.runs:
        return recipe
    if recipe.is_visual:
        charts = [str(await practice_charts(data.practice, "train", listener))]
        return recipe.model_copy(update={"data": data.model_copy(update={"tasks": charts, "pairs": charts})})
    practice = Practice(data.practice, recipe, listener)
    found = {"tasks": [str(await practice.tasks("train"))]}
    if recipe.uses_pairs:
        found["pairs"] = [str(await practice.pairs("train"))]
    if not recipe.uses_tasks:
        found["runs"] = [str(await practice.demonstrations("train"))]
    return recipe.model_copy(update={"data": data.model_copy(update=found)})
