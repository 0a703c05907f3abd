import json
import tarfile
from contextlib import closing

import pytest

from ctxagent.evals.tasks.loading import Selection, TaskSet
from ctxagent.evals.tasks.trees import agent_snapshot, source_snapshot
from ctxagent.store import InputError
from ctxagent.store.task import Task
from support.actions import CALC
from support.repos import git_in, make_repo, write_files
from support.tasks import FILES, FIXED, diff, save_rows, task


@pytest.fixture
def rows():
    return [task("repo", name, python="3.11") for name in ("a-1", "a-2", "b-1")]


def test_every_way_to_save_tasks_reads_the_same(rows, tmp_path):
    import pyarrow
    import pyarrow.parquet

    lines = "".join(json.dumps(row) + "\n" for row in rows)
    saved = {
        "windows.jsonl": ("\n" + lines).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        "powershell.jsonl": lines.encode("utf-16"),
        "list.json": json.dumps(rows, indent=2),
        "one-line.json": json.dumps(rows),
        "by-id.json": json.dumps({row["instance_id"]: row for row in rows}, indent=1),
    }
    write_files(tmp_path, saved | {"repo/a.py": ""})
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([row | {"image": None} for row in rows]), tmp_path / "t.parquet"
    )
    expected = list(TaskSet(str(save_rows(tmp_path / "clean.jsonl", rows))))
    assert [task.path for task in expected] == [str(tmp_path / "repo")] * 3
    for name in [*saved, "t.parquet"]:
        assert list(TaskSet(str(tmp_path / name))) == expected, name


def test_selection(rows, tmp_path):
    def chosen(**selection):
        return TaskSet(str(save_rows(tmp_path / "t.jsonl", rows)), Selection(**selection)).check()[0]

    assert chosen(patterns=["a-*"]) == chosen(limit=2) == ["a-1", "a-2"]
    assert chosen(instances=["b-1"]) == ["b-1"]
    with pytest.raises(InputError, match="There is no file"):
        TaskSet("data/tasks.jsonl").check()


def test_a_task_file_inside_its_own_tree_is_hidden(tmp_path):
    (inside,) = TaskSet(str(save_rows(tmp_path / "tasks.jsonl", [task(".")])))
    assert inside.hidden_files == ["tasks.jsonl"]


def test_an_id_cannot_leave_the_batchs_folder(tmp_path):
    ids, (problem,) = TaskSet(str(save_rows(tmp_path / "t.jsonl", [task("repo", "../x")]))).check()
    assert (ids, problem.status) == ([], "malformed")


def test_an_sdist_is_checked_against_its_digest(tmp_path):
    with tarfile.open(tmp_path / "calc-1.tar.gz", "w:gz") as archive:
        archive.add(write_files(tmp_path / "calc-1", FILES), "calc-1")
    fields = task(None) | {"path": None, "sdist": str(tmp_path / "calc-1.tar.gz")}
    with closing(source_snapshot(Task(**fields))) as snapshot:
        assert snapshot.paths == sorted(FILES)
    with pytest.raises(InputError, match="sdist_sha256"):
        source_snapshot(Task(**fields, sdist_sha256="0" * 64))


def test_a_planted_bug_leaves_no_trace_of_the_unbroken_code(tmp_path):
    healthy = FILES | {"calc.py": FIXED}
    planted = Task(
        **task(make_repo(tmp_path, healthy), bug_patch=diff({"calc.py": CALC}, healthy), hidden_files=["test_calc.py"])
    )
    with closing(source_snapshot(planted)) as source, closing(agent_snapshot(planted, source)) as snapshot:
        objects = git_in(snapshot, "cat-file", "--batch-all-objects", "--batch")
        assert (snapshot.paths, "a - b" in objects, "a + b" in objects) == (["calc.py"], True, False)
        assert (snapshot.root / "calc.py").stat().st_mtime < (tmp_path / "calc.py").stat().st_mtime
