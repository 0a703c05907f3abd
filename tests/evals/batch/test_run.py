"""Solving in a batch: what the agent sees, retries, resuming, and the other harness."""

import itertools
import json
import subprocess

import pytest

from support.actions import WHOLE_FIX, bash
from support.command import CTXAGENT, ctxagent, wait_until
from support.repos import git, make_repo, processes_with, write_files
from support.servers import ModelServer, by_turn, failure
from support.tasks import FILES, FIXED, NEW_TESTS, diff, evaluate, save_rows, task


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "repo", FILES)


def test_a_batch_solves_grades_and_reports_and_shows_the_agent_no_answer(repo, tmp_path):
    base = git(repo, "rev-parse", "HEAD").strip()
    write_files(repo, {"calc.py": FIXED, "test_calc.py": NEW_TESTS})
    git(repo, "commit", "-qam", "The fix")
    look = bash("git log --all -p; git reflog; git fsck; grep -rs '# hidde[n]' /testbed /tmp /home")
    hard = task(repo, "hard", base_commit=base, repo="acme/calc", FAIL_TO_PASS=["test_calc.py::test_never"])
    with ModelServer(by_turn([*WHOLE_FIX[:3], look, WHOLE_FIX[3]])) as server:
        rows = [task(repo, base_commit=base, repo="acme/calc"), hard]
        summary = evaluate(tmp_path, rows, "--base-url", server.url, "-k", "2")
    shown = " ".join(m["content"] for m in server.completions[-1]["messages"] if "[o4]" in str(m["content"]))
    assert "a - b" in shown and "a + b" not in shown and "hidden" not in shown
    assert (summary["resolved_ids"], summary["unresolved_ids"]) == (["calc-1"], ["hard"])
    assert (summary["resolve_rate"], summary["pass_at_k"]) == (0.5, {"1": 0.5, "2": 0.5})
    assert summary["by_repo"]["acme/calc"]["graded"] == 2
    assert [summary["agent"][key] for key in ("mean_steps", "proven", "proven_and_resolved")] == [5, 4, 2]

    again = ["--tasks", tmp_path / "tasks.jsonl", "--predictions", tmp_path / "out/predictions.2.jsonl"]
    assert "50.0%" in ctxagent("eval", "swebench", *again, "--out", tmp_path / "regraded").stdout
    compared = ctxagent("eval", "compare", tmp_path / "out", tmp_path / "regraded")
    assert "+0.0 points" in compared.stdout and "No difference is shown" in compared.stdout


def test_a_failing_server_is_retried_and_is_never_counted_unresolved(repo, tmp_path):
    options = ["--set", "model.retries=0", "--base-url"]
    with ModelServer(itertools.chain(WHOLE_FIX[:2], itertools.repeat(failure(500, "Down")))) as server:
        summary = evaluate(tmp_path, [task(repo)], *options, server.url, code=3)
    assert (summary["error_ids"], summary["unresolved_ids"], summary["resolve_rate"]) == (["calc-1"], [], None)
    with ModelServer([failure(500, "Not yet"), *WHOLE_FIX[2:]]) as server:
        assert evaluate(tmp_path, [task(repo)], *options, server.url)["resolved_ids"] == ["calc-1"]
        assert (
            "another `agent.evidence`"
            in evaluate(tmp_path, [task(repo)], *options, server.url, "--evidence", "off", code=2)["error"]
        )
    assert len(server.completions) == 3


def test_a_killed_batch_leaves_no_process_and_resumes_without_repeating_work(repo, tmp_path):
    rows, marker = [task(repo, "first"), task(repo, "second")], "1000.4242"
    with ModelServer([*WHOLE_FIX, *WHOLE_FIX[:2], bash(f"sleep {marker}"), *WHOLE_FIX[2:]]) as server:
        options = ["--base-url", server.url, "--workers", "1"]
        files = ["--tasks", save_rows(tmp_path / "tasks.jsonl", rows), "--out", tmp_path / "out"]
        with subprocess.Popen([CTXAGENT, "eval", "swebench", *files, *options]) as running:
            try:
                wait_until(lambda: processes_with(marker))
            finally:
                running.kill()
        wait_until(lambda: not processes_with(marker))
        assert evaluate(tmp_path, rows, *options)["resolved_ids"] == ["first", "second"]
    assert len(server.completions) == 9


def test_each_kind_of_bad_row_has_its_own_status_and_the_rest_run(repo, tmp_path):
    rows = [
        task(repo),
        task(repo),
        "{not json",
        task(repo, "no-tests", FAIL_TO_PASS=7),
        task(repo, "no-parser", log_parser="parse_log_mine"),
        task(tmp_path / "gone", "no-folder"),
        task(repo, "bad-test-patch", test_patch=diff({"calc.py": "b\n"}, {"calc.py": "a\n"})),
        task(repo, "needs-image", image="python:3.12"),
    ]
    summary = evaluate(tmp_path, rows, "--predictions", "gold", "--filter", "*", "--instance", "typo", code=3)
    assert summary["resolved_ids"] == ["calc-1"] and summary["unresolved_ids"] == []
    problems = {problem["instance_id"].split("/")[-1]: problem for problem in summary["problems"]}
    assert {name: problem["status"] for name, problem in problems.items()} == {
        "calc-1": "duplicate_id",
        **dict.fromkeys(["tasks.jsonl, line 3", "no-tests", "no-parser", "no-folder", "bad-test-patch"], "malformed"),
        "needs-image": "image_missing",
        "typo": "unknown_instance",
    }
    assert "tasks.jsonl, line 4: `FAIL_TO_PASS`" in problems["no-tests"]["detail"]


def test_a_changed_prediction_is_graded_again(repo, tmp_path):
    rows = [task(repo), task(repo, "unanswered")]
    assert evaluate(tmp_path, rows, patches={"calc-1": None})["statuses"] == {"calc-1": "empty_patch"}
    summary = evaluate(tmp_path, rows, patches={"calc-1": diff({"calc.py": FIXED})})
    assert (summary["resolved_ids"], summary["incomplete_ids"]) == (["calc-1"], ["unanswered"])


def test_mini_swe_agent_runs_in_the_same_sandbox(repo, tmp_path):
    script = [
        bash("sed -i 's/a - b/a + b/' calc.py; pwd"),
        bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff"),
    ]
    with ModelServer(by_turn(script)) as server:
        summary = evaluate(tmp_path, [task(repo)], "--harness", "mini", "--base-url", server.url)
    assert (summary["resolved_ids"], summary["agent"]["usage"]["prompt_tokens"]) == (["calc-1"], 200)
    stored = json.loads((tmp_path / "out/attempts/calc-1/1/mini.traj.json").read_text())
    assert "/testbed" in stored["messages"][3]["content"]


def test_prepare_builds_ahead_within_a_budget(repo, tmp_path):
    tasks = save_rows(tmp_path / "tasks.jsonl", [task(repo), task(repo, "broken", setup="false")])
    prepared = json.loads(ctxagent("tasks", "prepare", "--tasks", tasks, "--json").stdout)
    assert (prepared["ready"], list(prepared["failed"])) == (["calc-1"], ["broken"])
    tight = json.loads(ctxagent("tasks", "prepare", "--tasks", tasks, "--disk-gb", "0.001", "--json").stdout)
    assert (tight["ready"], tight["over_budget"]) == ([], ["calc-1", "broken"])
