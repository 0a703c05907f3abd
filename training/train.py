"""What `ctxagent train` does. `docs/training.md` describes it."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from jinja2 import StrictUndefined, Template

from ctxagent.agent.events import Listener
from ctxagent.agent.prompts.briefing import prompt_style
from ctxagent.common.errors import explained_os_errors
from ctxagent.common.events import Notice
from ctxagent.common.extras import require
from ctxagent.common.files import remove_tree, write_atomically
from ctxagent.common.records import updated
from ctxagent.models.adapters import servable_rank
from ctxagent.store.config_sources import POLICY_CONFIG, policy_toml
from ctxagent.store.secrets import redactor_for
from ctxagent.store.training import StepMetrics, TrainingInfo
from ctxagent.training.checks import check_hardware, check_sandbox, check_server
from ctxagent.training.data.load import TrainingData, load_data
from ctxagent.training.data.visual import check_images
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.launch import launch, training_run
from ctxagent.training.practice.build import with_practice_data
from ctxagent.training.recipe import Recipe
from ctxagent.training.starting_model import StartingModel, starting_model


def write_model_files(folder: Path, recipe: Recipe, start: StartingModel, info: TrainingInfo) -> None:
    rank = servable_rank(start.adapter.rank if start.adapter else recipe.lora.rank)
    source = Path(__file__).with_name("model_card.jinja").read_text()
    template = Template(source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    options = start.images and start.images.options
    flag = f" --mm-processor-kwargs {shlex.quote(json.dumps(options))}" if options else ""
    card = template.render(recipe=recipe, base=start.base, rank=rank, info=info, image_options=flag)
    # A model's folder is there to be passed on, and is served by other accounts, so these two are not private.
    write_atomically(folder / "README.md", redactor_for(recipe).for_publishing(card).encode(), mode=0o666)
    if start.images:
        start.images.processor.save_pretrained(folder)
    write_atomically(folder / POLICY_CONFIG, _policy_settings(recipe).encode(), mode=0o666)


def _policy_settings(recipe: Recipe) -> str:
    """`auto` goes by the window, which is longer when the model is served than in training."""
    if recipe.is_visual:  # It was not trained as an agent.
        return policy_toml({})
    agent = updated(recipe.agent, prompt=prompt_style(recipe.agent, recipe.train.max_tokens))
    return policy_toml(updated(recipe, agent=agent).model_dump(exclude_defaults=True))


if TYPE_CHECKING:
    from ctxagent.training.memory import Memory


@dataclass
class TrainResult:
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
) -> TrainResult:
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
        result = TrainResult("trained", folder.root, data.counts, dict(+data.left_out), checks)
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
        with training_run(folder, info, recipe.launch, way_back) as is_first:
            await launch(recipe, folder, listener, on_step)
            if is_first:
                write_model_files(folder.root, recipe, start, info)
                for spent in [folder.adapters, *[folder.rollouts] * (not recipe.rollouts.keep)]:
                    remove_tree(spent)
    return result


def _info(recipe: Recipe, data: TrainingData) -> TrainingInfo:
    settings = recipe.decisive_settings()
    return TrainingInfo(ctxagent=version("ctxagent"), recipe=settings, data=data.digest(), counts=data.counts)
