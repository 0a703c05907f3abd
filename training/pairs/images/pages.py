"""Web pages that are drawn twice, with one value or label changed: the user's own, or dashboards that are made up."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from importlib.resources import files as package_files
from pathlib import Path
from random import Random

import jinja2

from ctxagent.common.errors import InputError
from ctxagent.common.text import decode_saved_text
from ctxagent.evals.tasks.splits import split_of
from ctxagent.store.images import file_digest
from ctxagent.store.pair import Split
from ctxagent.training.pairs.images.browser import Browser, Page
from ctxagent.training.pairs.images.pool import plain
from ctxagent.training.pairs.images.scenes import COLOURS, TOPICS, Scene

KINDS = ("page-table", "page-form", "page-list", "page-heading")
MAX_PAGE_BYTES = 10 << 20

_SCENES_PER_FILE = 4
_LINKS = ["Overview", "Reports", "Orders", "Billing", "Settings", "Team", "Archive", "Activity", "Inventory"]
_FIGURES = ["Open", "Closed", "This week", "Last week", "Overdue", "Pending", "Forecast", "Backlog"]
_FIELDS = ["Timeout", "Page size", "Retries", "Daily limit", "Threshold", "Port", "Batch size", "Quota"]
_STATES = ["Active", "Paused", "Failed", "Queued"]
_THEMES = [("#1c1e21", "#f3f4f6", "white"), ("#222", "white", "white"), ("#e6e6e6", "#15171a", "#22252a")]


def html_files(paths: Sequence[Path]) -> list[Path]:
    found = []
    for path in (path.expanduser() for path in paths):
        inside = sorted(file for file in path.rglob("*") if file.suffix.lower() in (".html", ".htm"))
        if not (own := list(filter(os.path.isfile, inside if path.is_dir() else [path]))):
            raise InputError(f"There is no HTML file at {path}. Give a saved page, or a folder of them.")
        found += own
    if large := [file for file in found if file.stat().st_size > MAX_PAGE_BYTES]:
        raise InputError(f"{large[0]} is over {MAX_PAGE_BYTES >> 20} MB. Leave it out, or shorten it.")
    return found


def scenes_of_files(browser: Browser, kind: str, files: list[Path], seed: int, split: Split | None) -> Iterator[Scene]:
    """Yield the scenes of the user's pages. A page's content decides its split, so a copy goes to the same one."""
    for source, file in {f"page {file_digest(file)}": file for file in files}.items():
        if split in (None, split_of(source)):
            page = Page(decode_saved_text(file.read_bytes(), str(file)), file)
            scenes = _scenes(browser, kind, page, Random(f"{source} {kind} {seed}"))
            yield from (scene._replace(source=source) for scene in scenes[:_SCENES_PER_FILE])


def made_up(browser: Browser, kind: str, chance: Random) -> Scene:
    topic, links = chance.choice(TOPICS), chance.sample(_LINKS, 5)
    ink, ground, paper = chance.choice(_THEMES)
    html = _template().render(
        ink=ink,
        ground=ground,
        paper=paper,
        accent=chance.choice(COLOURS),
        font=chance.choice(("sans-serif", "sans-serif", "serif", "monospace")),
        size=chance.randint(14, 17),
        radius=chance.choice((0, 4, 10)),
        direction=chance.choice(("row", "row-reverse")),
        links=links,
        heading=chance.choice(links),
        figures=[(name, f"{chance.randrange(10, 5000):,}") for name in chance.sample(_FIGURES, chance.randint(3, 5))],
        columns=[topic.noun.title(), *chance.sample(topic.measures, 2), "Status"],
        rows=[
            (name, chance.randrange(10, 999), f"{chance.uniform(1, 99):.1f}", chance.choice(_STATES))
            for name in chance.sample(topic.names, chance.randint(6, 10))
        ],
        fields=[(name, chance.randrange(2, 999)) for name in chance.sample(_FIELDS, 4)],
    )
    if not (scenes := _scenes(browser, kind, Page(html), chance)):
        raise InputError("Chromium drew no text. Install a font, such as Debian's fonts-dejavu-core.")
    return scenes[0]


def _scenes(browser: Browser, kind: str, page: Page, chance: Random) -> list[Scene]:
    """List the page's scenes in a random order."""
    browser.open(page)
    scenes = []
    for index, question, shown, peers in browser.evaluate(_read("facts.js"), {"kind": kind}):
        if other := _another(shown, peers, chance):
            fact = {"kind": kind, "index": index}
            scenes.append(Scene(question, (shown, other), partial(_draw, browser, page, fact, other)))
    chance.shuffle(scenes)
    return scenes


def _draw(browser: Browser, page: Page, fact: dict[str, object], wording: str) -> tuple[bytes, bytes]:
    """Draw the page before and after. If the new text is cut off or covered, the two are alike, and make no pair."""
    browser.open(page)
    browser.evaluate(_read("facts.js"), fact)
    before = browser.screenshot()
    is_readable = browser.evaluate(_read("facts.js"), fact | {"wording": wording})
    return before, browser.screenshot() if is_readable else before


def _another(shown: str, peers: list[str], chance: Random) -> str | None:
    """A peer's text, so that the new answer stands somewhere in both versions. Else one digit changes."""
    if others := [peer for peer in peers if plain(peer) != plain(shown)]:
        return chance.choice(others)
    if not (digits := [found.start() for found in re.finditer("[0-9]", shown)]):
        return None
    place = chance.choice(digits)
    return shown[:place] + chance.choice("123456789".replace(shown[place], "")) + shown[place + 1 :]


@cache
def _read(name: str) -> str:
    return package_files(__package__).joinpath(name).read_text("utf-8")


@cache
def _template() -> jinja2.Template:
    template: jinja2.Template = jinja2.Template(_read("page.jinja"), autoescape=True, undefined=jinja2.StrictUndefined)
    return template
