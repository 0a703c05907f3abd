"""HTML from templates. Every value is escaped, and a page loads nothing from anywhere."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ctxagent.store.text import encodable

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["percent"] = lambda share: f"{share:.1%}"
_TEMPLATES.filters["points"] = lambda share: f"{share * 100:+.1f}".replace("-", "\N{MINUS SIGN}")


def render(template: str, **values: object) -> bytes:
    return encodable(_TEMPLATES.get_template(f"{template}.html").render(values)).encode()
