import shutil

import pytest

from ctxagent.agent.proof.paths import is_test
from support.actions import BUG, CHECK, FROM_ISSUE, WHOLE_FIX, bash, edit, fix, submit, view, write
from support.repos import make_repo, write_files

ASSERTS = "from calc import add\nassert add(2, 3) == 5"


def test_fails_then_passes_is_proven(run):
    result = run(*WHOLE_FIX).result
    assert (result.status, result.exit_code, result.steps) == ("proven", 0, 4)
    assert (result.proof.before.exit_code, result.proof.after.exit_code) == (1, 0)
    assert "AssertionError" in result.proof.before.output


def proving(run, before, command, after=(), **options):
    """Fix the bug, run `before`, then `command`, then `after`, and submit `command` twice."""
    proof = submit(f"o{len(before) + 3}")
    return run(view(), fix(), *before, bash(command), *after, proof, proof, **options)


PROVEN = {
    "a script that is then deleted": ([write("repro.py", ASSERTS)], "python repro.py", [bash("rm repro.py")]),
    "a script that is then changed": ([write("repro.py", ASSERTS)], "python repro.py", [write("repro.py", "pass")]),
    "a script in /tmp": ([write("/tmp/r/repro.py", ASSERTS)], "cd /tmp/r && python repro.py", []),
    "a script in an ignored folder": ([write("build/repro.py", ASSERTS)], "python build/repro.py", []),
    "a script that the command makes": ([], f"mkdir r && cat > r/t.py <<E\n{ASSERTS}\nE\npython r/t.py", []),
    "a script with data": (
        [write("cases/one", "5"), write("r.py", "import calc\nassert calc.add(2, 3) == int(open('cases/one').read())")],
        "python r.py",
        [],
    ),
    "a test in the patch": ([edit("tests/test_add.py", "", ASSERTS, FROM_ISSUE)], "python tests/test_add.py", []),
    "a script in the patch, then deleted": ([edit("r.py", "", ASSERTS, FROM_ISSUE)], "python r.py", [bash("rm r.py")]),
    "a comment with an apostrophe": ([], f"# Let's verify\n{CHECK}", []),
    "a substitution": ([], """[ "$(python -c 'import calc; print(calc.add(2, 3))')" = 5 ]""", []),
    "a script whose name the fix uses": (
        [write("check.py", ASSERTS), edit("calc.py", "a + b", "a + b  # check: this used to subtract")],
        "env -u NOTHING python check.py",
        [],
    ),
    "unrelated scratch": ([write("notes.txt", "hello")], CHECK, []),
    "output piped into grep": ([], "python -c 'import calc; print(calc.add(2, 3))' | grep -x 5", []),
    "a look at the file before the test": ([], f"grep -n return calc.py; {CHECK}", []),
    "a stash and a pop since": ([], CHECK, [bash("git stash"), bash("git stash pop")]),
}


@pytest.mark.parametrize("case", PROVEN)
def test_proven(run, case):
    result = proving(run, *PROVEN[case]).result
    assert (result.status, result.refusals) == ("proven", [])


READS = "assert 'a + b' in open('calc.py').read()"
NEEDS_HELPER = [
    write("helper.py", "def plus(a, b): return a + b"),
    edit("calc.py", "return a + b", "from helper import plus\n    return plus(a, b)"),
]

UNPROVEN = {
    "a script that only prints": ([], "python -c 'import calc; print(calc.add(2, 3))'", "also passes without"),
    "a hidden exit code": ([], f"{CHECK} | tail -n 1", "also passes without"),
    "a script that exists only with the patch": ([edit("r.py", "", "pass", FROM_ISSUE)], "python r.py", "also passes"),
    "a test that exists only with the patch": (
        [edit("tests/t.py", "", "", FROM_ISSUE)],
        "python tests/*.py",
        "also passes",
    ),
    "grep": ([], "grep -q 'a + b' calc.py && echo fixed", "only reads"),
    "a module that exists only with the patch": ([edit("r.py", "", "1", FROM_ISSUE)], "python -m r", "also passes"),
    "data that exists only with the patch": (
        [edit("c.json", "", "1", FROM_ISSUE), edit("test_c.py", "", "open('c.json')", FROM_ISSUE)],
        "python test_c.py",
        "also passes",
    ),
    "a stash": ([], "git stash -q; git stash pop -q && python -c 'import calc'", "git stash"),
    "a recursive grep after a test": ([], "python -c 'import calc' && grep -rq 'a + b' .", "only reads"),
    "a read beside a changelog": ([edit("CHANGES", "", "x", FROM_ISSUE)], f'python -c "{READS}"', "only reads"),
    "git diff": ([], "! git diff --quiet", "only reads"),
    "a script that greps": ([write("check.sh", "! grep -q 'a - b' calc.py")], "bash check.sh", "only reads"),
    "python that reads": ([], f'python -c "{READS}"', "only reads"),
    "an import and then a read": ([], f'python -c "import calc; {READS}"', "only reads"),
    "a fix that needs scratch": (NEEDS_HELPER, CHECK, "not in the patch: helper.py"),
    "scratch that the proof names too": (NEEDS_HELPER, f"ls helper.py; {CHECK}", "not in the patch: helper.py"),
    "build output": (
        [bash("mkdir build; cp calc.py build/copy.py")],
        f"test -f build/copy.py && {CHECK}",
        "build inside",
    ),
}


@pytest.mark.parametrize("case", UNPROVEN)
def test_told_why_once_and_then_unproven(run, case):
    before, command, reason = UNPROVEN[case]
    solved = proving(run, before, command)
    first, second = (reply for reply in solved.replies.values() if reply.tool == "submit")
    assert reason in first.text and (first.final, second.final) == (False, True)
    assert (solved.result.status, solved.result.exit_code, solved.result.refusals) == ("unproven", 1, [])


def test_the_second_submission_may_be_proven(run):
    script = [
        view(),
        fix(),
        *NEEDS_HELPER,
        bash(CHECK),
        submit("o5"),
        bash("touch helper.py", FROM_ISSUE),
        submit("o5"),
    ]
    solved = run(*script)
    assert (solved.result.status, solved.patched_files) == ("proven", ["calc.py", "helper.py"])


def test_a_patch_of_tests_alone_is_never_proven(run, repo):
    write_files(repo, {"test_calc.py": ASSERTS})
    solved = run(
        view("test_calc.py"),
        edit("test_calc.py", "5", "-1", FROM_ISSUE),
        bash("python test_calc.py"),
        submit("o3"),
        submit("o3"),
    )
    assert solved.result.status == "unproven" and "only tests" in solved.result.proof.reason


def test_a_hang_without_the_fix_counts_as_failing(run):
    command = "python -c 'import calc\nwhile calc.add(2, 3) != 5: pass'"
    result = proving(run, [], command, agent={"command_timeout": 3}).result
    assert (result.status, result.proof.before.exit_code) == ("proven", 124)


def test_bad_proofs_are_refused_and_can_be_put_right(run):
    solved = run(
        view(),
        bash("python -c pass"),
        bash(f"sed -i 's/a - b/a + b/' calc.py; {CHECK}", BUG),
        bash("false"),
        *map(submit, ["o1", "o2", "o3", "o4", "o99"]),
        bash(CHECK),
        submit("o10"),
    )
    assert (solved.result.status, solved.result.refusals) == ("proven", ["bad_proof"] * 5)
    problems = ["not the id of a `bash`", "ran before your change", "itself changed", "exit code 1", "not the id"]
    assert all(problem in solved.replies[f"o{number}"].text for number, problem in enumerate(problems, 5))


def test_insisting_on_a_bad_proof_ends_the_run(run):
    result = run(view(), fix(), submit("o1"), submit("o1"), bash("never reached")).result
    assert (result.status, result.stop_reason, result.steps) == ("unproven", "submitted", 4)


@pytest.mark.skipif(not shutil.which("/usr/bin/make") or not shutil.which("/usr/bin/cc"), reason="needs make and cc")
def test_a_program_built_with_the_fix_does_not_reach_the_fork_without_it(run, tmp_path):
    repo = make_repo(tmp_path / "c", {"app.c": "int main(void) { return 2 - 1; }\n", "Makefile": "app: app.c\n"})
    change = edit("app.c", "2 - 1", "1 - 1", FROM_ISSUE)
    solved = run(view("app.c"), change, bash("make"), bash("make && ./app"), submit("o4"), repo=repo)
    assert (solved.result.status, solved.patched_files) == ("proven", ["app.c"])


def test_which_files_are_tests():
    tests = ["tests/a.py", "pkg/tests/data.json", "testing/x.py", "a/test_b.py", "x_test.go", "a/b.spec.ts", "test.js"]
    code = ["django/test/client.py", "sympy/testing/runtests.py", "src/_pytest/unittest.py", "contest.py", "latest.js"]
    assert [path for path in tests + code if is_test(path)] == tests
