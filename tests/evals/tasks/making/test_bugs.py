"""The parts of `tasks make` that need no sandbox."""

import ast
import contextlib
import json
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from ctxagent.common.records import updated
from ctxagent.evals.tasks.making.bugs import groups_of, removed_body
from ctxagent.evals.tasks.making.examples import Example
from ctxagent.evals.tasks.making.factory import TaskFactory
from ctxagent.evals.tasks.making.functions import Module, parse
from ctxagent.evals.tasks.making.history import without_new_mocks
from ctxagent.evals.tasks.making.inspection import Inspection
from ctxagent.evals.tasks.making.issue_text import FailedTest, gives_away, names_function, quoting, report_of
from ctxagent.evals.tasks.making.mutations import mutations_of
from ctxagent.evals.tasks.making.suite import SuiteRun, as_pytest, junit_name
from ctxagent.evals.tasks.making.task_file import open_task_file
from ctxagent.evals.tasks.splits import most_held_out, split_of
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.sandbox.workspace import CommandResult
from ctxagent.store import InputError
from ctxagent.store.config import EnvironmentConfig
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
    inspection = Inspection(updated(task("a"), patch=FIX))
    assert "expected 6, got 5" in inspection.issue([telling, other], hidden=False).text
    assert inspection.issue([telling], hidden=False) is None


@pytest.mark.parametrize("seed", "abcd")
def test_an_issue_keeps_the_input_with_or_without_the_functions_name(seed):
    example = Example("t", ["from a import area"], [], "area", "2, h=3", ("returns", "6"), ("raises", "KeyError: 1"))
    named, unnamed = (report_of([example], seed, functions) for functions in ([], ["a.py::area"]))
    assert "from a import area\n\narea(2, h=3)" in named and not names_function(unnamed, ["a.py::area"])
    assert all(fact in text for text in (named, unnamed) for fact in ("2, h=3", "`6`", "`KeyError: 1`"))
    assert names_function("def test_area():", ["a.py::Shape.area"]) and not names_function("areas", ["a.py::area"])
    assert "a function of `a`" in unnamed and names_function("Shape(2)", ["a.py::Shape.__init__"])


def test_an_issue_names_the_function_only_if_hidden_tests_leave_no_other_way_to_find_it():
    def issue(actual, hidden):
        imports, setup = ["from a import Shape", "from a import area"], ["shape = Shape(2)"]
        example = Example("t", imports, setup, "area", "shape", ("returns", "6"), ("returns", actual))
        return Inspection(updated(task("a"), patch=FIX), None, ["a.py::area"], [example]).issue([], hidden=hidden).text

    assert "area(shape)" in issue("None", hidden=True)
    for text in (issue("5", hidden=True), issue("None", hidden=False)):
        assert "area" not in text and "from a import Shape\n\nshape = Shape(2)" in text and "`shape`" in text


def test_a_visible_test_that_names_the_function_is_told_by_its_values():
    module = Module("t.py", b"def test_it(side):\n    assert area(side, 3) == 6\n")
    failure = FailedTest("t.py::test_it", "assert 5 == 6\n +  where 5 = area(2, 3)", "", module, "", {"side": "2"})
    inspection = Inspection(updated(task("a"), patch=FIX), None, ["a.py::area"])
    told = inspection.issue([failure], hidden=False).text
    assert "side = 2" in told and "assert 5 == 6" in told and "area" not in told
    assert "assert area(side, 3) == 6" in inspection.issue([failure], hidden=True).text


def test_an_issue_quotes_the_new_fixture_that_fails_and_no_line_of_a_hidden_file():
    module = Module("t.py", b"def make():\n    warns(A)\ndef other():\n    1\ndef test_it(made):\n    assert made\n")
    details = 'Traceback (most recent call last):\n  File "/testbed/t.py", line 2, in make\n    warns(A)\nFailed'
    text = quoting(FailedTest("t.py::test_it", "DID NOT WARN", details, module, new_helpers=module.functions()[:2]))
    assert "def make():" in text and "warns(A)\nDID NOT WARN" in text and "other" not in text and "t.py" not in text


def test_a_real_fixs_issue_asks_for_what_each_hidden_test_does_and_is_weak_if_it_tells_every_input():
    names = ["t::test_mode[1]", "t::test_mode[2]", "t::test_links"]
    failures = [FailedTest(name, f"{name} failed", "", name=name) for name in names]
    inspection = Inspection(updated(task("a"), patch=FIX, FAIL_TO_PASS=names))
    issue = inspection.issue_on_each_test(failures)
    assert issue.problems == 2 and [f"{name} failed" in issue.text for name in names] == [True, False, True]
    assert [inspection.is_weak(hidden=True, problems=count) for count in (2, 3)] == [False, True]


def test_a_hidden_test_that_mocks_the_fixs_own_calls_is_not_required():
    old = b"def test_old(monkeypatch):\n    1\n"
    new = old + b"def test_plain():\n    1\ndef test_calls():\n    mock.patch('a.open')\n"
    passing = ["t::test_old", "t::test_plain", "t::test_calls[1]"]
    assert without_new_mocks(passing, [Change("t.py", File(old), File(new))]) == passing[:2]


def test_commits_share_an_environment_unless_they_build_the_project_otherwise(tmp_path):
    factory = TaskFactory(SimpleNamespace(name="r"), None, None, EnvironmentConfig(), shares_builds=True)

    def setup(more):
        folder = write_files(tmp_path / str(len(more)), {"pyproject.toml": f"[project]\nname = 'r'\n{more}"})
        with contextlib.closing(take_snapshot(folder)) as snapshot:
            return factory.at(snapshot).config.setup

    assert setup("") == setup("classifiers = ['x']\n[tool.ruff]\nfix = true")
    assert len({setup(more) for more in ("", "scripts.r = 'r:main'", "[tool.hatch]\na = 1", "[broken")}) == 4


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("    a = 1\n\n    if a:\n        g()\n\n    return a\n", "    a = 1\n\n    return a\n"),
        ("    if a:\n        g()\n\n    return a\n", "    return a\n"),
        ("    a = 1\n\n    if a:\n        g()\n\n\nX = 1\n", "    a = 1\n\n\nX = 1\n"),
    ],
)
def test_a_dropped_branch_leaves_no_gap_that_marks_it(body, left):
    assert f"def f(a):\n{left}".encode() in broken(f"def f(a):\n{body}".encode())


def test_a_removed_body_keeps_its_signature_and_docstring():
    head = 'def f(a):\n    """Doc."""\n'
    long, short = Module(
        "a.py", f"{head}    a += 1\n    a *= 2\n    return a\ndef g():\n    return 1\n".encode()
    ).functions()
    assert removed_body(long, "r")[0].files()["a.py"].decode().startswith(f"{head}    raise NotImplementedError\ndef g")
    assert removed_body(short, "r") == []


def test_bugs_are_combined_within_one_split_and_first_across_files():
    files = (f"def f{n}():\n    pass\ndef g{n}():\n    pass\n".encode() for n in range(20))
    groups = groups_of([f for n, data in enumerate(files) for f in Module(f"{n}.py", data).functions()], "r")
    assert {len(group) for group in groups.values()} == {2, 3}
    assert all(len({split_of(function.address) for function in group}) == 1 for group in groups.values())
    across = [len({function.module.path for function in group}) > 1 for group in groups.values()]
    assert across == sorted(across, reverse=True)


def test_a_hidden_test_leaves_a_valid_file_without_a_gap():
    module = Module(
        "t.py", b"class A:\n    def only(self):\n        1\n\n\n@mark\ndef b():\n    2\n\n\ndef c():\n    3\n"
    )
    assert module.without("b") == b"class A:\n    def only(self):\n        1\n\n\ndef c():\n    3\n"
    assert module.without("A.only").startswith(b"class A:\n    pass\n\n\n@mark")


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
