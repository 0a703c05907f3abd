"""What `ctxagent train` does. `docs/training.md` describes it."""

import contextlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ctxagent.agent.events import Listener, Notice
from ctxagent.agent.run_folder import claimed
from ctxagent.evals.extras import optional
from ctxagent.store.errors import CtxagentError, explained_os_errors
from ctxagent.store.home import remove_tree
from ctxagent.store.training import StepMetrics, TrainingInfo
from ctxagent.training.checks import check_hardware, check_sandbox, check_server
from ctxagent.training.data import TrainingData, load_data
from ctxagent.training.folder import COMPLETE_NAME, TrainingFolder
from ctxagent.training.launch import launch
from ctxagent.training.model_card import write_model_files
from ctxagent.training.practice.build import with_practice_data
from ctxagent.training.recipe import Recipe
from ctxagent.training.start import StartingModel, starting_model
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
    recipe: Recipe, out: Path, listener: Listener, on_step: Callable[[StepMetrics], None], *, dry_run: bool = False
) -> Trained:
    """Resumes the run in `out`, if there is one."""
    if not importlib.util.find_spec("trl"):
        optional("trl", "train")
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
        await _run(recipe, start, info, folder, listener, on_step)
    return result


def way_back(out: Path) -> str:
    """What a user who was stopped needs to know."""
    if checkpoint := TrainingFolder(out.expanduser().resolve()).latest_checkpoint():
        return (
            f"The last good checkpoint is {checkpoint}. The same command, with --out {out}, goes on from it. "
            "To change what is learnt or `train.max_tokens`, give it as --model to a new run."
        )
    return "There is no checkpoint yet."


def _info(recipe: Recipe, data: TrainingData) -> TrainingInfo:
    settings = recipe.decisive_settings()
    return TrainingInfo(ctxagent=version("ctxagent"), recipe=settings, data=data.digest(), counts=data.counts)


async def _run(
    recipe: Recipe,
    start: StartingModel,
    info: TrainingInfo,
    folder: TrainingFolder,
    listener: Listener,
    on_step: Callable[[StepMetrics], None],
) -> None:
    """With several machines the folder is shared, and the first of them looks after it."""
    is_first = recipe.launch.machine_rank == 0
    folder.root.mkdir(parents=True, exist_ok=True)
    with claimed(folder.root) if is_first else contextlib.nullcontext():
        if is_first:
            folder.save(info)
        try:
            await launch(recipe, folder, listener, on_step)
        except CtxagentError as error:
            raise CtxagentError(f"{error}\n{way_back(folder.root)} The log is {folder.log}.") from None
        if is_first:
            write_model_files(folder.root, recipe, start, info)
            folder.save(info.model_copy(update={"finished": True}))
            folder.forget("status")
            (folder.root / COMPLETE_NAME).unlink()
            for spent in [folder.adapters, *[folder.rollouts] * (not recipe.rollouts.keep)]:
                remove_tree(spent)
