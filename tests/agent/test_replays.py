"""Real runs of a strong model, replayed command by command."""

import shutil

import pytest

from support import offline
from support.actions import bash
from support.repos import git, read_tree

REPLAYS = offline.rows("replays.jsonl")

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not REPLAYS, reason=f"no replays in {offline.DATA}"),
    pytest.mark.parametrize("replay", REPLAYS, ids=lambda replay: replay["instance_id"]),
]


def replayed(run, replay, evidence):
    task = offline.task(replay["instance_id"])
    tree = offline.source_tree(task["sdist"], task["sdist_sha256"])
    solved = run(
        *map(bash, replay["commands"]),
        repo=tree,
        issue=task["problem_statement"],
        environment=offline.environment(task),
        agent={"evidence": evidence},
        checks={"budget": 0},
    )
    assert solved.result.stop_reason == "submitted", solved.result.error
    return tree, solved


def patched(tree, patch, folder):
    shutil.copytree(tree, folder, symlinks=True)
    git(folder, "apply", "--allow-empty", stdin=patch)
    files = read_tree(folder)
    shutil.rmtree(folder)
    return {path: files.get(path) for path in read_tree(tree)}


def test_a_replay_leaves_the_recorded_changes(run, replay, tmp_path):
    tree, solved = replayed(run, replay, "off")
    expected = patched(tree, replay["patch"].encode(), tmp_path / "expected")
    actual = patched(tree, solved.result.patch, tmp_path / "actual")
    assert [path for path in expected if actual[path] != expected[path]] == []


def test_the_gate_sees_each_command_that_changes_the_project(run, replay):
    tree, solved = replayed(run, replay, "warn")
    changing = [
        step.number - 1
        for step in solved.trajectory.steps
        if any((tree / change.path).is_file() for change in step.replies[0].changes if change.path[0] != "/")
    ]
    assert changing == replay["changing"]
