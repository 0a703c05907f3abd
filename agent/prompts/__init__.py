"""The prompts, as templates in which an undefined name is an error."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

# A model with no more room than this is small as well, and is lost in a long prompt.
SMALL_WINDOW = 8192


def render(name: str, **values: object) -> str:
    return _templates().get_template(f"{name}.jinja").render(**values).strip()


@cache
def _templates() -> Environment:
    loader = FileSystemLoader(Path(__file__).parent)
    return Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
