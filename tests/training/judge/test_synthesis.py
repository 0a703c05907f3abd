"""Lessons, votes, and self-distillation."""

import asyncio
import shutil
from collections import Counter

import pytest

from ctxagent.store import load_config
from ctxagent.training.data.sft_examples import worthy_runs
from ctxagent.training.judge.distil import choose_runs
from ctxagent.training.judge.synthesis import Vote, consensus
from support.actions import BUG, CHECK, bash, edit, submit, view
from support.judging import by_quality, command, graded_runs, judge_server, lines_of, message_of, official_row
from support.servers import failure
from support.tasks import save_rows


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    """Of the train split, there are `pairs`."""
    folder = tmp_path_factory.mktemp("items")
    command("judge", "build", "--runs", graded_runs(folder / "runs"), "--lengths", "short,2k", "--out", folder)
    pairs = sum(row["split"] == "train" and row["id"].endswith("short") for row in lines_of(folder / "Code.jsonl"))
    assert 0 < pairs < 12
    return folder, pairs


def test_the_teacher_reads_little_and_the_student_gets_all(items, tmp_path):
    folder, pairs = items
    with judge_server() as server:
        for _ in range(2):
            taught = command("judge", "teach", folder, "--base-url", server.url, "--out", tmp_path)
    assert taught["by_length"] == {"short": 2 * pairs, "2k": 2 * pairs} and len(server.completions) == 2 * pairs
    assert all("[Reference]" in text and "notes" not in text for text in map(message_of, server.completions))
    for lesson in lines_of(tmp_path / "lessons.jsonl"):
        assert ("notes" in lesson["answer"]) == (lesson["length"] == "2k") and lesson["labels"] == "model-labelled"
        assert f"quality {lesson['judgement'][-2]}" in lesson["answer"]


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("It differs from the reference.\n[Score: 5]", "speak of the reference"),
        ("It matches the gold answer.\n[Score: 5]", "speak of the reference"),
        ("Hmm.", "unparsed"),
    ],
)
def test_a_useless_teacher_gives_no_lessons(items, tmp_path, reply, reason):
    with judge_server(lambda _: reply) as server:
        assert (
            reason in command("judge", "teach", items[0], "--base-url", server.url, "--out", tmp_path, code=3)["error"]
        )


def test_a_long_judgement_is_learnt_whole_and_no_vote_replaces_it(items, tmp_path):
    reply = "[Analysis]\n" + "It avoids a dereference. " * 400 + "\n[Score: 5]"
    with judge_server(lambda _: reply) as server:
        command("judge", "teach", items[0], "--base-url", server.url, "--out", tmp_path)
        voters = ("--base-url", server.url, "--voter", "m", "--samples", 3)
        assert "other stage" in command("judge", "vote", items[0], *voters, "--out", tmp_path, code=2)["error"]
    assert {lesson["judgement"] for lesson in lines_of(tmp_path / "lessons.jsonl")} == {reply}


def test_the_tests_overrule_a_teacher_and_rules_say_what_they_are(items, tmp_path):
    folder, pairs = items
    with judge_server(lambda _: "[Score: 10]") as server:
        taught = command("judge", "teach", folder, "--base-url", server.url, "--out", tmp_path)
    assert taught["left_out"]["judgements that contradict the known grade"] == pairs
    command("judge", "teach", folder, "--rules", "--out", tmp_path)
    found = {
        (row["labels"], row["judgement"][-10:], "quality 9" in row["answer"])
        for row in lines_of(tmp_path / "lessons.jsonl")
    }
    assert found == {("rule-written", "[Score: 9]", True), ("rule-written", "[Score: 1]", False)}


@pytest.mark.parametrize(
    ("scores", "voters", "expected"),
    [
        ([8, 8, 8, 7, 2], 5, (8, [2, 7])),
        ([8, 8, 8, 8, 8, 1, 1, 6, 7], 9, (8, [6, 7])),
        ([8, 8, 8], 3, (8, [])),
        ([8, 8, 3, 3, 5], 5, None),
        ([8, 8, 3], 5, None),
        ([], 5, None),
    ],
)
def test_consensus(scores, voters, expected):
    found = consensus([Vote(score, "", "") for score in scores], voters)
    assert (found and (found[0].score, [vote.score for vote in found[1]])) == expected


def test_the_majority_wins_a_vote(items, tmp_path):
    folder, pairs = items
    with judge_server() as sound, judge_server(lambda text: "Fine.\n[Score: 9]") as lax:
        voters = [word for spec in ("a", "b", f"lax@{lax.url}") for word in ("--voter", spec)]
        voted = command("judge", "vote", folder, *voters, "--base-url", sound.url, "--out", tmp_path)
        assert "3 judges" in command("judge", "vote", folder, *voters[:4], "--out", tmp_path, code=2)["error"]
    assert voted["left_out"]["answers on which all agreed"] == pairs
    for lesson in lines_of(tmp_path / "lessons.jsonl"):
        assert (lesson["judgement"][-10:], lesson["losers"], lesson["by"][1:]) == (
            "[Score: 1]",
            ["Fine.\n[Score: 9]"],
            ["lax"],
        )


def test_evaluation_data_is_refused(tmp_path):
    runs = graded_runs(tmp_path / "runs", "django__django", 6)
    command("judge", "build", "--runs", runs, "--lengths", "short", "--out", tmp_path / "built")
    for source in (tmp_path / "built", save_rows(tmp_path / "LongQA.jsonl", [official_row(9, 1)])):
        assert (
            "evaluation set" in command("judge", "teach", source, "--rules", "--out", tmp_path / "out", code=2)["error"]
        )
    command("judge", "teach", tmp_path / "built", "--rules", "--allow-evaluation", "--out", tmp_path / "out")
    assert all(lesson["evaluation"] for lesson in lines_of(tmp_path / "out/lessons.jsonl"))


def test_the_judges_winners_become_the_policys_data(run, tmp_path):
    folders, attempt = {}, tmp_path / "attempts/acme-1/1"
    attempt.mkdir(parents=True)
    (tmp_path / "batch.json").touch()
    for quality in (3, 8, 9):
        fix = edit("calc.py", "return a - b", f"return a + b  # quality {quality}", BUG if quality < 9 else ())
        solved = run(view(), fix, bash(CHECK), submit("o3"), agent={"evidence": "warn"})
        folders[quality] = shutil.move(solved.result.out, attempt / f"earlier-{quality}")
    groups, notices = [list(folders.values()), [folders[3]], [folders[8]], [tmp_path / "missing"]], []

    def chosen(server, **judge):
        config = load_config(overrides={"judge": {"base_url": server.url, "retries": 0, **judge}})
        return [each.run for each in asyncio.run(choose_runs(groups, config, notices.append))]

    with judge_server() as server:
        assert chosen(server) == chosen(server, mode="pairwise") == [str(folders[8])] * 2
        assert chosen(server, threshold=9) == []
        command("judge", "distil", *folders.values(), "--base-url", server.url, "--out", tmp_path / "chosen")
    ((winner, _),) = worthy_runs(tmp_path / "chosen", Counter())
    assert (winner.run, winner.by, winner.task) == (
        str(folders[8]),
        "scripted",
        "acme-1",
    ) and "quality 8" in winner.reason
    with judge_server(lambda text: failure(500, "Down") if "quality 8" in text else by_quality(text)) as server:
        assert chosen(server) == [] and any("Down" in notice.text for notice in notices)
