"""Grounding scores of real runs of the loop, and the command that reports them."""

import difflib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.evals.grounding.reference import places_of
from ctxagent.evals.grounding.score import score_against
from support.actions import BUG, CALC, FROM_ISSUE, WHOLE_FIX, bash, cite, edit, fix, view, write
from support.command import ctxagent
from support.repos import write_files
from support.servers import ModelServer
from support.tasks import FILES, FIXED, NEW_TESTS, diff, evaluate, save_rows, task

REFERENCE = diff({"calc.py": FIXED})
FAILING = ["test_calc.py::test_add"]
NEARBY = cite("o1", "return scaled")
RUN_TEST = bash("python -c 'import test_calc; test_calc.test_add()'")
RUN_OTHER = bash("python -c 'import json; json.loads(str(1) * 2 + chr(44))'")


@pytest.fixture
def scored(run, repo):
    write_files(repo, {"test_calc.py": NEW_TESTS, "NOTES": "nothing of use here\n"})

    def scored(*script, reference=REFERENCE):
        solved = run(*script, agent={"evidence": "warn", "max_steps": len(script)})
        found = score_against(solved.trajectory, places_of(reference), FAILING)
        return [citation.grade for citation in found.citations], found.score

    return scored


CASES = {
    "the decisive line": (["supporting"], 1, [view(), fix()]),
    "the same line from a search": (["supporting"], 1, [bash("grep -rn ' - ' ."), fix()]),
    "one line cited in three ways": (
        ["supporting", "related"],
        0.25,
        [view(), bash("cat calc.py"), fix(BUG + cite("o2", "return a - b") + cite("o1", "eturn a - b") + NEARBY)],
    ),
    "a line of another function": (["related"], -0.5, [view(), fix(NEARBY)]),
    "the decisive line and its neighbour": (["supporting"], 0.5, [view(), fix(cite("o1", CALC[:31]))]),
    "the whole file in one quote": (["related"], -0.5, [view(), fix(cite("o1", CALC))]),
    "an invented line, thinned by junk": (
        ["invalid", "unrelated"],
        -0.5,
        [view(), view("NOTES"), fix(cite("o1", "return a * b") + cite("o2", "nothing of use"))],
    ),
    "the decisive line, for a comment": (["neutral"], 0, [view(), edit("calc.py", "a - b", "a - b  # 'Odd'", BUG)]),
    "the issue": (["neutral"], 0, [view(), fix(FROM_ISSUE)]),
    "citations on calls that change no code": (
        [],
        0,
        [view(), bash("true", BUG), edit("test_calc.py", "# hidden", "", NEARBY)],
    ),
    "the failure alone": (["supporting"], 0.5, [view(), RUN_TEST, fix(cite("o2", "AssertionError"))]),
    "the failure and its cause": (["supporting"] * 2, 1, [view(), RUN_TEST, fix(BUG + cite("o2", "AssertionError"))]),
    "another failure": (["unrelated"], 0, [view(), RUN_OTHER, fix(cite("o2", "JSONDecodeError: Extra data"))]),
    "a failure staged under the test's name": (
        ["unrelated"],
        0,
        [
            view(),
            write("t.py", "def test_add():\n    return 1 / 0\ntest_add()"),
            bash("python t.py"),
            fix(cite("o3", "ZeroDivisionError")),
        ],
    ),
    "a failure of the model's own making": (
        ["neutral", "unrelated"],
        0,
        [
            view(),
            edit("calc.py", "a - b", "a - c", FROM_ISSUE),
            RUN_TEST,
            edit("calc.py", "a - c", "a + b", cite("o3", "NameError: name 'c'")),
        ],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_grades_and_score(scored, case):
    grades, score, script = CASES[case]
    assert scored(*script) == (grades, pytest.approx(score))


def test_citing_every_line_is_penalised(scored):
    grades, score = scored(view(), fix([cite("o1", line)[0] for line in CALC.split("\n") if line]))
    assert grades.count("supporting") == 1 and score < 0


def test_the_same_text_in_another_function_does_not_support(scored, repo):
    twice = CALC + "\n\ndef subtract(a, b):\n    return a - b\n"
    write_files(repo, {"calc.py": twice})
    script = [view(start=14, end=17), edit("calc.py", "subtract", "minus", BUG)]
    assert scored(*script, reference=diff({"calc.py": twice.replace("a - b", "a + b", 1)}, {"calc.py": twice})) == (
        ["related"],
        -0.5,
    )


def test_an_insertion_is_supported_by_the_first_neighbours_that_say_something():
    old = "def f(x):\n    y = g(x)\n    try:\n        z = repr(y)\n    finally:\n        pass\n"
    (place,) = places_of(diff({"m.py": old.replace("    try", "    check(y)\n    try")}, {"m.py": old}))
    assert [line.text for line in place.touched] == ["y = g(x)", "try:", "z = repr(y)"]


LINES = st.lists(st.sampled_from(["a\n", "-- a/x\n", "++ b/x\n", "@@ -1 +1 @@\n", "\n", "  b\n"]), max_size=12)


@given(LINES, LINES)
def test_a_patch_is_read_back_as_the_lines_that_it_was_made_from(old, new):
    patch = "".join(difflib.unified_diff(old, new, "a/m.py", "b/m.py"))
    for side, undone, mark in ((old, False, "-"), (new, True, "+")):
        lines = [line for place in places_of(patch, undone=undone) if place.path == "m.py" for line in place.lines]
        assert all(side[line.number - 1].strip() == line.text for line in lines)
        changed = [line for line in patch.split("\n")[2:] if line.startswith(mark) and line[1:].strip()]
        assert sum(line.is_touched for line in lines) >= len(changed)


@pytest.mark.full
def test_a_batch_gives_the_two_by_two_table(tmp_path):
    project = write_files(tmp_path / "project", FILES)
    wrong = edit("calc.py", "a - b", "a * b", BUG)
    scripts = [*WHOLE_FIX[:2], view(), fix(NEARBY), view(), wrong]
    tasks = [task(project, f"calc-{number}") for number in range(3)]
    with ModelServer(scripts) as server:
        evaluate(tmp_path, tasks, "--base-url", server.url, "--workers", 1, "--max-steps", 2)
    arguments = ("eval", "grounding", tmp_path / "out", "--tasks", tmp_path / "tasks.jsonl")
    report = json.loads(ctxagent(*arguments, "--json").stdout)
    assert report["table"] == {
        "grounded": {"resolved": 1, "unresolved": 1, "not_graded": 0},
        "ungrounded": {"resolved": 1, "unresolved": 0, "not_graded": 0},
    }
    (tmp_path / "out/attempts/calc-0/1/trajectory.jsonl").write_text("[bold]\n{}\n")
    shown = ctxagent(*arguments).stdout
    assert "2 scored, 1 skipped" in shown and "is not a trajectory record" in shown


def test_a_single_run_takes_a_patch_or_the_task_with_its_issue(run, tmp_path):
    out = run(view(), fix(), agent={"max_steps": 2}).result.out
    patch = tmp_path / "fix.diff"
    patch.write_bytes(REFERENCE.replace("\n", "\r\n").encode("utf-8-sig"))
    planted = task(tmp_path, patch="", bug_patch=diff({"calc.py": CALC}, {"calc.py": FIXED}))
    tasks = save_rows(tmp_path / "t.jsonl", [task(tmp_path, "other", problem_statement="Another."), planted])
    for reference in (("--patch", patch), ("--tasks", tasks)):
        assert json.loads(ctxagent("eval", "grounding", out, *reference, "--json").stdout)["mean_score"] == 1
    for reference, said in (((), "Give the reference fix"), (("--patch", tasks), "holds no hunk")):
        done = ctxagent("eval", "grounding", out, *reference, "--json")
        assert done.returncode == 2 and said in json.loads(done.stdout)["error"]
