"""Serving the viewer, and reading its pages without a browser."""

import contextlib
import html
import re
import threading

import httpx

from ctxagent.viewer.loading.catalogue import Catalogue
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
