"""`tasks make`, with real sandboxes and git. Python projects reach the package index."""

import asyncio
import contextlib
import json
import re
import signal
import subprocess

import pytest

from ctxagent.common.events import ignore
from ctxagent.evals.tasks.making.make import make_tasks
from ctxagent.evals.tasks.making.search import MIX, MakeOptions
from ctxagent.evals.tasks.trees import agent_snapshot, source_snapshot
from ctxagent.sandbox.backends import open_backend
from ctxagent.sandbox.environments.recipe import choose_recipe
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.sandbox.workspace import Workspace
from ctxagent.store import InputError, load_config
from ctxagent.store.task import Task
from support.command import CTXAGENT, ctxagent, wait_until
from support.repos import git, make_repo, read_tree, write_files
from support.servers import ModelServer

SHAPES = """\
def area(width, height):
    return width * height


def untested(a):
    return a + 1
"""
PROJECT = {
    "shapes.py": SHAPES,
    "tests/test_it's $HOME.py": "from shapes import area\n\n\ndef test_area():\n    assert area(2, 3) == 6\n",
    "tests/test_more.py": """\
import pytest
from shapes import area


@pytest.mark.parametrize("side", [0, 5])
def test_square(side):
    assert area(side, side + 1) == side**2 + side


def test_broken():
    assert area(1, 1) == 7
""",
}
# A runner that is not Python, and needs nothing installed.
RUNNER = """\
. ./lib.sh
{ echo '<testsuite>'
  for file in tests/*.sh; do
    said=$(. "$file") && problem= || problem="<failure>$said</failure>"
    echo "<testcase classname='shell' name='$file'>$problem</testcase>"
  done
  echo '</testsuite>'; } > /tmp/junit.xml
"""


def make(repo, out, settings=None, listener=ignore, **wanted):
    options = MakeOptions(**{"jobs": 1} | wanted)
    made = asyncio.run(make_tasks(repo, out, options, load_config(overrides=settings), listener))
    return made, read(out)


def read(out):
    return [Task.model_validate_json(line) for line in out.read_text().splitlines()] if out.exists() else []


def commit(repo, files):
    write_files(repo, files)
    git(repo, "add", "--all")
    git(repo, "commit", "--quiet", "--message=Change")


def resolved(tasks, predictions, out):
    done = ctxagent("eval", "swebench", "--tasks", tasks, "--predictions", predictions, "--out", out, "--json")
    return set(json.loads(done.stdout)["resolved_ids"])


@pytest.fixture
def shell_repo(tmp_path):
    files = {"package.json": "{}", "run.sh": RUNNER, "lib.sh": "double() { echo $(($1 + 2)); }\n"}
    repo = make_repo(tmp_path / "shell", files | {"tests/two.sh": '[ "$(double 2)" = 4 ]'})
    check = 'echo "double 5 gave $(double 5)"; [ "$(double 5)" = 10 ]'
    commit(repo, {"lib.sh": "double() { echo $(($1 * 2)); }\n", "tests/five.sh": check, "NEWS.md": "Fixed."})
    commit(repo, {"lib.sh": "double() { echo $((2 * $1)); }\n", "tests/six.sh": '[ "$(double 6)" = 12 ]'})
    return repo


@pytest.mark.full
def test_a_folder_without_git_gives_tasks_until_it_is_used_up(tmp_path):
    folder, out = write_files(tmp_path / "my $(shapes)", PROJECT), tmp_path / "tasks.jsonl"
    before = read_tree(folder)
    first = ctxagent("tasks", "make", folder, "--out", out, "--count", 1, "--json")
    assert (first.returncode, json.loads(first.stdout)["status"]) == (0, "done")
    again = ctxagent("tasks", "make", folder, "--out", out, "--seed", 1)
    assert again.returncode == 0 and "is used up" in again.stdout
    assert read_tree(folder) == before

    tasks = read(out)
    assert len(tasks) == len({task.instance_id for task in tasks}) == len({task.bug_patch for task in tasks}) == 4
    for task in tasks:
        assert task.origin.function == "shapes.py::area"
        assert "width * height" not in task.problem_statement and "area" not in task.problem_statement
        assert "+    return width * height" in task.patch
        assert not any("test_broken" in name for name in task.FAIL_TO_PASS + task.PASS_TO_PASS)
        assert len(task.hidden_files) == 1 and task.hidden_files[0] not in task.problem_statement
        assert task.python and any(pin.startswith("pytest==") for pin in task.pip)
    folder.rename(tmp_path / "gone")
    assert resolved(out, "gold", tmp_path / "graded") == {task.instance_id for task in tasks}


def test_any_junit_runner_gives_tasks_from_history(shell_repo, tmp_path):
    out = tmp_path / "tasks.jsonl"
    made, [task] = make(f"file://{shell_repo}", out, test_cmd="bash run.sh")
    assert (made.status, made.rejected) == ("used_up", {"no test fails before the commit": 1})
    assert task.base_commit == git(shell_repo, "rev-parse", "HEAD~2").strip()
    assert (task.FAIL_TO_PASS, task.PASS_TO_PASS) == (["shell::tests/five.sh"], ["shell::tests/two.sh"])
    assert "double 5 gave 7" in task.problem_statement
    assert "tests/five.sh" in task.test_patch and "tests/five.sh" not in task.patch
    assert resolved(out, "gold", tmp_path / "graded") == {task.instance_id}
    again, _ = make(f"file://{shell_repo}", out, test_cmd="bash run.sh")
    assert (again.made, again.rejected) == (0, {})


@pytest.mark.parametrize(
    ("text", "is_used"),
    [
        ("double 5 gives 7, where I expected to get 10.", True),
        ("double 5 gives 7, where I expected to get 10. Use double() { echo $(($1 * 2)); }", False),
        ("Doubling a number gives me a result that is too small.", False),
    ],
)
def test_a_model_writes_the_issue_with_its_input_and_without_the_fix(shell_repo, tmp_path, text, is_used):
    with ModelServer([text]) as server:
        settings = {"model": {"base_url": server.url}}
        _, [task] = make(shell_repo, tmp_path / "out", settings, test_cmd="bash run.sh", model_writes_issues=True)
    assert (task.problem_statement == text) == is_used
    assert "* 2" not in task.problem_statement + json.dumps(server.completions)


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ({}, "not a Python project.*--test-cmd"),
        ({"test_cmd": "echo nothing"}, "(?s)reported no tests.*junit.xml.*nothing"),
        ({"test_cmd": "sleep 60", "test_timeout": 0.2}, "ran past.*--test-timeout"),
        ({"test_cmd": "bash run.sh", "kind": "procedural"}, "need pytest"),
        ({"test_cmd": "bash run.sh", "model_writes_issues": True}, "Add --base-url"),
    ],
)
def test_what_cannot_work_is_explained(shell_repo, tmp_path, wanted, said):
    with pytest.raises(InputError, match=said):
        make(shell_repo, tmp_path / "out", **wanted)
    assert not (tmp_path / "out").exists()


@pytest.mark.full
def test_python_history_and_ids_that_outlive_commits(tmp_path):
    repo = make_repo(tmp_path / "repo", {"shapes.py": SHAPES.replace("*", "+"), "tests/test_old.py": ""})
    commit(repo, PROJECT)
    write_files(repo, {"shapes.py": "not committed"})
    _, first = make(repo, tmp_path / "first")
    [fix] = [task for task in first if task.origin.kind == "history"]
    assert "a function of `shapes`" in fix.problem_statement and fix.origin.function == "shapes.py::area"
    assert len({task.origin.split for task in first}) == 1
    commit(repo, {"shapes.py": "import os\n\n\n" + SHAPES})
    _, second = make(repo, tmp_path / "second", seed=5, jobs=2)
    assert {task.instance_id for task in first} == {task.instance_id for task in second}


@pytest.mark.full
def test_every_kind_is_made_and_resolved_and_hidden_tests_are_out_of_sight(tmp_path):
    prices = "def scale(price, rate):\n    extra = price * rate\n    total = price + extra\n    return round(total)\n"
    cart = "from prices import scale\n\n\ndef total(prices):\n    return sum(scale(each, 0.5) for each in prices)\n"
    tests = "from cart import total\n\n\ndef test_some():\n    assert total([10, 20]) == 45\n"
    words = {"words.py": "def parse(text):\n    return text.split()\n"}
    repo = make_repo(tmp_path / "repo", {"prices.py": prices, "cart.py": cart.replace("0.5", "0.25"), **words})
    commit(repo, {"cart.py": cart, "test_cart.py": tests})
    check = "from words import parse\n\n\ndef test_it():\n    assert parse('Ab Cd') == ['ab', 'cd']\n"
    commit(repo, {"words.py": words["words.py"].replace("text.", "text.lower()."), "test_words.py": check})
    made, tasks = make(
        repo, out := tmp_path / "tasks.jsonl", count=7, per_function=1, mix=dict.fromkeys(MIX, 1) | {"history": 0.5}
    )
    assert set(made.kinds) == set(MIX) and tasks[0].origin.kind == "history"
    assert resolved(out, "gold", tmp_path / "graded") == {task.instance_id for task in tasks}
    hidden = next(task for task in tasks if task.origin.kind == "hidden")
    assert "total([10, 20])" in hidden.problem_statement and "scale" not in hidden.problem_statement
    with (
        contextlib.closing(source_snapshot(hidden)) as source,
        contextlib.closing(agent_snapshot(hidden, source)) as tree,
    ):
        assert "test_some" in source.text("test_cart.py") and "test_some" not in tree.text("test_cart.py")


@pytest.mark.full
def test_no_more_than_a_third_of_the_issues_name_their_function_while_there_are_others(tmp_path):
    """No example can show a function that reads a test's file, so its issue has to quote the test."""
    code = "def load{0}(path, n):\n    return len(path.read_text()) * n + 1\n"
    check = "def test_{0}(tmp_path):\n    (p := tmp_path / 'a').write_text('ab')\n    assert load{0}(p, 3) == 7\n"
    files = {
        "lib.py": "".join(map(code.format, range(3))) + SHAPES,
        "test_lib.py": "from lib import *\n"
        + "".join(map(check.format, range(3)))
        + "def test_it(): assert area(2, 3) == 6",
    }
    repo, out = make_repo(tmp_path / "repo", files), tmp_path / "out"
    for count in (3, 5):
        _, tasks = make(repo, out, count=count, kind="procedural", per_function=2)
        assert (len(tasks), sum("load" in task.problem_statement for task in tasks)) == (count, 1)


@pytest.mark.full
def test_the_search_settles_for_issues_that_name_their_function_if_it_finds_no_others(tmp_path, monkeypatch):
    """A module that is named after its function gives the name away."""
    monkeypatch.setattr("ctxagent.evals.tasks.making.search.PATIENCE", 2)
    files = {f"sum{n}.py": f"def sum{n}(a, b):\n    return a + b\n" for n in range(8)}
    files |= {f"test_{n}.py": f"from sum{n} import *\ndef test_it(): assert sum{n}(2, 3) == 5\n" for n in range(8)}
    repo, events = make_repo(tmp_path / "repo", files), []
    _, tasks = make(repo, tmp_path / "out", listener=events.append, count=3, kind="procedural", per_function=1)
    assert len(tasks) == 3
    assert max(int(n) for event in events for n in re.findall(r"(\d+) set aside", event.text)) == 2


@pytest.mark.full
def test_bugs_that_hang_and_tests_that_flicker_give_no_tasks(tmp_path):
    code = "def drain(n):\n    while n:\n        n -= 1\n    return n\n\n\ndef one():\n    return 1\n"
    tests = """\
import pathlib
from loop import drain, one
def test_drain(): assert drain(3) == 0
def test_every_other_run():
    mark = pathlib.Path.home() / "mark"
    was_there = mark.exists()
    mark.unlink() if was_there else mark.touch()
    assert one() == 1 and not was_there
"""
    made, tasks = make(make_repo(tmp_path / "repo", {"loop.py": code, "test_loop.py": tests}), tmp_path / "out")
    assert made.rejected["hangs, or exhausts memory"] >= 1
    assert {name for task in tasks for name in task.FAIL_TO_PASS + task.PASS_TO_PASS} == {"test_loop::test_drain"}


@pytest.mark.full
def test_an_installed_copy_of_the_code_is_refused(tmp_path):
    setup = "pip install pytest && cp shapes.py /env/lib/python3*/site-packages/"
    with pytest.raises(InputError, match=r"second copy of shapes\.py.*pip install -e"):
        make(make_repo(tmp_path / "repo", PROJECT), tmp_path / "out", {"environment": {"setup": setup}})


@pytest.mark.full
def test_an_interrupted_run_resumes(tmp_path):
    code = "".join(f"def f{n}(a, b):\n    return a * b + {n + 1}\n" for n in range(6))
    tests = "import many\n" + "".join(f"def test_{n}(): assert many.f{n}(3, 4) == {n + 13}\n" for n in range(6))
    repo, out = make_repo(tmp_path / "repo", {"many.py": code, "test_many.py": tests}), tmp_path / "out"
    arguments = ["tasks", "make", str(repo), "--out", str(out), "--count", "12", "--jobs", "1"]
    with subprocess.Popen([CTXAGENT, *arguments], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: out.exists() and out.stat().st_size)
        process.send_signal(signal.SIGINT)
        assert "same command" in process.stderr.read() and process.wait() == 130
    kept = out.read_text()
    assert ctxagent(*arguments).returncode == 0
    assert out.read_text().startswith(kept) and len({task.instance_id for task in read(out)}) == len(read(out)) == 12


def test_a_sandbox_that_is_cancelled_while_it_starts_still_closes(shell_repo):
    """Reaching the count cancels the visits that have just begun."""

    async def cancel_at_each_moment(snapshot):
        environment = await open_backend(load_config().sandbox).prepare(
            snapshot, choose_recipe(snapshot, load_config().environment), ignore
        )
        with contextlib.closing(environment):
            for delay in range(12):
                starting = asyncio.create_task(Workspace.start(environment))
                await asyncio.sleep(delay / 2000)
                starting.cancel()
                assert (await asyncio.wait([starting], timeout=60))[0]
                if not starting.cancelled():
                    await starting.result().close()

    with contextlib.closing(take_snapshot(shell_repo)) as snapshot:
        asyncio.run(cancel_at_each_moment(snapshot))
