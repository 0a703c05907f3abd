"""`ctxagent train`: check everything, start the training processes, and make their folder a usable model."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from jinja2 import StrictUndefined, Template

from ctxagent.agent.events import Listener
from ctxagent.agent.policies.tokens import NO_TOOL_FORM
from ctxagent.agent.prompts.briefing import prompt_style
from ctxagent.common.errors import InputError, explained_os_errors
from ctxagent.common.events import Notice
from ctxagent.common.extras import require
from ctxagent.common.files import remove_tree, write_atomically
from ctxagent.common.records import updated
from ctxagent.models.adapters import servable_rank
from ctxagent.models.gpus import gpus
from ctxagent.models.prompts import LocalTokenizer, PromptBuilder
from ctxagent.models.tool_prompts import ANY_TOOL, ToolPrompts
from ctxagent.store.config_sources import POLICY_CONFIG, policy_toml, with_trained_form
from ctxagent.store.secrets import redactor_for
from ctxagent.store.training import StepMetrics, TrainingInfo
from ctxagent.training.checks import check_hardware, check_sandbox, check_server
from ctxagent.training.data.load import load_data
from ctxagent.training.data.visual import check_images
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.launch import launch, training_run
from ctxagent.training.practice.build import with_practice_data
from ctxagent.training.recipe import Recipe
from ctxagent.training.starting_model import StartingModel, starting_model

if TYPE_CHECKING:
    from ctxagent.training.memory import Memory


@dataclass(frozen=True)
class TrainResult:
    """What `train` did. `checks` says what each check found, and `memory` is estimated in a dry run."""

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
    resume_hint: str | None = None,
) -> TrainResult:
    """Train the policy into `out`, or resume the run that is there. A dry run stops after the checks."""
    require("trl", "train")
    from ctxagent.training.memory import check_memory, estimate_memory  # Late, since it needs that extra.

    folder = TrainingFolder(out.expanduser().resolve())
    with explained_os_errors():
        check_hardware(recipe)
        listener(Notice("Reading the model's configuration", transient=True))
        start = starting_model(recipe)
        recipe = await with_settled_form(recipe, start, folder)
        checks = {}
        if recipe.uses_tasks and recipe.rollouts.sampler == "server":
            checks["server"] = await check_server(recipe, start.base, listener, start.images)
        recipe = await with_practice_data(recipe, listener)
        listener(Notice("Reading the data", transient=True))
        data = await load_data(recipe, start.tokenizer, start.images)
        settings = recipe.decisive_settings()
        info = TrainingInfo(ctxagent=version("ctxagent"), recipe=settings, data=data.digest(), counts=data.counts)
        earlier = folder.check(info)
        left_out = dict(+data.left_out)
        if earlier and earlier.finished and not dry_run:
            listener(Notice(f"The run in {folder.root} has already finished."))
            return TrainResult("trained", folder.root, data.counts, left_out, checks)
        if start.images:
            checks["images"] = await check_images(data.image_files, start.images, listener)
        elif recipe.uses_tasks:
            listener(Notice("Trying a reference fix in the sandbox", transient=True))
            checks["sandbox"] = await check_sandbox(recipe, data.tasks, listener)
        if dry_run:
            return TrainResult("checked", folder.root, data.counts, left_out, checks, estimate_memory(recipe, start))
        check_memory(recipe, start)
        if not gpus():
            listener(Notice("There is no GPU, so training runs on the CPU."))
        for reason, count in left_out.items():
            listener(Notice(f"Left out: {count} {reason}."))
        with training_run(folder, info, recipe.launch, resume_hint) as is_first:
            await launch(recipe, folder, listener, on_step)
            if is_first:
                write_model_files(folder.root, recipe, start, info)
                remove_tree(folder.adapters)
                if not recipe.rollouts.keep:
                    remove_tree(folder.rollouts)
    return TrainResult("trained", folder.root, data.counts, left_out, checks)


async def with_settled_form(recipe: Recipe, start: StartingModel, folder: TrainingFolder) -> Recipe:
    """Settle the form of actions, so that the samplers, the examples and `policy.toml` all have the same."""
    actions = with_trained_form(recipe.model, Path(start.name)).actions
    if recipe.model.actions == "auto" and folder.form and (folder.latest_checkpoint() or folder.is_finished):
        actions = folder.form
    tokenizer = LocalTokenizer(start.tokenizer, recipe.model.extra.get("chat_template_kwargs", {}))
    has_calls = not recipe.is_visual and await ToolPrompts.create(await PromptBuilder.create(tokenizer), [ANY_TOOL])
    if actions == "tools" and not has_calls and not recipe.is_visual:
        raise InputError(f"{start.base} {NO_TOOL_FORM}")
    return updated(recipe, model=updated(recipe.model, actions="tools" if has_calls and actions != "text" else "text"))


def write_model_files(folder: Path, recipe: Recipe, start: StartingModel, info: TrainingInfo) -> None:
    """Write the model card, and the settings that `solve` takes from a trained folder."""
    rank = servable_rank(start.adapter.rank if start.adapter else recipe.lora.rank)
    options = start.images and start.images.options
    flag = f" --mm-processor-kwargs {shlex.quote(json.dumps(options))}" if options else ""
    template = Path(__file__).with_name("model_card.jinja")
    card = render_card(template, recipe=recipe, base=start.base, rank=rank, info=info, image_options=flag)
    # A model's folder is there to be passed on, and is served by other accounts, so these two are not private.
    write_atomically(folder / "README.md", redactor_for(recipe).for_publishing(card).encode(), mode=0o666)
    if start.images:
        start.images.processor.save_pretrained(folder)
    write_atomically(folder / POLICY_CONFIG, _policy_settings(recipe).encode(), mode=0o666)


def _policy_settings(recipe: Recipe) -> str:
    """Write `policy.toml`, with the prompt fixed: `auto` goes by the window, which is longer once served."""
    if recipe.is_visual:  # It was not trained as an agent.
        return policy_toml({})
    agent = updated(recipe.agent, prompt=prompt_style(recipe.agent, recipe.train.max_tokens))
    return policy_toml(updated(recipe, agent=agent).model_dump(exclude_defaults=True))


def render_card(template: Path, **values: object) -> str:
    """Fill in the template of a model card."""
    source = template.read_text("utf-8")
    card: Template = Template(source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    return card.render(values)
