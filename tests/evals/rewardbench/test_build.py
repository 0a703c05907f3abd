"""`ctxagent judge build`."""

import functools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.agent.judge.passages import critical, joined
from ctxagent.common.tokens import estimate_tokens
from ctxagent.evals.rewardbench.lengths import BUCKETS
from ctxagent.evals.rewardbench.metrics import grade
from ctxagent.evals.rewardbench.rows import read_items, texts_of
from support.judging import command, graded_runs, judge_server, lines_of
from support.servers import failure
from support.tasks import save_rows

GOLD = "amber birch cedar dune"


def rows_in(folder):
    return list(read_items([str(path) for path in folder.glob("[A-Z]*.jsonl")]))


def test_runs_are_paired_by_task_and_padded_without_changing_what_matters(tmp_path):
    runs, out = graded_runs(tmp_path / "runs", count=30), tmp_path / "out"
    built = command("judge", "build", "--runs", runs, "--lengths", "short,2k,4k,128k", "--split", "train", "--out", out)
    rows = rows_in(out)
    assert set(built["by_length"]) == {"short", "2k", "4k"} and any("128k" in reason for reason in built["left_out"])
    short = {row.id.partition("/")[0]: row for row in rows if row.ctx_length_for_length == "short"}
    for row in rows:
        task, answers = texts_of(row)
        assert "quality 9" in row.chosen and "quality 1" in row.rejected
        assert [joined(critical(answer)) for answer in answers] == short[row.id.partition("/")[0]].answers
        for answer in answers if (most := BUCKETS.get(row.ctx_length_for_length)) else []:
            assert 0.8 * most < estimate_tokens(joined([*task, *answer])) <= most
            assert {f"acme__shop-{number}" for number in re.findall(r"notes (\d+)", joined(answer))} <= set(short)
    with judge_server() as server:
        report = command("eval", "judge", out, "--limit", 2, "--base-url", server.url, "--out", tmp_path / "scored")
    assert (report["overall"]["items"], report["overall"]["accuracy"]) == (6, 1)


def reader(message):
    """It answers better the more of the clue it has, and the less there is to distract it."""
    number = re.search(r"Question: What lies in vault (\d+)", message)[1]
    if f"Vault {number} holds" not in message:
        return "no idea" if f"Memo {number}-19" in message else "amber perhaps maybe not"
    return "amber birch" if len(set(re.findall(r"Memo (\d+)-", message))) > 1 else GOLD


def documents(folder):
    def row(number):
        memos = [f"Memo {number}-{line} is about nothing much at all." for line in range(20)]
        context = "\n\n".join([*memos[:15], f"Vault {number} holds {GOLD}.", *memos[15:]])
        return {"input": f"What lies in vault {number}?", "context": context, "answers": [GOLD], "split": "train"}

    return save_rows(folder / "documents.jsonl", [*map(row, range(12)), row(99) | {"answers": ["absent"]}])


def test_documents_get_worse_answers_in_every_way_and_resume(tmp_path):
    with judge_server(reader) as strong, judge_server(lambda _: "amber birch cedar") as weak:
        flags = ("--documents", documents(tmp_path), "--base-url", strong.url, "--weaker", f"small@{weak.url}")
        build = functools.partial(command, "judge", "build", *flags, "--lengths", "whole", "--out", tmp_path / "out")
        built, first = build(), lines_of(tmp_path / "out/LongQA.jsonl")
        build()
    assert (len(strong.completions), len(weak.completions)) == (48, 12) and lines_of(
        tmp_path / "out/LongQA.jsonl"
    ) == first
    rows, ways = (
        rows_in(tmp_path / "out"),
        {"whole context", "clues removed", "cut short", "distractors", "weaker model small"},
    )
    assert {way for row in rows for way in row.ways} == ways and {len(row.answers) for row in rows} == {2, 3, 4}
    for row in rows:
        grades = [grade(answer, [GOLD], "f1") for answer in row.answers]
        assert grades == sorted(set(grades), reverse=True) and GOLD in joined(critical(texts_of(row)[0]))
    assert list(built["left_out"].values()) == [1]


def test_plain_text_gets_questions_and_every_bucket(tmp_path):
    def model(message):
        if asked := re.search(r"Vault (\d+) holds (\w+)(?=.*Write one question)", message, re.DOTALL):
            return f"Question: What lies in vault {asked[1]}?\nAnswer: {asked[2]}"
        number = re.search(r"in vault (\d+)", message)[1]
        return f"gem{number}" if f"Vault {number} holds" in message else "nothing"

    text = "\r\n\r\n".join(f"Vault {number} holds gem{number}. " + "Dust lies there. " * 40 for number in range(600))
    (tmp_path / "book.txt").write_text(text, encoding="utf-8-sig")
    with judge_server(model) as server:
        flags = (
            "--documents",
            tmp_path / "book.txt",
            "--base-url",
            server.url,
            "--limit",
            1,
            "--out",
            tmp_path / "out",
        )
        built = command("judge", "build", *flags)
    assert built["by_length"] == dict.fromkeys(["short", "4k", "8k", "16k", "32k", "64k", "128k"], 2)


def test_a_summarys_document_is_neither_padded_nor_called_short(tmp_path):
    stories = [f"Story {number} has {GOLD}.\n\nIt goes on.\n\nIt ends." for number in range(3)]
    rows = [{"task": "Summ", "context": story, "question": "", "answer": GOLD, "split": "train"} for story in stories]
    with judge_server(lambda text: GOLD if "It ends" in text else "No.") as server:
        flags = ("--documents", save_rows(tmp_path / "d.jsonl", rows), "--base-url", server.url)
        built = command("judge", "build", *flags, "--lengths", "short,1k,4k", "--out", tmp_path / "out")
    assert list(built["by_length"]) == ["1k"]
    assert {row.prompt.count("Story") for row in rows_in(tmp_path / "out")} == {1}


def test_a_model_that_answers_nothing_is_named(tmp_path):
    with judge_server(reader) as strong, judge_server(lambda _: failure(400, "No such field")) as weak:
        flags = ("--documents", documents(tmp_path), "--base-url", strong.url, "--weaker", f"small@{weak.url}")
        done = command("judge", "build", *flags, "--lengths", "whole", "--limit", 1, "--out", tmp_path / "out", code=3)
    assert "small answered nothing" in done["error"] and "No such field" in done["error"]


def test_resolved_runs_can_be_rewritten(tmp_path):
    def model(message):
        return "--- a/shop/cart.py\n+++ b/shop/cart.py\n subtotal = sum(prices)" if "class Cart" in message else "No."

    with judge_server(model) as server:
        flags = ("--runs", graded_runs(tmp_path / "runs", count=3), "--base-url", server.url, "--lengths", "whole")
        command("judge", "build", *flags, "--rewrite", "--out", tmp_path / "out")
    assert {row.source for row in rows_in(tmp_path / "out")} == {"runs", "documents"}
    assert not any("quality" in str(body) for body in server.completions)


def test_it_replaces_no_file_of_yours(tmp_path):
    mine = save_rows(tmp_path / "Code.jsonl", [{"mine": True}])
    error = command("judge", "build", "--runs", graded_runs(tmp_path / "runs", count=1), "--out", tmp_path, code=2)[
        "error"
    ]
    assert "Choose another --out" in error and lines_of(mine) == [{"mine": True}]


@given(*[st.lists(st.sampled_from("wxyz"), min_size=1, max_size=9)] * 2)
def test_rouge_agrees_with_the_textbook(answer, gold):
    @functools.cache
    def common(i, j):
        return (
            i
            and j
            and (common(i - 1, j - 1) + 1 if answer[i - 1] == gold[j - 1] else max(common(i - 1, j), common(i, j - 1)))
        )

    expected = 2 * common(len(answer), len(gold)) / (len(answer) + len(gold))
    assert grade(" ".join(answer), [" ".join(gold)], "rouge") == pytest.approx(expected)


def test_exact_answers():
    assert [grade(text, ["1200"], "exact") for text in ("So it is 1,200.", "-1200", "1200.5", "1200 or 5")] == [
        1,
        0,
        0,
        0,
    ]
