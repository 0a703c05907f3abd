"""A wrong environment is found before the model is asked."""

import json
import shutil

import pytest

from support.actions import bash
from support.command import ctxagent
from support.repos import make_repo, write_files

LACKING = {"test_a.py": "import absent_library\ndef test_it(): pass"}
ONE_STEP = {"agent": {"max_steps": 1}}


def test_a_missing_package_stops_the_run_and_says_how_to_go_on(run, tmp_path):
    repo = make_repo(tmp_path / "lacking", LACKING)
    stopped = run(bash("true"), repo=repo, **ONE_STEP)
    assert (stopped.result.exit_code, stopped.trajectory.steps) == (2, [])
    assert all(words in stopped.result.error for words in ("lacks absent_library", "--setup", "environment.check=warn"))
    for going_on in ({"environment": {"check": "warn"}}, {"issue": "Do without absent_library."}):
        solved = run(bash("true"), repo=repo, **ONE_STEP, **going_on)
        assert "lacks absent_library" in solved.notices and solved.trajectory.steps
        assert "Collecting" not in solved.notices


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"calc.py": "import jsno", "test_a.py": "import calc"}, "lacks jsno"),
        (LACKING | {"test_b.py": "def test_it(): pass"}, "Some tests cannot run"),
        ({"test_a.py": "def broken(:\nimport anything"}, "The issue's bug may be the cause"),
        ({"pom.xml": "<project/>"}, "--setup 'mvn dependency:go-offline'"),
        ({"a.sh": "", "ctxagent.toml": "checks.required = ['absent-linter .']"}, "lacks absent-linter"),
    ],
)
def test_what_may_not_be_the_environments_fault_is_a_warning(run, tmp_path, files, said):
    solved = run(bash("true"), repo=make_repo(tmp_path / "project", files), **ONE_STEP)
    assert said in solved.notices and solved.trajectory.steps


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_a_package_that_a_node_test_imports_is_missed(run, tmp_path):
    files = {"package.json": '{"scripts": {"test": "node --test"}}', "a.test.js": "require('fs'); require('left-out')"}
    assert "lacks left-out" in run(bash("true"), repo=make_repo(tmp_path / "project", files), **ONE_STEP).result.error


def test_a_good_result_is_kept_when_the_tree_changes(run, tmp_path):
    repo = make_repo(tmp_path / "project", {"a.sh": "", "ctxagent.toml": "checks.test = 'bash a.sh'"})
    assert "Collecting" in run(bash("true"), repo=repo, **ONE_STEP).notices
    notices = run(bash("true"), repo=write_files(repo, {"a.sh": "true"}), **ONE_STEP).notices
    assert "Collecting" not in notices and "Warning" not in notices


def test_doctor_builds_a_repositorys_environment_and_names_what_is_missing(tmp_path):
    done = ctxagent("doctor", str(make_repo(tmp_path / "lacking", LACKING)), "--model", "manual", "--json")
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, checks["detected"]["detail"], checks["tests"]["detail"]) == (
        3,
        "Python (plain files).",
        "pytest",
    )
    assert not checks["collection"]["ok"] and "lacks absent_library" in checks["collection"]["detail"]
