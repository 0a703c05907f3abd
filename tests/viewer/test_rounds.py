"""The rounds of a revised run, shown together."""

import json
import shutil

import pytest

from ctxagent.viewer.loading.catalogue import single_run
from support.best_of import by_attempt
from support.pages import download_in, first_screen, inside, keys, report_of, served, text_of
from support.shop_runs import CHEAPER, revised, three_rounds


@pytest.fixture(scope="module")
def rounds(tmp_path_factory):
    return three_rounds(tmp_path_factory.mktemp("rounds"))


@pytest.fixture
def third(rounds, tmp_path):
    """The last round alone, as someone else gets it."""
    return shutil.copytree(rounds[2], tmp_path / "third")


def changes(view):
    return [line[1:].strip() for hunk in view.hunks for line in hunk.diff.split("\n") if line.startswith("+")]


def test_a_report_holds_each_round_with_its_request_and_its_changes(third):
    run, page = single_run(str(third)), report_of(third)
    assert [(each.number, each.request[:14], each.status) for each in run.rounds] == [
        (1, "", "proven"),
        (2, "Customers also", "proven"),
        (3, "Shipping costs", "proven"),
    ]
    assert list(map(changes, run.rounds)) == [
        ["if subtotal >= FREE_SHIPPING:"],
        ['return float(text.replace(" ", "").replace(",", ""))'],
        ["return 4", "self.assertEqual(prices.shipping(20), 4)"],
    ]
    cited = [each for view in (run, *run.rounds) for hunk in view.hunks for each in hunk.evidence]
    assert {each.source for each in cited} == {"round1.o1", "round2.request", "request", "patch"}
    assert all(each.spans and f'id="at-{each.source}"' in page for each in cited)
    assert all(f'id="at-{call}"' in page for hunk in run.hunks for call in hunk.calls)
    assert "test_small_order" in first_screen(page) and download_in(page) == (third / "patch.diff").read_bytes()


def test_an_earlier_round_leads_to_the_later_ones(rounds):
    with served(rounds[0].parent) as client:
        listing = client.get("runs/").text
        last, second, first = keys("runs", listing)
        assert listing.count("revised in round 3") == 2 and "round 2 : Customers also type" in text_of(listing)
        page = client.get(f"runs/{first}/").text
        assert "Round 3: Shipping costs 4 now." in first_screen(page) and keys("runs", page) == [second, last]
        page = client.get(f"runs/{last}/").text
        assert "A later round" not in first_screen(page)
        copy_of_second = client.get(f"runs/{keys('runs', page)[1]}/").text
        assert 'id="at-round1.o1"' in copy_of_second and "changed or removed" not in copy_of_second


@pytest.mark.parametrize(
    ("file", "said"),
    [
        ("round-1/patch.diff", "Its copy in round-1/ was changed"),
        ("round-2/trajectory.jsonl", "Its copy in round-2/ was changed"),
        ("round-2/interdiff.diff", "Its interdiff.diff was changed"),
        ("interdiff.diff", "Its interdiff.diff was changed"),
    ],
)
def test_a_round_whose_files_were_changed_is_named_and_not_shown(third, file, said):
    (third / file).write_text("--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-a\n+forged\n")
    assert said in report_of(third) and "forged" not in report_of(third)
    (third / file).unlink()
    assert said in report_of(third) and "with spaces, as in 1 000" in inside("mark", report_of(third))


def test_a_round_that_was_killed_shows_its_own_edits(third):
    file = third / "trajectory.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-2]))
    run = single_run(str(third))
    assert changes(run) == ["return 4", "self.assertEqual(prices.shipping(20), 4)"] and changes(run.rounds[1])
    assert "No verdict yet" in first_screen(report_of(third))


def test_a_pull_requests_first_round_is_its_authors(rounds, tmp_path):
    file = shutil.copytree(rounds[1], tmp_path / "run") / "trajectory.jsonl"
    start, *steps, end = map(json.loads, file.read_text().splitlines())
    origin = {"url": "https://github.example/acme/shop/pull/7", "head": "a" * 40}
    start["revision"] |= {"earlier": [], "origin": origin, "request": "<script>with spaces, as in 1 000"}
    end["evidence"] = []
    file.write_text("\n".join(map(json.dumps, [start, *steps, end])) + "\n")
    page = report_of(file.parent)
    assert origin["url"] in page and "author wrote this hunk" in page and page.count("<script>") == 1


@pytest.mark.full
def test_each_attempt_of_a_best_of_round_has_the_earlier_rounds(rounds, tmp_path):
    best_of = {"agent": {"best_of": 2}, "model": {"seed": 0}, "judge": {"name": "none"}}
    out = revised(rounds[1], "Shipping costs 4 now.", by_attempt(CHEAPER, CHEAPER), tmp_path / "out", **best_of)
    run = single_run(str(out))
    assert [each.kind for each in run.relatives] == ["attempt"] * 2 and all(map(changes, run.rounds))
    with served(out) as client:
        assert run.relatives[0].row.key in client.get("").text
        attempt = client.get(f"runs/{run.relatives[0].row.key}/").text
    assert 'id="at-round1.o1"' in attempt and "changed or removed" not in attempt
