"""A headless Chromium that runs no script of a page, and gives it nothing but the files of its own folder."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import quote, unquote, urlsplit

from ctxagent.common.errors import CtxagentError, InputError
from ctxagent.common.extras import optional
from ctxagent.common.text import shortened

T = TypeVar("T")

_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
_HOST = "page.invalid"
# Requests are stopped one by one. This stops what is no request, such as a connection opened ahead of one.
_NO_HOSTS = "--host-resolver-rules=MAP * ~NOTFOUND"
# A part that is repainted alone gets slightly other edges, which would widen the changed region.
_WHOLE_TILES = "--disable-partial-raster"
_SCREEN = {"width": 1024, "height": 768}
_SECONDS_TO_CLOSE = 10


class Page(NamedTuple):
    """`file` is where the page was read from, if it was."""

    html: str
    file: Path | None = None


class Browser:
    """Playwright's own blocking API cannot be interrupted, so this one drives its asynchronous API."""

    def __init__(self, executable: str | None) -> None:
        self._playwright = optional("playwright.async_api", "browser")
        self._executable = executable
        self._loop = asyncio.Runner()
        self._stack = contextlib.AsyncExitStack()
        self._page = Page("")

    def __enter__(self) -> Self:
        try:
            self._tab = self._run(self._start())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # A call that a signal cut off fails as the browser closes, which the loop would log with a traceback.
        self._loop.get_loop().set_exception_handler(lambda *_: None)
        with self._loop, contextlib.suppress(TimeoutError, self._playwright.Error):
            self._loop.run(asyncio.wait_for(self._stack.aclose(), _SECONDS_TO_CLOSE))

    def open(self, page: Page) -> None:
        self._page = page
        self._run(self._tab.goto(self._url))

    def evaluate(self, script: str, argument: object) -> Any:
        return self._run(self._tab.evaluate(script, argument))

    def screenshot(self) -> bytes:
        png: bytes = self._run(self._tab.screenshot(animations="disabled"))
        return png

    @property
    def _url(self) -> str:
        return f"http://{_HOST}/{quote(os.fsencode(self._page.file.name)) if self._page.file else ''}"

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return self._loop.run(work)
        except self._playwright.Error as error:
            said = shortened(str(error).partition("\n")[0], 300)
            if self._page.file:
                raise InputError(f"Chromium could not draw {self._page.file} ({said}). Leave it out.") from None
            raise CtxagentError(f"Chromium failed ({said}). Name another with --chromium.") from None

    async def _start(self) -> Any:
        chromium = (await self._stack.enter_async_context(self._playwright.async_playwright())).chromium
        found = map(shutil.which, [self._executable] if self._executable else [*_NAMES, chromium.executable_path])
        if not (path := next(filter(None, found), None)):
            place = f"at {self._executable}" if self._executable else "on this machine"
            raise InputError(
                f"Web pages need Chromium, and there is none {place}. Run `playwright install chromium`, "
                "install your system's package, or give its path with --chromium."
            )
        options = {"executable_path": path, "args": [_NO_HOSTS, _WHOLE_TILES], "handle_sigint": False}
        try:
            browser = await chromium.launch(**options, chromium_sandbox=os.geteuid() != 0)
        except self._playwright.Error:  # Its sandbox needs user namespaces, which containers often forbid.
            browser = await chromium.launch(**options, chromium_sandbox=False)
        self._stack.push_async_callback(browser.close)
        tab = await browser.new_page(viewport=_SCREEN, java_script_enabled=False, offline=True, accept_downloads=False)
        await tab.route("**/*", self._serve)
        return tab

    async def _serve(self, route: Any) -> None:
        if route.request.url == self._url:
            await route.fulfill(body=self._page.html, content_type="text/html; charset=utf-8")
        elif file := self._file_for(route.request.url):
            await route.fulfill(path=file)
        else:
            await route.abort("aborted")  # Any other reason would put an error page in place of a page that redirects.

    def _file_for(self, url: str) -> Path | None:
        parts = urlsplit(url)
        if not self._page.file or parts.hostname != _HOST or "%00" in parts.path:
            return None
        folder = self._page.file.parent.resolve()
        file = (folder / unquote(parts.path).lstrip("/")).resolve()
        return file if file.is_relative_to(folder) and os.path.isfile(file) else None
