"""Small training data, and the command."""

import json

from support.command import ctxagent
from support.repos import make_repo
from support.tasks import FILES, save_rows, task

PAIR = {"query": "Why is add wrong?", "answer": "a + b", "supporting": "return a - b", "near_miss": "return label"}
QUICK = ["--preset", "smoke", "--set", "model.max_reply_tokens=12", "--set", "agent.max_steps=2"]


def write_data(folder, tasks=({},), pairs=({},)):
    """Each task and pair is given by how it differs from a sound one."""
    repo = make_repo(folder / "repo", FILES)
    task_file = save_rows(
        folder / "tasks.jsonl", [task(repo, **{"name": f"calc-{n}", **t}) for n, t in enumerate(tasks)]
    )
    return {"tasks": [str(task_file)], "pairs": [str(save_rows(folder / "pairs.jsonl", [PAIR | p for p in pairs]))]}


def options(model, folder, data):
    return [*QUICK, "--model", model, "--tasks", *data["tasks"], "--pairs", *data["pairs"], "--out", folder / "out"]


def train(*arguments, code=0):
    done = ctxagent("train", *arguments, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)
