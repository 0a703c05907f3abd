"""`ctxagent judge train`: check the model and the data, and start the training processes."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from ctxagent.agent.events import Listener
from ctxagent.common.errors import InputError, explained_os_errors
from ctxagent.common.events import Notice
from ctxagent.common.extras import require
from ctxagent.common.files import write_atomically
from ctxagent.store.training import StepMetrics, TrainingInfo
from ctxagent.training.checks import check_hardware
from ctxagent.training.folder import TrainingFolder
from ctxagent.training.judge.examples import JudgeDataset, load_examples
from ctxagent.training.judge.recipe import JudgeRecipe
from ctxagent.training.launch import launch, training_run
from ctxagent.training.starting_model import StartingModel, starting_model
from ctxagent.training.train import render_card


async def train_judge(
    recipe: JudgeRecipe,
    folder: TrainingFolder,
    listener: Listener,
    on_step: Callable[[StepMetrics], None],
    *,
    dry_run: bool = False,
) -> JudgeDataset:
    """Train a judge into `folder`, or resume the run that is there."""
    require("trl", "train")
    with explained_os_errors():
        check_hardware(recipe.shared())
        listener(Notice("Reading the model's configuration", transient=True))
        check_model(start := starting_model(recipe.shared()), recipe)
        listener(Notice("Reading the data", transient=True))
        data = await load_examples(recipe, start.tokenizer)
        settings = recipe.decisive_settings()
        info = TrainingInfo(ctxagent=version("ctxagent"), recipe=settings, data=data.digest(), counts=data.counts)
        earlier = folder.check(info, JudgeRecipe)
        if recipe.train.method == "sft" and not data.short:
            listener(Notice("No example is short, so skill on short contexts may fade. See --short."))
        if earlier and earlier.finished:
            listener(Notice(f"The run in {folder.root} has already finished."))
        elif not dry_run:
            with training_run(folder, info, recipe.launch) as is_first:
                await launch(recipe, folder, listener, on_step, "ctxagent.training.judge")
                if is_first:
                    template = Path(__file__).with_name("card.jinja")
                    card = render_card(template, recipe=recipe, base=start.base, info=info, labels=data.labels)
                    write_atomically(folder.root / "README.md", card.encode())
    return data


def check_model(start: StartingModel, recipe: JudgeRecipe) -> None:
    text, method = start.config.get_text_config(), recipe.train.method
    if method == "scalar" and start.adapter:
        raise InputError(
            f"{start.name} is an adapter, and a scalar judge starts from a whole model, like {start.base}."
        )
    if method != "scalar" and "SequenceClassification" in "".join(start.config.architectures or []):
        raise InputError(f"{start.name} is a scalar model, and writes no judgements. Use --method scalar.")
    kinds = getattr(text, "layer_types", None) or ["sliding" if getattr(text, "sliding_window", None) else ""]
    if recipe.launch.context_parallel > 1 and set(kinds) - {"full_attention", ""}:
        raise InputError(
            f"{start.base} has sliding or linear attention, which cannot be spread over cards. Choose a model with "
            "full attention, or set `launch.context_parallel=1`."
        )
