"""Real Chromium. A script's error, or anything that the content policy blocks, fails the test that caused it."""

import shutil

import pytest


@pytest.fixture(scope="module")
def stored():
    """A module overrides this to make its real runs."""


@pytest.fixture(scope="module")
def browser(stored):
    """After the module's `stored` work, since no run can start its event loop inside Playwright's."""
    playwright = pytest.importorskip("playwright.sync_api", reason="the `browser` extra is not installed")
    with playwright.sync_playwright() as driver:
        names = ("chromium", "chromium-browser", "google-chrome", driver.chromium.executable_path)
        if not (path := next(filter(None, map(shutil.which, names)), None)):
            pytest.skip("Chromium is not installed")
        with driver.chromium.launch(executable_path=path, timeout=120_000) as chromium:
            yield chromium


@pytest.fixture
def page(browser):
    complaints = []
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport={"width": 1280, "height": 800}, permissions=permissions) as context:
        context.set_default_timeout(120_000)
        tab = context.new_page()
        tab.on("console", lambda message: complaints.append(message.text))
        tab.on("pageerror", complaints.append)
        yield tab
    assert not complaints
