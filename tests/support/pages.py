"""Serving the viewer, and reading its pages: as text, or in a browser."""

import base64
import contextlib
import html
import re
import threading

import httpx

from ctxagent.viewer.loading.catalogue import Catalogue, single_run
from ctxagent.viewer.reports import run_page
from ctxagent.viewer.server import ViewerServer


@contextlib.contextmanager
def served(*paths):
    with ViewerServer(Catalogue(paths), 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with httpx.Client(base_url=server.url, follow_redirects=True, trust_env=False, timeout=120) as client:
                yield client
        finally:
            server.shutdown()


def inside(tag, page):
    """The text of each such element, none of which may hold another."""
    return [html.unescape(text) for text in re.findall(rf"<{tag}\b[^>]*>([^<]*)</{tag}>", page)]


def keys(kind, page):
    return re.findall(rf'href="/[\w-]+/{kind}/(\w+)/"', page)


def report_of(path, secrets=()):
    return run_page(single_run(str(path), secrets)).decode()


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def first_screen(page):
    """The words of a run's decision, which is all that stands above its first section."""
    return text_of(page.partition('id="decision">')[2].partition("<section")[0])


def download_in(page):
    """The patch that a page holds, or None."""
    found = re.search(r'id="download" download="[^"]*" href="data:[^,]*,([^"]*)"', page)
    return found and base64.b64decode(found[1])


def texts(page, selector):
    page.wait_for_load_state()  # A click returns as soon as the next page has begun to arrive.
    return page.locator(selector).locator("visible=true").all_text_contents()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def is_on_screen(page, selector):
    """Whether a reader sees the first such element: it is in the window, and nothing clips or covers it."""
    return page.locator(selector).first.evaluate(
        """node => {
          const box = node.getClientRects()[0], seen = node.closest("svg") ?? node;
          const at = (y) => document.elementFromPoint(box.left + box.width / 2, y);
          return [box.top + 2, box.bottom - 2].every((y) => seen.contains(at(y)));
        }"""
    )
