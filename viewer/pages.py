"""HTML from templates. Every value is escaped, a page loads nothing, and only its own style and script can run."""

import base64
import hashlib
import shlex
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from ctxagent.agent.proof.statements import SUPPORT_WORDS
from ctxagent.common.text import encodable
from ctxagent.viewer import wording
from ctxagent.viewer.highlighting import edit_lines, hunk_lines, marked_lines, side_by_side
from ctxagent.viewer.records import TABS, Tab

_FOLDER = Path(__file__).with_name("templates")
_STYLE = "".join((_FOLDER / f"{name}.css").read_text("utf-8") for name in ("page", "run", "decision", "lists"))
_SCRIPT = "".join((_FOLDER / f"{name}.js").read_text("utf-8") for name in ("page", "evidence", "patch", "filters"))


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


CONTENT_POLICY = (
    f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}; img-src data:; "
    "base-uri 'none'; form-action 'self'"
)


def base64_text(data: bytes) -> Markup:
    return Markup(base64.b64encode(data).decode())


_TEMPLATES = Environment(
    loader=FileSystemLoader(_FOLDER),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    finalize=lambda value: wording.visible(value) if type(value) is str else value,
)
_FILTERS = (*wording.FILTERS, edit_lines, hunk_lines, marked_lines, side_by_side, base64_text, shlex.quote)
_TEMPLATES.filters |= {each.__name__: each for each in _FILTERS}
_TEMPLATES.globals |= {"style": Markup(_STYLE), "script": Markup(_SCRIPT), "content_policy": CONTENT_POLICY}
_TEMPLATES.globals["support_words"] = SUPPORT_WORDS


class Navigation(NamedTuple):
    """What a served page knows of the site: where its addresses start, and which tab it is under."""

    root: str
    tab: str
    tabs: tuple[Tab, ...] = TABS


def render(template: str, site: Navigation | None = None, **values: object) -> bytes:
    """Render a template. With `site` the page links to the others that `view` serves; without, it stands alone."""
    return encodable(_TEMPLATES.get_template(f"{template}.html").render(values, site=site)).encode()
