"""When a batch keeps a stored grade, and what a second command leaves in its folder."""

import json

import pytest

from support.actions import CALC
from support.repos import make_repo, write_files
from support.tasks import FILES, FIXED, diff, evaluate, task

GOLD = ("--predictions", "gold")


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "repo", FILES)


def test_a_task_whose_tests_pass_without_a_patch_is_malformed(tmp_path):
    repo = make_repo(tmp_path / "repo", FILES | {"calc.py": FIXED})
    summary = evaluate(tmp_path, [task(repo, patch="")], patches={"calc-1": diff({"README.md": "Words.\n"})})
    assert (summary["statuses"], summary["resolved_ids"]) == ({"calc-1": "malformed"}, [])
    assert "passes without a patch" in summary["problems"][0]["detail"]


def test_a_kill_at_the_memory_limit_is_named_and_more_memory_grades_again(repo, tmp_path):
    hungry = "python -c 'import time; kept = b\"x\" * (300 << 20); time.sleep(1)'; python -m pytest -rA"
    rows = [task(repo, test_cmd=hungry)]
    (problem,) = evaluate(tmp_path, rows, *GOLD, "--set", "sandbox.memory_mb=128")["problems"]
    assert problem["status"] == "unresolved" and "`sandbox.memory_mb` = 128" in problem["detail"]
    assert evaluate(tmp_path, rows, *GOLD)["resolved_ids"] == ["calc-1"]


def test_a_changed_tree_is_graded_again(repo, tmp_path):
    assert evaluate(tmp_path, [task(repo)], *GOLD)["resolved_ids"] == ["calc-1"]
    write_files(repo, {"calc.py": CALC.replace("total of", "sum of")})
    assert evaluate(tmp_path, [task(repo)], *GOLD)["unresolved_ids"] == ["calc-1"]


@pytest.mark.full
def test_a_grade_is_kept_only_while_the_patch_the_settings_and_the_grader_are_the_same(repo, tmp_path):
    folder = tmp_path / "out/attempts/calc-1/1"

    def grades_again(*options):
        (folder / "test_output.txt").write_text("graded before")
        assert evaluate(tmp_path, [task(repo)], *GOLD, *options)["resolved_ids"] == ["calc-1"]
        return (folder / "test_output.txt").read_text() != "graded before"

    evaluate(tmp_path, [task(repo)], *GOLD)
    assert not grades_again()
    (folder / "patch.diff").write_text(diff({"notes.txt": "No fix.\n"}))
    assert grades_again()
    stored = json.loads((folder / "outcome.json").read_text())
    earlier = {name: value for name, value in stored.items() if name not in ("graded_on", "image_id", "limit")}
    (folder / "outcome.json").write_text(json.dumps(earlier | {"grading": "timeout=1800 network=True"}))
    assert grades_again()
    assert grades_again("--test-timeout", "99")


def test_one_instance_again_keeps_the_others_in_every_file(repo, tmp_path):
    rows = [task(repo, "a"), task(repo, "b"), task(repo, "unanswered"), task(repo, "bad", FAIL_TO_PASS=7)]
    patches = {"a": "", "b": diff({"notes.txt": "No fix.\n"})}
    first = evaluate(tmp_path, rows, patches=patches)
    files = {name: (tmp_path / "out" / name).read_text() for name in ("predictions.jsonl", "report.json")}
    assert evaluate(tmp_path, rows, "--instance", "a", patches=patches) == first
    assert {name: (tmp_path / "out" / name).read_text() for name in files} == files
    assert len(files["predictions.jsonl"].splitlines()) == 2
    assert evaluate(tmp_path, rows, "--instance", "a", "--test-timeout", "99", patches=patches)["stale_ids"] == ["b"]
