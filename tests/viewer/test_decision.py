"""A run's first screen, the patch that it hands over, and the labels on its hunks."""

import json
import re

import pytest

from ctxagent.common.digests import digest
from ctxagent.store.evaluation import Outcome
from ctxagent.store.trajectory import Check, CheckRun, HunkSupport, LeftOut, Proof
from ctxagent.viewer.loading.catalogue import single_run
from support.logs import mini_log, save_logs
from support.pages import download_in, first_screen, keys, report_of, served
from support.repos import git, make_repo, read_tree, write_files
from support.stored_runs import PATCH, store_run

PROOF = Proof(source="o1", command="check", proven=True, reason="", failure="assertion")


def suite(**fields):
    return Check(**{"kind": "tests", "command": "pytest", "result": "passed", "tests_run": 12} | fields)


def proven(folder, **fields):
    return store_run(folder, **{"status": "proven", "proof": PROOF, "checks": [suite()]} | fields)


def test_a_clean_run_answers_every_question(tmp_path):
    said = first_screen(report_of(proven(tmp_path)))
    assert "Ready for your review" in said and "Proof Holds" in said and "Regressions None of 12 tests that ran" in said
    assert "Changed tests None" in said and "Not run Nothing" in said and "Left out Nothing" in said


@pytest.mark.parametrize(
    ("fields", "headline", "words"),
    [
        (
            {"status": "unproven", "regressions": ["t.py::test_a"], "checks": [suite(result="failed")]},
            "Do not merge",
            ["Regressions 1 test", "t.py::test_a"],
        ),
        (
            {"status": "unproven", "checks": [suite(), Check(kind="required", command="mypy", result="failed")]},
            "Do not merge",
            ["A check fails", "mypy"],
        ),
        ({"status": "unproven", "proof": None}, "Not proven", ["Proof None"]),
        ({"status": "error", "error": "The server went away."}, "Not proven", ["The server went away."]),
        ({"changed_tests": ["t.py::test_b"]}, "Look before", ["1 rewritten", "t.py::test_b"]),
        ({"checks": [suite(dropped=["t.py::test_c"])]}, "Look before", ["1 dropped", "t.py::test_c"]),
        (
            {"checks": [suite(result="partial", not_run="The budget ran out.")]},
            "Look before",
            ["Not run Some tests", "The budget ran out."],
        ),
        ({"checks": []}, "Look before", ["Regressions Unknown", "Changed tests Unknown", "Not run The tests"]),
        (
            {"checks": [suite(), Check(kind="dependencies", result="unknown", not_run="No index.")]},
            "Look before",
            ["Not run 1 check", "No index."],
        ),
        ({"hunks": [HunkSupport(path="a.py", line=1, support="untried")]}, "Look before", ["Not run 1 hunk"]),
        (
            {"left_out": [LeftOut(path="data.bin", code="binary", reason="a new file must be text")]},
            "Look before",
            ["Left out 1 file", "data.bin (a new file must be text)"],
        ),
        ({"proof": PROOF.model_copy(update={"failure": "missing_name"})}, "Look before", ["a name was missing"]),
        ({"checks": [suite(patched=CheckRun(exit_code=0, passed=9, skipped=3))]}, "Ready", ["Not run 3 tests"]),
        ({"status": "checked", "kind": "change", "proof": None}, "Ready", ["Proof Not asked for"]),
        ({"status": "no_patch", "patch": ""}, "Nothing to merge", []),
        ({"ended": False}, "No verdict yet", []),
    ],
)
def test_the_first_screen_names_what_stands_in_the_way(tmp_path, fields, headline, words):
    said = first_screen(report_of(proven(tmp_path, **fields)))
    assert said[2:].startswith(headline) and [word for word in words if word not in said] == []


def test_a_proof_does_not_outweigh_the_tasks_own_tests(tmp_path):
    (proven(tmp_path) / "outcome.json").write_text(Outcome(instance_id="a", status="unresolved").model_dump_json())
    assert "Do not merge this The task's own tests graded it unresolved." in first_screen(report_of(tmp_path))


def test_every_regression_is_on_the_page_as_text_and_without_secrets(tmp_path):
    tests = [f"test_{number}[<b>my-own-key]" for number in range(300)]
    page = report_of(proven(tmp_path, status="unproven", regressions=tests), ["my-own-key"])
    assert "297 more" in first_screen(page) and "test_299[<b>[redacted]]" in first_screen(page)
    assert "my-own-key" not in page


@pytest.mark.parametrize(
    "alter",
    [
        lambda patch: patch.unlink(),
        lambda patch: patch.write_text(""),
        lambda patch: patch.write_text(PATCH.replace("a + b", "a * b")),
        lambda patch: patch.write_text(PATCH.replace("\n", "\r\n")),
    ],
)
def test_an_altered_patch_shows_in_the_list_the_page_and_the_comparison(tmp_path, alter):
    proven(tmp_path / "other")
    proven(tmp_path / "run", patch_sha256=digest(PATCH.encode()))
    with served(tmp_path) as client:
        assert client.get("runs/").text.count('data-status="proven"') == 2
        alter(tmp_path / "run/patch.diff")
        listing = client.get("runs/").text
        assert re.findall(r'data-status="(\w+)"', listing) == ["proven", "altered"]
        page = client.get(f"runs/{keys('runs', listing)[1]}/").text
        assert "Not the patch that was tested" in first_screen(page) and "ctxagent apply" not in page
        assert "Holds" not in page and "proof holds" not in page
        assert "Not the patch that was tested" in client.get("compare/", params={"run": keys("runs", listing)}).text


BEFORE = {
    "crlf.txt": b"one\r\ntwo\r\n",
    "gone.py": "print(1)\n",
    "old name.py": "moved = True\n",
    "run.sh": "true\n",
    "logo.png": b"\x89PNG\0\1",
    "test_a.py": "def test_kept():\n    assert 1\ndef test_gone():\n    assert 2\ndef test_moved():\n    assert 3\n",
}
AFTER = {
    "crlf.txt": b"one\r\ncaf\xe9 \r\nno end",
    "new name.py": "moved = True\n",
    "empty.py": "",
    "logo.png": b"\x89PNG\0\2",
    "test_a.py": "@pytest.mark.skip\ndef test_kept():\n    assert 1\n",
    "test_b.py": "def test_moved():\n    assert 3\n",
}


@pytest.fixture
def varied(tmp_path):
    """A checkout with every kind of change to a file, and git's patch of it."""
    repo = make_repo(tmp_path / "repo", BEFORE)
    for name in ("gone.py", "old name.py"):
        (repo / name).unlink()
    (write_files(repo, AFTER) / "run.sh").chmod(0o755)
    (repo / "link").symlink_to("run.sh")
    git(repo, "add", "--all")
    git(repo, "diff", "--cached", "--binary", "--find-renames=100%", f"--output={tmp_path / 'made.diff'}")
    return repo, (tmp_path / "made.diff").read_bytes()


def test_the_download_is_the_patch_as_git_apply_takes_it(tmp_path, varied):
    repo, patch = varied
    page = report_of(proven(tmp_path / "run", patch=patch))
    fresh = make_repo(tmp_path / "fresh", BEFORE)
    git(fresh, "apply", stdin=download_in(page))
    assert download_in(page) == patch and read_tree(fresh) == read_tree(repo)
    assert 'id="copy-patch"' not in page and "not UTF-8" in first_screen(page) and str(tmp_path) not in page


def test_an_imported_patch_gets_back_the_line_end_that_git_needs(tmp_path):
    log = mini_log("first")
    whole, log["info"]["submission"] = log["info"]["submission"], log["info"]["submission"].rstrip("\n")
    page = report_of(save_logs(tmp_path, [log]) / "0.traj.json")
    assert download_in(page) == whole.encode() and "No verdict" in first_screen(page)


def test_a_patch_with_a_secret_is_in_no_page_and_is_served_exactly(tmp_path):
    patch = PATCH.replace("a + b", "'ghp_" + "a1" * 18 + "'")
    report = report_of(proven(tmp_path / "my run", patch=patch))
    assert download_in(report) is None and "looks like a secret in 'a.py'" in first_screen(report)
    with served(tmp_path) as client:
        page = client.get("").text
        assert download_in(page) is None and "ghp_a1" not in page
        assert f"ctxagent apply '{tmp_path}/my run'" in first_screen(page)
        address = client.base_url.join(re.search(r'id="download" href="([^"]+)"', page)[1])
        assert client.get(address).content == patch.encode()
        (tmp_path / "my run/patch.diff").write_text(PATCH)
        assert client.get(address).status_code == 404


def labels_of(folder):
    return {file.path: [label.text for label in file.labels] for file in single_run(str(folder)).files}


def test_what_a_patch_does_to_files_and_tests_is_labelled(tmp_path, varied):
    run = proven(tmp_path / "run", patch=varied[1])
    assert labels_of(run) == {
        "crlf.txt": [],
        "empty.py": ["new file"],
        "gone.py": ["deleted"],
        "link": ["new file", "symbolic link"],
        "logo.png": ["binary"],
        "new name.py": ["moved from old name.py"],
        "run.sh": ["made executable"],
        "test_a.py": ["removes test_gone", "skips tests"],
        "test_b.py": ["new file"],
    }
    page = report_of(run)
    assert page.count(">removes test_gone<") == 2 and "test_a.py: removes test_gone" in first_screen(page)
    assert "Look before you merge" in first_screen(page)


@pytest.mark.parametrize(
    ("path", "lines", "labels"),
    [
        ("a.test.ts", ["-it('adds two', () => {", "-})"], ["removes adds two"]),
        ("a.test.ts", ["-it('adds', () => {", "+it.skip('adds', () => {"], ["skips tests"]),
        ("a_test.go", ["-func TestAdd(t *testing.T) {", "-}"], ["removes TestAdd"]),
        ("src/lib.rs", ["-    #[test]", "     fn adds() {"], ["removes adds"]),
        ("src/lib.rs", ["     #[test]", "+    #[ignore]", "     fn adds() {"], ["skips tests"]),
        ("src/lib.rs", ["-fn helper() {}"], []),
        ("AddTest.java", ["-  @Test", "-  void adds() {}"], ["removes adds"]),
        ("test_a.py", ["-def test_a():", "+# def test_a():"], ["removes test_a"]),
        ("test_a.py", ["-def test_a():", "+def test_a(tmp_path):"], []),
        ("test_a.py", [" def test_b():", "-    assert f() == 1", "+    assert f() == 2"], ["rewrites test_b"]),
        ("test_z.py", [" def test_b():", "-    assert f() == 1", "+    assert f() == 2"], []),
        ("db.py", ["-def test_connection():"], []),
    ],
)
def test_a_removed_test_is_told_in_each_language(tmp_path, path, lines, labels):
    old, new = (sum(line[0] != other for line in lines) for other in "+-")
    patch = "\n".join([f"--- a/{path}", f"+++ b/{path}", f"@@ -1,{old} +1,{new} @@", *lines, ""])
    assert labels_of(proven(tmp_path, patch=patch, changed_tests=["test_a.py::test_b"])) == {path: labels}


def test_a_run_of_check_has_no_parts_that_need_a_model(tmp_path):
    file = proven(tmp_path, evidence=[]) / "trajectory.jsonl"
    records = [line for line in file.read_text().splitlines() if json.loads(line)["type"] in ("start", "end")]
    file.write_text("\n".join(records))
    page = report_of(tmp_path)
    assert "Ready for your review" in first_screen(page) and download_in(page) == PATCH.encode()
    assert "Nothing is cited" not in page and 'id="timeline"' not in page
