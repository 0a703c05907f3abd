"""Finding one's way among runs and pairs, in real Chromium."""

import os
import shutil

import pytest

from ctxagent.store.pair import Pair
from support.pages import is_on_screen, press, served, texts
from support.stored_runs import store_batch, store_run

pytestmark = pytest.mark.full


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
        order = texts(page, "#rows a")
        press(page, "j", "j", "x", "k", "x", "c")
        page.wait_for_selector(".versus")
        assert texts(page, ".versus thead a") == ["task-075", "task-015"]
        page.go_back()
        assert page.text_content("output") == "14 of 211" and texts(page, "#rows a") == order
        assert texts(page, "tr:has(:checked) a") == order[:2] and texts(page, "[aria-sort=descending]") == ["Steps"]
        page.click("#compare")
        page.click("text=Swap them")
        page.wait_for_selector(".versus th:nth-child(2):has-text('task-015')")


def test_back_keeps_the_order_and_the_place_in_a_long_list(page, tmp_path):
    with served(store_batch(tmp_path / "batch", 230)) as client:
        page.goto(str(client.base_url))
        for heading in ("Steps", "Run", "Run", "Steps", "Steps"):
            page.click(f"th >> text={heading}")
        page.click("#show-all")
        order = texts(page, "#rows a")
        page.click("#rows a >> nth=220")
        page.wait_for_selector("#decision")
        page.go_back()
        assert texts(page, "#rows a") == order and is_on_screen(page, "#rows a >> nth=220")


def test_a_run_is_found_by_any_word_of_its_issue_until_it_is_deleted(page, tmp_path):
    store_run(
        tmp_path / "one", "A title\n\n" + "filler " * 5000 + 'the Überlauf in "ledger.py"', summary="Swapped signs."
    )
    store_run(tmp_path / "two", "Another title")
    with served(tmp_path) as client:
        page.goto(str(client.base_url))
        for words, found in (("ledger.py überlauf", ["A title"]), ("swapped", ["A title"]), ("nowhere", [])):
            page.fill("[name=q]", words)
            assert texts(page, "#rows a") == found
        page.fill("[name=q]", "a.py")
        assert len(texts(page, "#rows a")) == 2
        shutil.rmtree(tmp_path / "two")
        page.reload()
        assert texts(page, "#rows a") == ["A title"]


def test_a_search_of_pairs_unfolds_and_marks_what_it_found(page, tmp_path):
    contexts = ["".join(f"line_{number}_{line}\n" for line in range(30)) for number in range(540)]
    pairs = (Pair(query="q", answer="a", supporting=f"{text}yes", near_miss=f"{text}no") for text in contexts)
    (tmp_path / "pairs.jsonl").write_text("\n".join(pair.model_dump_json() for pair in pairs))
    with served(tmp_path) as client:
        page.goto(str(client.base_url))
        with page.expect_navigation():
            press(page, "/", *"LINE_533_15", "Enter")
        assert texts(page, ".couple .id") == ["534"] and is_on_screen(page, ".contexts >> text=line_533_15")
        assert page.evaluate("CSS.highlights.get('found').size") == 2
