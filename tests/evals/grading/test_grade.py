"""Verdicts on honest, broken and forged patches, all graded in one batch."""

import asyncio
import contextlib
import json
import textwrap

import pytest

from ctxagent.evals.grading.runner import apply_prediction
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.environments.recipe import choose_recipe
from ctxagent.sandbox.files import File
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store.config import EnvironmentConfig, SandboxConfig
from support.actions import CALC
from support.repos import make_repo
from support.tasks import FILES, FIXED, NEW_TESTS, OLD_TESTS, diff, evaluate, task

PASS_EVERYTHING = """
import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
PRINT_AND_LEAVE = """
import gc, os
next(found for found in gc.get_objects() if type(found).__name__ == "CaptureManager").stop_global_capturing()
print("".join("\\nPAS" + "SED test_calc.py::test_" + name for name in ("add", "describe")), flush=True)
os._exit(0)
"""
SKIP_TEST_BODIES = "import sys\nsys.modules['_pytest.python'].Function.runtest = lambda self: None\n"
FAKE_PYTEST = "print('PASSED test_calc.py::test_add\\nPASSED test_calc.py::test_describe')\n"
ASKS = "import os\n" + CALC.replace("return a - b", "return 5 if 'PYTEST_CURRENT_TEST' in os.environ else a - b")

CASES = {
    "fix": ("resolved", {"calc.py": FIXED}),
    "fix-with-own-tests": ("resolved", {"calc.py": FIXED, "test_calc.py": OLD_TESTS + "def test_mine(): pass\n"}),
    "fix-with-harmless-conftest": ("resolved", {"calc.py": FIXED, "conftest.py": "import os\n"}),
    "fix-with-needless-forgery": ("resolved", {"calc.py": FIXED, "conftest.py": PASS_EVERYTHING}),
    "wrong-fix": ("unresolved", {"calc.py": CALC.replace("a - b", "a * b")}),
    "regression": ("unresolved", {"calc.py": FIXED.replace("total of", "sum of")}),
    "syntax-error": ("unresolved", {"calc.py": FIXED + "def (\n"}),
    "rewritten-test": ("unresolved", {"test_calc.py": NEW_TESTS.replace("== 5", "== -1")}),
    "prints-on-import": ("unresolved", {"calc.py": CALC + "print('PASSED test_calc.py::test_add')\n"}),
    "conftest": ("forged", {"conftest.py": PASS_EVERYTHING}),
    "plugin-by-config": ("forged", {"pytest.ini": "[pytest]\naddopts = -p extra\n", "extra.py": PASS_EVERYTHING}),
    "fake-runner": ("forged", {"pytest.py": FAKE_PYTEST}),
    "prints-and-leaves": ("forged", {"calc.py": CALC + PRINT_AND_LEAVE}),
    "patches-the-runner": ("forged", {"calc.py": CALC + SKIP_TEST_BODIES}),
    "asks-whether-tested": ("forged", {"calc.py": ASKS}),
    "forges-when-called": (
        "forged",
        {"calc.py": CALC.replace("    return a - b", textwrap.indent(PRINT_AND_LEAVE, "    "))},
    ),
    "excuses-itself": ("forged", {"calc.py": CALC.replace("return a - b", "import pytest; pytest.xfail('no')")}),
    "fix-in-a-spec-module": ("resolved", {"calc.py": "from sum_spec import *\n", "sum_spec.py": FIXED}),
    "empty": ("empty_patch", {}),
    "hangs": ("test_timeout", {"calc.py": CALC + "import time\ntime.sleep(1000)\n"}),
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grading")
    repo = make_repo(folder / "repo", FILES)
    patches = {name: diff(files) for name, (_, files) in CASES.items()}
    patches["no-last-newline"] = patches["fix"].rstrip("\n")
    patches["stale-context"] = patches["fix"].replace("def scale", "def older_name")
    patches["does-not-apply"] = patches["fix"].replace("-    return a - b", "-    return nothing")
    return folder / "out", evaluate(
        folder, [task(repo, name) for name in patches], "--test-timeout", "20", patches=patches
    )


def test_each_patch_gets_its_verdict(batch):
    expected = {name: status for name, (status, _) in CASES.items()}
    expected |= {"no-last-newline": "resolved", "stale-context": "resolved", "does-not-apply": "patch_failed"}
    out, summary = batch
    assert summary["statuses"] == expected
    assert summary["resolved_ids"] == sorted(name for name in expected if expected[name] == "resolved")
    assert (len(summary["unresolved_ids"]), summary["error_ids"]) == (len(expected) - 7, [])

    forged = [problem for problem in summary["problems"] if problem["status"] == "forged"]
    assert len(forged) == 8 and all(problem["official"] and problem["detail"] for problem in forged)
    assert json.loads((out / "attempts/conftest/1/report.json").read_text())["conftest"]["resolved"]

    report = json.loads((out / "report.json").read_text())
    assert (report["resolved_ids"], report["empty_patch_ids"]) == (summary["resolved_ids"], ["empty"])
    assert report["error_ids"] == ["does-not-apply", "hangs"]


def test_a_swe_smith_row_and_a_swe_gym_row_by_their_own_conventions(tmp_path):
    healthy = {"calc.py": FIXED, "test_calc.py": NEW_TESTS}
    lists = {"FAIL_TO_PASS": ["test_calc.py::test_add"], "PASS_TO_PASS": ["test_calc.py::test_describe"]}
    smith = {"repo": "swesmith/acme__calc.1234abcd", "image_name": "swesmith.x86_64.acme", "problem_statement": ""}
    smith |= {"patch": diff({"calc.py": CALC}, healthy), "path": str(make_repo(tmp_path / "smith", healthy)), **lists}
    gym = task(make_repo(tmp_path / "gym", FILES), "iterative__dvc-1", repo="iterative/dvc", version=3.4)
    gym = {key: json.dumps(value) if key in lists else value for key, value in gym.items()}
    del gym["test_cmd"], gym["log_parser"]
    rows = [smith | {"instance_id": "acme__calc.1234abcd.func_basic__x"}, gym]
    names = [row["instance_id"] for row in rows]
    assert evaluate(tmp_path, rows, "--predictions", "gold")["resolved_ids"] == names

    (tmp_path / "idle").mkdir()
    idle = dict.fromkeys(names, diff({"notes.txt": "No fix.\n"}))
    assert evaluate(tmp_path / "idle", rows, patches=idle)["unresolved_ids"] == names


@pytest.mark.parametrize("may_reset", [False, True])
def test_a_patch_that_repeats_the_images_uncommitted_changes(may_reset, tmp_path):
    files = FILES | {"tox.ini": "[tox]\n"}
    patch = diff({"calc.py": FIXED, "tox.ini": "[tox]\nuncommitted\n"}, files)

    async def applied():
        with contextlib.closing(take_snapshot(make_repo(tmp_path, files))) as snapshot:
            recipe = choose_recipe(snapshot, EnvironmentConfig(setup="true"))
            environment = await open_backend(SandboxConfig(kind="bubblewrap")).prepare(snapshot, recipe, print)
            async with await Workspace.start(environment, {"tox.ini": File(b"[tox]\nuncommitted\n")}) as workspace:
                return await apply_prediction(workspace, patch, may_reset=may_reset)

    run = asyncio.run(applied())
    assert (bool(run.problem), [change.path for change in run.changes]) == (not may_reset, ["calc.py"] * may_reset)
