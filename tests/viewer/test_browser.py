"""A reviewer's jobs on a run's page, in real Chromium."""

import random

import pytest

from ctxagent.viewer.loading.catalogue import single_run
from ctxagent.viewer.reports import write_report
from support.actions import BUG, CALC, CHECK, ISSUE, bash, edit, fix, submit, view
from support.best_of import STRONG, attempt, by_attempt
from support.logs import mini_log, save_logs
from support.pages import is_on_screen, press, served, texts
from support.pictures import scene
from support.repos import git, make_repo
from support.shop_runs import BREAKS, COMMA, REWRITES, shop, solved, three_rounds
from support.stored_runs import PATCH, store_run

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Real runs. In `image`, the first hunk cites a line of a file, and the second a region of the issue's image."""
    folder = tmp_path_factory.mktemp("stored")
    calc = make_repo(folder / "calc", {"calc.py": CALC})
    scene("red", size=(600, 400)).save(shot := folder / "shot.png")
    relabel = edit("calc.py", "total of", "sum of", [{"source": "issue", "region": [100, 150, 200, 250]}])
    solved(calc, ISSUE, [view(), fix([]), fix(BUG), relabel, bash(CHECK), submit("o5")], folder / "image", [shot])
    best_of = {"agent": {"best_of": 2}, "model": {"seed": 0}, "judge": {"name": "none"}}
    solved(calc, ISSUE, by_attempt(attempt("5"), attempt("a + b", STRONG)), folder / "best-of", **best_of)
    three_rounds(folder)
    solved(folder / "shop", COMMA, BREAKS, folder / "breaks")
    solved(folder / "shop", COMMA, REWRITES, folder / "rewrites")
    return folder


def report_file(run):
    write_report(single_run(str(run)), file := run.with_name(f"{run.name}.html"))
    return file.as_uri()


@pytest.fixture
def report(stored):
    return report_file(stored / "image")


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
    assert page.locator("#hunk-2 + #evidence .region.lit").count() and is_on_screen(page, "#hunk-2 > button")
    page.click("#unfold")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("width", [1280, 700])
@pytest.mark.parametrize(
    ("run", "headline", "named"),
    [
        ("breaks", "Do not merge this", ["test_thousands"]),
        ("rewrites", "Look before you merge", ["test_thousands", "test_small_order", "try_it.py"]),
        ("runs/first", "Ready for your review", []),
    ],
)
def test_the_first_screen_answers_whether_to_merge(page, stored, width, run, headline, named):
    page.set_viewport_size({"width": width, "height": 800})
    with served(stored / run) as client:
        for address in (str(client.base_url), report_file(stored / run)):
            page.goto(address)
            assert headline in page.text_content("#decision h2") and page.evaluate("scrollY") == 0
            assert texts(page, ".answers dt") == ["Proof", "Regressions", "Changed tests", "Not run", "Left out"]
            parts = ["#decision", "#copy-patch", "#download", *(f".concerns li:has-text('{name}')" for name in named)]
            assert [part for part in parts if not is_on_screen(page, part)] == []
            assert page.evaluate("document.documentElement.scrollWidth") == width


def download(page):
    with page.expect_download() as started:
        page.click("#download")
    return started.value.suggested_filename, started.value.path().read_bytes()


def copied(page, what):
    page.wait_for_selector(f"#copied:has-text('The {what} is copied')")
    return page.evaluate("navigator.clipboard.readText()")


def test_the_patch_is_copied_and_downloaded_as_git_apply_takes_it(page, stored, tmp_path):
    patch = (stored / "rewrites/patch.diff").read_bytes()
    with served(stored / "rewrites") as client:
        page.goto(str(client.base_url))
        page.click("#copy-command")
        assert copied(page, "command") == f"ctxagent apply {stored / 'rewrites'}" and download(page)[1] == patch
    page.goto(report_file(stored / "rewrites"))
    name, data = download(page)
    assert page.text_content("#copy-command") == f"git apply {name}" and data == patch
    press(page, "y")
    git(checkout := shop(tmp_path / "shop"), "apply", stdin=copied(page, "patch").encode())
    assert (checkout / "NOTES.md").exists() and not (checkout / "old.txt").exists()


def test_line_ends_and_a_large_patch_arrive_whole(page, tmp_path):
    patch = PATCH.replace("- b\n", "- b\r\n").replace("a + b\n", "'\ufeffé😀</script>'\t \r\n")
    page.goto(report_file(store_run(tmp_path / "small", patch=patch)))
    page.click("#copy-patch")
    assert copied(page, "patch") == patch
    large = PATCH.encode() + b"-- \n" + random.Random(0).randbytes(5 << 20)
    page.goto(report_file(store_run(tmp_path / "large", patch=large)))
    assert download(page)[1] == large and not page.locator("#copy-patch").count()


@pytest.mark.parametrize("width", [1280, 700, 360])
def test_choosing_any_hunk_brings_its_lit_lines_into_view(page, stored, tmp_path, width):
    long_hunk = PATCH.replace("+1 @@", "+1,201 @@") + "+more = 1\n" * 200
    deep_quote = "a long line before it " * 400 + "\nx = a - b"
    odd = store_run(tmp_path / "odd", outputs=[deep_quote], patch=long_hunk)
    page.set_viewport_size({"width": width, "height": 600})
    for run in (stored / "rewrites", stored / "image", odd):
        page.goto(report_file(run))
        numbers = range(1, page.locator(".hunk").count() + 1)
        for number in (*numbers, *reversed(numbers)):
            # At the very bottom of the window, where there is no room for anything below it.
            head = page.locator(f"#hunk-{number} > button")
            head.evaluate("node => scrollBy(0, node.getBoundingClientRect().bottom - innerHeight)")
            box = head.bounding_box()
            page.mouse.click(box["x"] + 20, box["y"] + 8)
            assert is_on_screen(page, "#evidence :is(mark, .region).lit"), (run.name, number)
            assert is_on_screen(page, f"#hunk-{number}.chosen > button"), (run.name, number)
    page.click(".diff .added >> nth=100")
    assert is_on_screen(page, "#evidence mark.lit")


def test_a_quote_from_several_files_is_headed_by_its_own(page, stored):
    page.goto(report_file(stored / "rewrites"))
    page.click(".files >> text=test_prices.py")
    page.wait_for_selector("#hunk-4.chosen")
    assert texts(page, "#evidence .path") == ["test_prices.py:11, test_prices.py:13"]
    assert texts(page, "#hunk-4 .label") == ["removes test_small_order", "rewrites test_thousands"]


def test_the_attempts_of_a_best_of_run_are_opened_and_compared(page, stored):
    with served(stored / "best-of") as client:
        page.goto(str(client.base_url))
        assert texts(page, "#attempts summary:has-text('chosen') .name") == ["Attempt 2"]
        page.click("#attempts >> text=Attempt 1")
        assert texts(page, "#attempts .added") == ["2    return 5"]
        page.click("text=Compare it with this run >> visible=true")
        assert texts(page, ".versus thead a") == ["best-of", "attempt-1"]
        page.click("#patch .citations a >> nth=1")
        page.wait_for_selector("#at-o1[open]")
        assert texts(page, "#hunk-1 .added") == ["2    return 5"] and is_on_screen(page, "#at-o1 mark.lit")


def test_an_imported_log_shows_where_its_agent_saw_the_lines(page, tmp_path):
    log = mini_log("first")
    with served(save_logs(tmp_path, [log])) as client:
        page.goto(str(client.base_url))
        assert "No verdict" in page.text_content("#decision h2")
        assert texts(page, "#evidence mark.lit") == ["subtotal = sum(prices[1:])"]
        assert texts(page, "#evidence .path") == ["shop/cart.py:3"]
        assert download(page)[1].decode() == log["info"]["submission"]


def test_the_rounds_of_a_revised_run_are_read_together(page, stored):
    with served(stored / "runs") as client:
        page.goto(str(client.base_url))
        page.click("tr:has-text('first') a")
        assert "A later round goes on from this patch" in page.text_content("#decision")
        page.click("#rounds >> text=Round 3")
        page.click("#rounds >> text=Open it >> visible=true")
        assert texts(page, "#rounds .name") == ["Round 1", "Round 2", "Round 3"]
        assert texts(page, "#rounds .added em") == ["4", "4"]
        assert set(texts(page, "#evidence .id")) == {"round1.o1", "round2.request", "request", "patch"}
        page.click("#rounds >> text=Round 2")
        page.click("#round-2 .citations a")
        assert texts(page, "#steps mark.lit") == ["with spaces, as in 1 000"] and is_on_screen(page, "#steps mark.lit")
