import json

import pytest

from ctxagent.agent import check
from ctxagent.store import InputError, load_config
from support.changes import BREAKING_FIX, GOOD_FIX, PROJECT, THOUSANDS, change
from support.command import ctxagent
from support.repos import git, make_repo, read_tree

AS_CHANGE = {"agent": {"kind": "change"}, "checks": {"budget": 0}}
TYPO = {"README.md": ("prises", "prices")}


@pytest.fixture
def project(tmp_path):
    repo = make_repo(tmp_path / "project", PROJECT)
    git(repo, "branch", "-M", "main")
    return repo


def commit(repo, edits):
    git(change(repo, edits), "add", "-A")
    git(repo, "commit", "-qm", "change")


def test_a_branch_is_checked_against_its_merge_base_and_the_worst_news_comes_first(project, tmp_path):
    git(project, "checkout", "-qb", "topic")
    commit(project, BREAKING_FIX | {"[bold]x.txt": "<script>\n"})
    git(project, "checkout", "-q", "main")
    commit(project, TYPO)
    git(project, "checkout", "-q", "topic")
    before = read_tree(project)
    done = ctxagent("check", project, "--base", "main", "--out", tmp_path / "out")
    assert done.returncode == 1 and read_tree(project) == before
    assert done.stdout.index("Regressions") < done.stdout.index(THOUSANDS) < done.stdout.index("Proof:")
    assert "README" not in done.stdout and "[bold]x.txt" in done.stdout and "the proof needs it" in done.stdout
    page = (tmp_path / "out/report.html").read_text()
    assert THOUSANDS in page and "not exercised by the proof" in page and "&lt;script&gt;" in page


def test_json_has_the_contracts_fields_and_the_folder_may_lie_in_the_repository(project):
    change(project, GOOD_FIX)
    for _ in range(2):
        done = ctxagent("check", project, "--json", "--out", project / "checked", "--set", "checks.budget=0")
        printed = json.loads(done.stdout)
        assert (done.returncode, printed["status"]) == (0, "proven")
        assert (printed["regressions"], printed["changed_tests"], printed["left_out"]) == ([], [], [])
        assert [hunk["path"] for hunk in printed["hunks"]] == ["prices.py", "test_new.py"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"\n\nSubject: a typo\n\n{text}\n\n".encode(),
    ],
)
def test_a_patch_file_reads_the_same_however_it_was_saved(project, tmp_path, saved):
    patch = git(change(project, TYPO), "diff")
    change(project, {"README.md": "The working tree plays no part.\n"})
    (tmp_path / "typo.diff").write_bytes(saved(patch.rstrip("\n") + "\n"))
    result = check(project, patch=tmp_path / "typo.diff", config=load_config(overrides=AS_CHANGE))
    assert result.status == "checked" and b"+Parses prices.\n" in result.patch


def test_without_a_change_or_a_test_it_says_so(project):
    assert check(project).status == "no_patch"
    result = check(change(project, {"prices.py": GOOD_FIX["prices.py"]}))
    assert result.status == "unproven" and "--proof" in result.proof.reason and result.checks[0].tests_run == 2


STALE = b"--- a/README.md\n+++ b/README.md\n@@ -1 +1 @@\n-other\n+text\n"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"base": "nowhere"}, "names no commit"),
        ({"base": "--all"}, "names no commit"),
        ({"patch": STALE}, "does not apply"),
        ({"patch": STALE.replace(b"README.md", b"../x")}, "no file of the project"),
        ({"patch": b"Dear reviewer"}, "holds no diff"),
        ({"patch": "missing.diff"}, "Cannot read"),
        ({"proof": " "}, "takes a shell command"),
    ],
)
def test_bad_input_names_the_cause(project, arguments, said):
    with pytest.raises(InputError, match=said):
        check(project, **arguments)


def test_a_shallow_clone_is_told_how_to_get_its_base(project, tmp_path):
    git(project, "checkout", "-qb", "topic")
    commit(project, TYPO)
    git(tmp_path, "clone", "-q", "--depth=1", "--branch=topic", project.as_uri(), "shallow")
    git(tmp_path / "shallow", "remote", "set-head", "origin", "--delete")
    for base in (None, "HEAD~1"):
        with pytest.raises(InputError, match="--unshallow"):
            check(tmp_path / "shallow", base=base)
