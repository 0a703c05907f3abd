"""The files that make a trained folder usable: its model card, and the settings that `solve` takes from it."""

import json
import shlex
from pathlib import Path

from jinja2 import StrictUndefined, Template

from ctxagent.agent.briefing import prompt_style
from ctxagent.agent.policies.trained import servable_rank
from ctxagent.store.config_sources import POLICY_CONFIG, policy_toml
from ctxagent.store.home import write_atomically
from ctxagent.store.secrets import Redactor
from ctxagent.store.training import TrainingInfo
from ctxagent.training.recipe import Recipe
from ctxagent.training.start import StartingModel


def write_model_files(folder: Path, recipe: Recipe, start: StartingModel, info: TrainingInfo) -> None:
    rank = servable_rank(start.adapter.rank if start.adapter else recipe.lora.rank)
    source = Path(__file__).with_name("model_card.jinja").read_text()
    template = Template(source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    options = start.images and start.images.options
    flag = f" --mm-processor-kwargs {shlex.quote(json.dumps(options))}" if options else ""
    card = template.render(recipe=recipe, base=start.base, rank=rank, info=info, image_options=flag)
    # A model's folder is there to be passed on, and is served by other accounts, so these two are not private.
    write_atomically(folder / "README.md", Redactor.of(recipe).for_publishing(card).encode(), mode=0o666)
    if start.images:
        start.images.processor.save_pretrained(folder)
    write_atomically(folder / POLICY_CONFIG, _policy_settings(recipe).encode(), mode=0o666)


def _policy_settings(recipe: Recipe) -> str:
    """`auto` goes by the window, which is longer when the model is served than in training."""
    if recipe.is_visual:  # It was not trained as an agent.
        return policy_toml({})
    agent = recipe.agent.model_copy(update={"prompt": prompt_style(recipe.agent, recipe.train.max_tokens)})
    return policy_toml(recipe.model_copy(update={"agent": agent}).model_dump(exclude_defaults=True))
