"""What `ctxagent train` does. `docs/training.md` describes it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ctxagent.agent.events import Listener, Notice
from ctxagent.store.errors import explained_os_errors
from ctxagent.store.extras import require
from ctxagent.store.home import remove_tree
from ctxagent.store.training import StepMetrics, TrainingInfo
from ctxagent.training.checks import check_hardware, check_sandbox, check_server
from ctxagent.training.data import TrainingData, load_data
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.launch import launch, looking_after
from ctxagent.training.model_card import write_model_files
from ctxagent.training.practice.build import with_practice_data
from ctxagent.training.recipe import Recipe
from ctxagent.training.start import starting_model
from ctxagent.training.visual.tasks import check_images

if TYPE_CHECKING:
    from ctxagent.training.memory import Memory


@dataclass
class Trained:
    """`checks` says what each check found. `memory` is estimated in a dry run."""

    status: Literal["checked", "trained"]
    out: Path
    counts: dict[str, int]
    left_out: dict[str, int]
    checks: dict[str, str]
    memory: "Memory | None" = None


async def train(
    recipe: Recipe,
    out: Path,
    listener: Listener,
    on_step: Callable[[StepMetrics], None],
    *,
    dry_run: bool = False,
    way_back: str | None = None,
) -> Trained:
    """Resumes the run in `out`, if there is one."""
    require("trl", "train")
    folder = TrainingFolder(out.expanduser().resolve())
    with explained_os_errors():
        check_hardware(recipe)
        listener(Notice("Reading the model's configuration", transient=True))
        start = starting_model(recipe)
        checks = {}
        if recipe.uses_tasks and recipe.rollouts.sampler == "server":
            checks["server"] = await check_server(recipe, start.base, listener, start.images)
        recipe = await with_practice_data(recipe, listener)
        listener(Notice("Reading the data", transient=True))
        data = await load_data(recipe, start.tokenizer, start.images)
        info = _info(recipe, data)
        earlier = folder.check(info)
        result = Trained("trained", folder.root, data.counts, dict(+data.left_out), checks)
        if earlier and earlier.finished and not dry_run:
            listener(Notice(f"The run in {folder.root} has already finished."))
            return result
        if start.images:
            checks["images"] = await check_images(data.image_files, start.images, listener)
        elif recipe.uses_tasks:
            listener(Notice("Trying a reference fix in the sandbox", transient=True))
            checks["sandbox"] = await check_sandbox(recipe, data.tasks, listener)
        if dry_run:
            from ctxagent.training.memory import estimate_memory

            result.status, result.memory = "checked", estimate_memory(recipe, start)
            return result
        for reason, count in result.left_out.items():
            listener(Notice(f"Left out: {count} {reason}."))
        with looking_after(folder, info, recipe.launch, way_back) as is_first:
            await launch(recipe, folder, listener, on_step)
            if is_first:
                write_model_files(folder.root, recipe, start, info)
                for spent in [folder.adapters, *[folder.rollouts] * (not recipe.rollouts.keep)]:
                    remove_tree(spent)
    return result


def _info(recipe: Recipe, data: TrainingData) -> TrainingInfo:
    settings = recipe.decisive_settings()
    return TrainingInfo(ctxagent=version("ctxagent"), recipe=settings, data=data.digest(), counts=data.counts)
