import json

import pytest

from ctxagent.evals.batch.best_of import compare_ways
from ctxagent.evals.importing.sources import read_runs
from ctxagent.store.evaluation import Outcome, Picks
from support.actions import submit
from support.best_of import STRONG, attempt, by_attempt, judge_scoring
from support.repos import make_repo
from support.servers import ModelServer
from support.tasks import FILES, evaluate, task


@pytest.mark.full
def test_a_batch_grades_the_winner_and_compares_the_ways_of_choosing(tmp_path):
    tasks = [task(make_repo(tmp_path / "repo", FILES))]
    unproven = attempt("a * b")[:2]
    with ModelServer(by_attempt(unproven, attempt("a + b", STRONG), attempt("a + b"), [submit()])) as server:
        options = ["--base-url", server.url, "--best-of", "4", "--set", "model.seed=0", "--judge", "none"]
        summary = evaluate(tmp_path, tasks, *options)
    rates = {name: way["resolve_rate"] for name, way in summary["best_of"]["ways"].items()}
    assert rates == {"first": 0, "mean": 0.5, "proofs": 1, "both": 1, "oracle": 1}
    assert summary["resolved_ids"] == ["calc-1"]
    assert summary["agent"]["usage"]["completion_tokens"] == 10 * len(server.completions)
    assert "a + b" in json.loads((tmp_path / "out/predictions.jsonl").read_text())["model_patch"]
    logs = sorted(log.parent.name for log in (tmp_path / "out").rglob("test_output.txt"))
    assert logs == ["1", "attempt-1", "attempt-2"]
    assert [run.resolved for run in read_runs([str(tmp_path / "out")])] == [False, True, True, False]

    for log in (tmp_path / "out").rglob("test_output.txt"):
        log.write_text("graded before")
    with ModelServer([]) as model, ModelServer(judge_scoring({"a * b": 9, "a + b": 2})) as judge:
        options = ["--base-url", model.url, *options[2:6], "--set", f"judge.base_url={judge.url}"]
        ways = evaluate(tmp_path, tasks, *options)["best_of"]["ways"]
    assert (ways["judge"]["resolve_rate"], ways["both"]["resolve_rate"], model.completions) == (0, 1, [])
    assert {log.read_text() for log in (tmp_path / "out").rglob("test_output.txt")} == {"graded before"}


def test_the_share_recovered_is_of_the_distance_from_the_mean_attempt_to_the_oracle():
    def outcome(name, resolved, judged):
        picks = Picks(size=4, resolved=resolved, proofs=1, judge=3, both=2, decided_by="judge", judged=judged)
        return Outcome(instance_id=name, status="unresolved", best_of=picks)

    report = compare_ways([outcome("a", [2], "scored"), outcome("b", [3], "scored"), outcome("c", [], "failed")])
    both = report["ways"]["both"]
    assert (both["resolve_rate"], both["recovered"]) == (1 / 3, 1 / 3)
    assert both["gain_interval"][0] < both["gain"] == 1 / 6 < both["gain_interval"][1]
    assert (report["ways"]["proofs"]["recovered"], report["judge_failures"]) == (-1 / 3, 1)
