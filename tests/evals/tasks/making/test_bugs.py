"""The parts of `tasks make` that need no sandbox."""

import ast
import json
import textwrap
from pathlib import Path

import pytest

from ctxagent.evals.tasks.making.functions import Module, parse
from ctxagent.evals.tasks.making.issue_text import FailedTest, describe, gives_away
from ctxagent.evals.tasks.making.mutations import mutations_of
from ctxagent.evals.tasks.making.suite import SuiteRun, as_pytest, junit_name
from ctxagent.evals.tasks.making.task_file import open_task_file
from ctxagent.evals.tasks.splits import most_held_out, split_of
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.sandbox.workspace import CommandResult
from ctxagent.store import InputError
from ctxagent.store.task import Task
from support.repos import write_files

FIX = "--- a/a.py\n+++ b/a.py\n@@ -1,2 +1,2 @@\n def area(w, h):\n-    return w + h\n+    return w * h\n"


def broken(data):
    functions = Module("a.py", data).functions()
    return [mutation.applied_to(data) for function in functions for mutation in mutations_of(function)]


@pytest.mark.parametrize(
    ("line", "bug"),
    [
        ("return (a) < (b)", "return (a) <= (b)"),
        ("return a is not None", "return a is None"),
        ("return a - b", "return b - a"),
        ("return a and b", "return a or b"),
        ("return not a", "return a"),
        ("return a if b else 0", "return 0 if b else a"),
        ("return a[1]", "return a[0]"),
        ("return max(a)", "return min(a)"),
        ("return a.strip()", "return a"),
        ("return abs(a or b)", "return (a or b)"),
        ("return g(a, key=b)", "return g(a)"),
        ("a += b", "a -= b"),
        ("a.sort()\n    return a", "return a"),
    ],
)
def test_a_bug_changes_only_its_own_span(line, bug):
    assert f"def f(a, b):\n    {bug}\n".encode() in broken(f"def f(a, b):\n    {line}\n".encode())


def test_marks_line_ends_and_wide_characters_are_kept():
    source = '\ufeffdef f(a):\r\n\treturn "é→", a + 1  # as is\r\n'
    assert source.replace("+", "-").encode() in broken(source.encode())


def test_messages_annotations_and_unreadable_files_get_no_bugs():
    assert broken(b"def f(a=1) -> T[2]:\n    'Doc.'\n    x: T[3]\n    raise E(f'{a + 1}', 2)\n") == []
    assert broken(b"def f(:\n") == broken(b"def f(a):\n    return a + 1  # \xe9\n") == []


def test_bugs_in_real_code_are_valid_python_and_differ_from_it():
    data = Path(textwrap.__file__).read_bytes()
    trees = [parse(bug) for bug in broken(data)]
    assert len(trees) > 100 and all(trees)
    assert ast.dump(parse(data)) not in map(ast.dump, trees)


def test_splits_never_change():
    names = ["add", "scale", "clamp", "mean", "Stack.push", "parse", "total", "median"]
    assert [split_of(f"a.py::{name}") for name in names] == [
        "train",
        "train",
        "train",
        "train",
        "test",
        "train",
        "train",
        "train",
    ]


def test_a_moved_function_keeps_its_split_and_a_wide_fix_is_held_out():
    functions = [f"a.py::f{number}" for number in range(50)]
    assert all(split_of(name) == split_of(f"src/moved/{name}") for name in functions)
    assert split_of(most_held_out(functions)) == "test"


def test_a_failure_that_holds_the_fix_is_passed_over():
    telling, other = FailedTest("t::a", "", "expected: return w*h"), FailedTest("t::b", "", "expected 6, got 5")
    assert gives_away("return  w * h", FIX) and not gives_away("def area(w, h): return w + h", FIX)
    assert describe([telling, other], FIX)[0] == other
    assert describe([telling], FIX) is None


def test_a_plain_pytest_command_is_taken_apart(tmp_path):
    snapshot = take_snapshot(write_files(tmp_path, {"tests/test_a.py": "", "slow/test_b.py": ""}))
    runner = as_pytest("python -m pytest tests/ -m 'not slow' --ignore slow", snapshot, ["pytest-xdist"])
    assert (runner.paths, runner.options) == (["tests/"], ["-m", "not slow", "--ignore", "slow", "-n0"])
    assert as_pytest("cd tests && pytest", snapshot, []) is as_pytest("npm test", snapshot, []) is None
    assert junit_name("tests/test_a.py::Case::test_b") == "tests.test_a.Case::test_b"
    snapshot.close()


def task(name):
    return Task(instance_id=name, problem_statement="", FAIL_TO_PASS=["t"], path="/repo", test_cmd="true")


@pytest.mark.parametrize("rest", ["", "\n", '\n{"for', '\n{"format":1,"instance_id":"cut'])
def test_appending_after_a_kill_leaves_whole_lines(tmp_path, rest):
    (path := tmp_path / "tasks.jsonl").write_text(task("a").model_dump_json() + rest)
    with open_task_file(path) as file:
        file.append(task("b"))
    assert [json.loads(line)["instance_id"] for line in path.read_text().splitlines()] == ["a", "b"]


def test_another_file_a_folder_and_a_second_writer_are_refused(tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    with open_task_file(tmp_path / "busy"):
        for name, said in {"notes": "Line 1 .* not a task", "": "not a file", "busy": "Another run"}.items():
            with pytest.raises(InputError, match=said), open_task_file(tmp_path / name):
                pass
    assert notes.read_text() == "mine"


def test_a_failure_in_colour_is_reported_plain():
    failure = '<failure message="got #x1B[31m-1#x1B[0m">#x1B[1mE#x1B[0m  wrong</failure>'
    xml = f'<testsuite><testcase classname="a" name="b">{failure}</testcase></testsuite>'.encode()
    assert SuiteRun(CommandResult(1, ""), 0, xml, {}).failures() == {"a::b": ("got -1", "E  wrong")}
