"""What goes into the patch."""

import pytest

from support.actions import BUG, CALC, FROM_ISSUE, bash, edit, fix, view, write
from support.repos import git, write_files
from support.servers import failure


@pytest.mark.parametrize("change", [fix(), bash("sed -i 's/a - b/a + b/' calc.py", BUG)], ids=["edit", "sed"])
@pytest.mark.parametrize(
    "content",
    [CALC.replace("\n", "\r\n").encode(), f"# caf\xe9\n{CALC}".encode("latin-1"), CALC.strip().encode("utf-8-sig")],
    ids=["crlf", "latin-1", "bom and no last newline"],
)
def test_one_changed_line_leaves_every_other_byte(run, repo, content, change):
    write_files(repo, {"calc.py": content, ".gitattributes": "* text=auto\n"})
    solved = run(view(), change)
    assert sum(line[:2] in ("+ ", "- ") for line in solved.patch.split("\n")) == 2
    git(repo, "--git-dir=/dev/null", "apply", stdin=solved.result.patch)
    assert (repo / "calc.py").read_bytes() == content.replace(b"a - b", b"a + b")


def test_an_edit_of_several_lines_takes_the_files_line_ends_and_encoding(run, repo):
    write_files(repo, {"a.txt": b"caf\xe9\r\nbar\r\n"})
    solved = run(view("a.txt"), edit("a.txt", "café\nbar", "thé\nnew\nbar", FROM_ISSUE), edit("a.txt", "new", "→"))
    assert b"+th\xe9\r\n+new\r\n bar\r\n" in solved.result.patch
    assert "cannot hold '→'" in solved.replies["o3"].text


@pytest.mark.parametrize("evidence", ["enforce", "off"])
@pytest.mark.parametrize("litter", [r"printf '\0\1' > dump.rdb", "seq 3000000 > big.txt", "cp calc.py calc.py.orig"])
def test_litter_stays_out_of_the_patch(run, litter, evidence):
    solved = run(view(), bash(f"{litter}; sed -i 's/a - b/a + b/' calc.py", BUG), agent={"evidence": evidence})
    assert solved.patched_files == ["calc.py"]


def test_a_new_file_is_scratch_without_evidence_and_part_of_the_patch_with_it(run):
    solved = run(
        write("repro.py", "x = 1"),
        edit("repro.py", "x = 1", "x = 2", FROM_ISSUE),
        bash("echo 'y = 1' > cited.py", FROM_ISSUE),
        edit("pkg/created.py", "", "z = 1\n", FROM_ISSUE),
        write("later.py", "w = 1"),
        bash("touch later.py", FROM_ISSUE),
        bash("git stash -u -q"),
        bash("git stash pop -q; cat repro.py"),
        agent={"max_steps": 8},
    )
    assert solved.patched_files == ["cited.py", "later.py", "pkg/created.py"]
    assert solved.result.refusals == []
    assert "x = 2" in solved.replies["o8"].text


@pytest.mark.parametrize(("ending", "status"), [(bash("ls"), "unproven"), (failure(500, "Crashed"), "error")])
def test_a_limit_or_a_server_error_still_writes_the_patch(run, ending, status):
    solved = run(edit("new.py", "", "x = 1\n", FROM_ISSUE), ending, agent={"max_steps": 2}, model={"retries": 0})
    assert solved.result.status == solved.trajectory.end.status == status
    assert "+x = 1" in (solved.result.out / "patch.diff").read_text()


def test_what_the_user_had_changed_is_not_in_the_patch(run, repo):
    write_files(repo, {"calc.py": CALC + "# mine\n", "untracked.py": ""})
    solved = run(bash("git checkout . && tail -n 1 calc.py"))
    assert (solved.result.status, (solved.result.out / "patch.diff").read_bytes()) == ("no_patch", b"")
    assert "# mine" in solved.replies["o1"].text


def test_quick_edits_of_equal_size_are_not_hidden_by_bytecode(run):
    show = bash("python -c 'import calc; print(calc.add(6, 3))'")
    solved = run(
        view(), fix(), show, bash("sed -i 's/a + b/a * b/' calc.py"), show, edit("calc.py", "a * b", "a % b"), show
    )
    assert [solved.replies[name].text.split()[-1] for name in ("o3", "o5", "o7")] == ["9", "18", "0"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (edit("calc.py", "return a-b", "x", BUG), "nearest text is:\n    return a - b"),
        (edit("calc.py", "return", "x", BUG), "more than once, at lines 2 and 7"),
        (edit("calc.py", "", "x", BUG), "only creates files"),
        (edit("calc.py", "a - b", "a - b", BUG), "nothing would change"),
        (edit("src/calc.py", "a", "b", BUG), "Did you mean calc.py?"),
        (edit("../etc/passwd", "", "x", BUG), "cannot be edited"),
        (edit("calc.py/inner", "", "x", BUG), "file operation failed"),
        (view("calc.py", 50, 60), "The file has 12"),
        (view("/bin/true"), "binary file"),
        (bash("echo " + "x" * 100_000), "over 100,000 bytes"),
        (bash("echo \0"), "NUL"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_call_that_cannot_work_is_explained_and_is_no_refusal(run, call, message):
    solved = run(view(), call)
    assert message in solved.replies["o2"].text
    assert (solved.result.refusals, solved.patch) == ([], "")
