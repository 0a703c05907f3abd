"""The pages in real Chromium. A script's error, or anything that the content policy blocks, fails the test."""

import os
import shutil

import pytest

from ctxagent.agent import solve
from ctxagent.store import load_config
from ctxagent.viewer.loading.catalogue import single_run
from ctxagent.viewer.reports import write_report
from support.actions import BUG, CALC, CHECK, ISSUE, bash, edit, fix, submit, view
from support.pages import served
from support.pictures import scene
from support.repos import make_repo
from support.servers import ModelServer
from support.stored_runs import store_batch, store_run

pytestmark = pytest.mark.full

playwright = pytest.importorskip("playwright.sync_api", reason="the `browser` extra is not installed")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A real run: its first hunk cites a line of a file, and its second a region of the issue's image."""
    folder = tmp_path_factory.mktemp("report")
    scene("red", size=(600, 400)).save(folder / "shot.png")
    relabel = edit("calc.py", "total of", "sum of", [{"source": "issue", "region": [100, 150, 200, 250]}])
    with ModelServer([view(), fix([]), fix(BUG), relabel, bash(CHECK), submit("o5")]) as model:
        config, repo = load_config(overrides={"model": {"base_url": model.url}}), folder / "repo"
        make_repo(repo, {"calc.py": CALC})
        solve(repo, ISSUE, attach=[folder / "shot.png"], config=config, out=folder / "out")
    write_report(single_run(str(folder / "out")), folder / "report.html")
    return (folder / "report.html").as_uri()


@pytest.fixture(scope="module")
def browser(report):
    """After `report`, since `solve` cannot start its event loop inside Playwright's."""
    with playwright.sync_playwright() as driver:
        names = ("chromium", "chromium-browser", "google-chrome", driver.chromium.executable_path)
        if not (path := next(filter(None, map(shutil.which, names)), None)):
            pytest.skip("Chromium is not installed")
        with driver.chromium.launch(executable_path=path, timeout=120_000) as chromium:
            yield chromium


@pytest.fixture
def page(browser):
    complaints = []
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(120_000)
        tab = context.new_page()
        tab.on("console", lambda message: complaints.append(message.text))
        tab.on("pageerror", complaints.append)
        yield tab
    assert not complaints


def texts(page, selector):
    return page.locator(selector).locator("visible=true").all_text_contents()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def is_on_screen(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"]


def test_a_click_on_a_hunk_lights_its_lines_or_its_region(page, report):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report)
    assert texts(page, "#evidence mark.lit") == ["return a - b"]
    page.click("#evidence .gap")
    assert "def describe(total):" in texts(page, "#evidence .lines span")
    page.click("#hunk-2 .diff")
    assert not page.locator("mark.lit").count() and is_on_screen(page, "#evidence .region.lit")
    image, region = (page.locator(f"#evidence {part}").first for part in ("image", ".region.lit .edge"))
    whole, part = (each.evaluate("node => node.getBoundingClientRect().toJSON()") for each in (image, region))
    scale = 600 / whole["width"]
    assert [(part[edge] - whole[edge]) * scale for edge in "xy"] == pytest.approx([100, 150], abs=3)
    assert [url for url in requests if not url.startswith("data:")] == [report]


def test_a_run_can_be_read_by_keyboard_alone(page, report):
    page.goto(report)
    press(page, "j")
    assert page.locator("#evidence .region.lit").count() and not texts(page, "#evidence mark.lit")
    press(page, "Shift+Tab", "o")
    assert texts(page, "#steps mark.lit") == ["return a - b"] and is_on_screen(page, "#steps mark.lit")
    press(page, "Enter")
    assert not texts(page, "#steps mark.lit")
    press(page, "/", *"no_evid", "Enter", "Enter")
    assert texts(page, "#steps summary .id") == ["o2"] and "Refused (no_evidence)" in texts(page, "#at-o2 pre")[-1]
    press(page, "2")
    assert is_on_screen(page, "#proof h2")
    press(page, "?")
    assert page.is_visible("#keys")


def test_it_is_light_and_dark_and_fits_a_phone(page, report):
    def is_dark():
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].partition(",")[0]) < 60

    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(report)
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    press(page, "t")
    page.reload()
    assert not is_dark()
    page.click("#hunk-2 .diff")
    assert page.locator("#hunk-2 + #evidence .region.lit").count() and is_on_screen(page, "#hunk-2")
    page.click("#unfold")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_runs_are_filtered_sorted_and_compared(page, tmp_path):
    store_batch(tmp_path / "batch", 210)
    store_run(tmp_path / os.fsdecode(b"odd \xff <name>"), "<img src=x onerror=alert(1)>")
    with served(tmp_path) as client:
        page.goto(str(client.base_url))
        assert len(texts(page, "#rows tr")) == 200
        page.click("#show-all")
        assert len(texts(page, "#rows tr")) == 211 and not page.locator("img").count()
        page.select_option("[name=grade]", "resolved")
        page.select_option("[name=refusal]", "stale")
        page.reload()
        assert page.text_content("output") == "14 of 211"
        page.click("th >> text=Steps")
        assert texts(page, "#rows a")[:2] == ["Issue number 15.", "Issue number 75."]
        with page.expect_navigation():
            press(page, "j", "x", "j", "x", "c")
        assert texts(page, ".versus thead a") == ["task-015", "task-075"]
        page.go_back()
        assert page.text_content("output") == "14 of 211"
