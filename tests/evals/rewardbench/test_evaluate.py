"""`ctxagent eval judge`, and `judge score`."""

import itertools
import json
import random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.agent.judge.passages import critical
from ctxagent.agent.judge.verdicts import defused, without_control_tokens
from ctxagent.common.text import encodable
from ctxagent.evals.importing.sources import read_runs
from ctxagent.evals.rewardbench.evaluate import marks_of_scores
from ctxagent.evals.rewardbench.runs import logged_text
from support.judging import by_place, by_quality, command, graded_runs, judge_server, message_of, official_row
from support.logs import REAL, needs_real_runs
from support.servers import failure
from support.tasks import save_rows


@pytest.fixture
def official(tmp_path):
    (folder := tmp_path / "official").mkdir()
    ranks = [official_row(*qualities, ranking=True) for qualities in ((9, 2), (9, 5, 2), (9, 6, 4, 2))]
    save_rows(
        folder / "LongQA.jsonl",
        [official_row(8, 3, subset=[], split="all"), official_row(7, 1, length="128k", subtype="diff"), *ranks],
    )
    save_rows(folder / "Code.jsonl", [official_row(2, 6, length="16k")])  # Here the judge is wrong.
    return folder


def scored(items, server, *options, **how):
    flags = ("--base-url", server.url, "--set", "judge.retries=0", "--out", items.parent / "out")
    return command("eval", "judge", items, *flags, *options, **how)


def accuracies(cells):
    return {name: cell["accuracy"] for name, cell in cells.items()}


@pytest.mark.parametrize("mode", ["auto", "pointwise"])
def test_the_report_by_task_length_and_form(official, mode):
    with judge_server() as server:
        report = scored(official, server, "--mode", mode)
        table = scored(official, server, "--mode", mode, as_json=False)
    assert len(server.completions) == 15  # None for the second run.
    assert accuracies(report["by_task"]) == {"Code": 0, "LongQA": 1}
    assert list(accuracies(report["by_length"]).items()) == [("4k", 1), ("16k", 0), ("128k", 1)]
    assert accuracies(report["by_form"]) == {"pairwise": pytest.approx(2 / 3), "rank 2": 1, "rank 3": 1, "rank 4": 1}
    assert (report["by_form"]["rank 4"]["chance"], report["by_form"]["rank 4"]["exact_chance"]) == (1 / 4, 1 / 24)
    assert "128k" in table and "83.3" in table


def test_going_by_place_scores_chance_and_rambling_scores_nothing(official):
    with judge_server(by_place) as server:
        assert all(
            cell["accuracy"] == pytest.approx(cell["chance"]) for cell in scored(official, server)["by_form"].values()
        )
    with judge_server(lambda _: "Well...") as server:
        overall = scored(official, server, "--one-order")["overall"]
    assert (overall["accuracy"], overall["unparsed"], len(server.completions)) == (0, 1, 6)


def test_an_outage_stops_it_and_the_same_command_resumes(official):
    served = itertools.count()
    with judge_server(lambda text: failure(503, "Down") if 4 <= next(served) < 15 else by_quality(text)) as server:
        # With several workers, an early answer can arrive amid the failures, which are then not in a row.
        assert "resume" in scored(official, server, "--set", "judge.workers=1", code=3)["error"]
        served, before = itertools.count(15), len(server.completions)
        assert scored(official, server)["failed"] == 0
    assert len(server.completions) - before == 15 - 4


def test_a_refused_item_is_counted_apart(official):
    with judge_server(lambda text: failure(400, "Filtered") if "16k" in text else by_quality(text)) as server:
        report = scored(official, server)
    assert (report["failed"], report["overall"]["items"], report["overall"]["accuracy"]) == (1, 5, 1)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("{", "not valid JSON"),
        (json.dumps(official_row(1, 2, rejected=None)), "`chosen` and `rejected`"),
        (json.dumps(official_row(1, 2, version=2)), "later release"),
        (json.dumps(official_row(1, 2, version=1, critical=[[[0, 999]], [], []])), "spans"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_asked(official, line, said):
    with (official / "LongQA.jsonl").open("a") as file:
        file.write(line)
    with judge_server() as server:
        error = scored(official, server, code=2)["error"]
    assert "line 6" in error and said in error and not server.requests


@given(st.lists(st.integers(0, 3), min_size=2, max_size=4))
def test_ties_earn_the_mean_of_all_ways_to_break_them(scores):
    orders = [sorted(order, key=lambda index: -scores[index]) for order in itertools.permutations(range(len(scores)))]
    right = [fmean(place == index for place, index in enumerate(order)) for order in orders]
    assert marks_of_scores(scores) == pytest.approx((fmean(right), fmean(share == 1 for share in right)))


def test_runs_are_scored_issue_by_issue(tmp_path):
    runs = graded_runs(tmp_path / "runs", count=2)
    with judge_server(lambda text: "[bold]\x1b[2J" + by_quality(text)) as server:
        issues = command("judge", "score", runs, "--base-url", server.url)["issues"]
        shown = command("judge", "score", runs, "--base-url", server.url, as_json=False)
    assert [(issue["scores"], issue["best"]) for issue in issues] == [([9, 1], [0])] * 2
    assert "[bold]" in shown and "\x1b" not in shown


@needs_real_runs
def test_the_251_real_runs_reach_the_judge_whole():
    folder = REAL / "mini-swe-agent-v1"
    with judge_server(lambda _: "[Score: 5]") as server:
        issues = command("judge", "score", folder, "--base-url", server.url, "--set", "judge.workers=1")["issues"]
    assert len(issues) == 251 and not any(issue["problem"] for issue in issues)
    runs = [run for run in read_runs([str(folder)]) if hasattr(run, "steps")]
    for run, message in zip(runs, map(message_of, server.completions), strict=True):
        place = 0
        for action in run.actions:
            for text in (action.typed, (action.output or "").rstrip()):
                place = message.index(without_control_tokens(defused(encodable(text))), place)
        assert run.patch.rstrip().rpartition("\n")[2] in message[place:]
    for run in random.Random(0).sample([run for run in runs if run.patch], 20):
        text = logged_text(run)
        assert 2 < len(critical(text)) < len(text) / 2
