"""The files that make a trained folder usable: its model card, and the settings that `solve` takes from it."""

import json
from pathlib import Path

from jinja2 import StrictUndefined, Template

from ctxagent.store.config_sources import POLICY_CONFIG, POLICY_SETTINGS
from ctxagent.store.home import write_atomically
from ctxagent.store.training import TrainingInfo
from ctxagent.training.recipe import Recipe


def write_model_files(folder: Path, recipe: Recipe, base: str, info: TrainingInfo) -> None:
    source = Path(__file__).with_name("model_card.jinja").read_text()
    template = Template(source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    write_atomically(folder / "README.md", template.render(recipe=recipe, base=base, info=info).encode())
    write_atomically(folder / POLICY_CONFIG, _policy_settings(recipe).encode())


def _policy_settings(recipe: Recipe) -> str:
    lines = ["version = 1"]
    for section, keys in POLICY_SETTINGS.items():
        values = getattr(recipe, section).model_dump(include=keys, exclude_defaults=True)
        lines += ["", f"[{section}]"] * bool(values) + [f"{key} = {json.dumps(value)}" for key, value in values.items()]
    return "\n".join(lines) + "\n"
