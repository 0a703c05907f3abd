"""A batch's headline, and its export for the leaderboard."""

import json

import yaml

from support.actions import WHOLE_FIX
from support.command import ctxagent
from support.repos import make_repo, read_tree
from support.servers import ModelServer, by_turn
from support.tasks import FILES, save_rows, task


def test_tasks_that_were_not_graded_count_in_the_headline_and_in_the_submission(tmp_path):
    repo, batch, out = make_repo(tmp_path / "repo", FILES), tmp_path / "batch", tmp_path / "submission"
    tasks = save_rows(tmp_path / "tasks.jsonl", [task(repo), task(repo, "lost", image="nowhere")])
    with ModelServer(by_turn(WHOLE_FIX)) as server:
        printed = ctxagent("eval", "swebench", "--tasks", tasks, "--base-url", server.url, "--out", batch).stdout
    assert "50.0%" in next(line for line in printed.splitlines() if line.startswith("Resolved"))

    export = ["export", batch, "--format", "leaderboard", "--out", out]
    done = ctxagent(*export)
    assert "1 of 2 tasks resolved" in done.stdout and "lost: it was not graded" in done.stderr
    logs = {f"logs/calc-1/{name}" for name in ("patch.diff", "report.json", "test_output.txt")}
    assert set(read_tree(out)) == {"README.md", "metadata.yaml", "all_preds.jsonl", "trajs/calc-1.json", *logs}
    assert (out / "all_preds.jsonl").read_text() == (batch / "predictions.jsonl").read_text()
    assert json.loads((out / "logs/calc-1/report.json").read_text())["calc-1"]["resolved"]
    assert yaml.safe_load((out / "metadata.yaml").read_text())["tags"]["model"] == ["scripted"]
    assert "not an empty folder" in ctxagent(*export).stderr
