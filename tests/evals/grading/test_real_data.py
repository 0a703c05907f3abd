"""Real records, logs and patches. Each test is skipped where the data is absent."""

import json

import pytest

from ctxagent.agent.proof.paths import is_test_machinery
from ctxagent.common.diffs import touched_paths
from ctxagent.evals.grading import official
from ctxagent.evals.tasks.loading import TaskSet
from support import offline
from support.tasks import evaluate, save_rows

pytestmark = pytest.mark.skipif(not offline.rows("offline.jsonl"), reason=f"no SWE-bench data in {offline.DATA}")


@pytest.fixture(scope="module")
def verified():
    return {
        task.instance_id: task
        for task in TaskSet(str(offline.DATA / "verified.jsonl"), parsers=official.parser_names())
    }


def test_all_records_load_and_no_gold_patch_looks_like_machinery(verified):
    assert len(verified) == 500
    machinery = [
        p
        for t in verified.values()
        for p in touched_paths(t.patch)
        if is_test_machinery(p, {"src/_pytest", "src/pytest"})
    ]
    assert set(machinery) <= {"setup.cfg"}  # A file that the gold patch touches is exempt in any case.


def test_rows_with_the_old_columns_get_the_same_image_and_parser(verified, tmp_path):
    new = ("image", "eval_script", "log_parser", "eval_type")
    old = [{key: value for key, value in row.items() if key not in new} for row in offline.rows("verified.jsonl")]
    completed = list(TaskSet(str(save_rows(tmp_path / "old.jsonl", old))))
    assert [(task.image, task.log_parser) for task in completed] == [(t.image, t.log_parser) for t in verified.values()]
    for task in completed:
        official_command = verified[task.instance_id].eval_script.split("Test Output'\n")[1].split("\n")[0]
        assert official_command.split()[-1] == task.test_cmd.split()[-1] or not task.test_cmd.endswith(".py")


def test_official_logs_get_their_official_verdicts(verified):
    folders = [folder for folder in (offline.DATA / "logs").iterdir() if folder.is_dir()]
    ours = {f.name: official.report_of_log(verified[f.name], f / "test_output.txt")["resolved"] for f in folders}
    theirs = {f.name: json.loads((f / "report.json").read_text())[f.name]["resolved"] for f in folders}
    assert ours == theirs and (len(ours), sum(ours.values())) == (40, 26)


@pytest.mark.full
def test_gold_resolves_every_offline_task_and_an_empty_patch_none(tmp_path):
    tasks = offline.rows("offline.jsonl")
    names = sorted(task["instance_id"] for task in tasks)
    assert evaluate(tmp_path, tasks, "--predictions", "gold")["statuses"] == dict.fromkeys(names, "resolved")
    (tmp_path / "empty").mkdir()
    assert evaluate(tmp_path / "empty", tasks, patches=dict.fromkeys(names, ""))["unresolved_ids"] == names


@pytest.mark.full
def test_replays_earn_their_recorded_verdicts(tmp_path):
    replays = offline.rows("replays.jsonl")
    summary = evaluate(tmp_path, offline.rows("offline.jsonl"), patches={r["instance_id"]: r["patch"] for r in replays})
    assert summary["statuses"] == {r["instance_id"]: "resolved" if r["resolved"] else "unresolved" for r in replays}
