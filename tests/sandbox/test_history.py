"""Which commits, tags and objects the `.git` of a sandbox holds, for each kind of repository."""

import asyncio
import contextlib
import os
import shutil
import time

import pytest

from ctxagent.sandbox.checkout import open_checkout
from ctxagent.sandbox.git import head_commit
from ctxagent.sandbox.history import find_history
from ctxagent.sandbox.snapshot import snapshot_of_commit, take_snapshot
from ctxagent.store import InputError
from support.repos import commit, git, git_in, make_repo, read_tree, write_files


@pytest.fixture
def repo(tmp_path):
    repo = make_repo(tmp_path / "repo", {"pkg/a.py": "one\n", "outside.txt": "OUTSIDE\n"})
    git(repo, "tag", "-am", "OUTSIDE too", "v1")
    commit(repo, "Only OUTSIDE", {"outside.txt": "OUTSIDE again\n"})
    git(repo, "tag", "light")
    commit(repo, "Third", {"pkg/a.py": "one\ntwo\n"})
    return repo


@pytest.fixture
def shown():
    with contextlib.ExitStack() as stack:

        def shown(folder, recorded=None, listener=lambda notice: None):
            files = stack.enter_context(contextlib.closing(take_snapshot(folder)))
            history = find_history(folder, head_commit(folder), recorded)
            return stack.enter_context(contextlib.closing(files.with_history(history, listener)))

        yield shown


def subjects(snapshot):
    return git_in(snapshot, "log", "--format=%s").splitlines()


def everything(snapshot):
    """Each object that any pack or loose file holds, and the bytes of every other file."""
    files = b"".join(read_tree(snapshot.git.start().result().folder).values()).decode(errors="replace")
    return git_in(snapshot, "cat-file", "--batch-all-objects", "--batch") + files


def state(repo):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in (repo / ".git").rglob("*")}


def test_a_clean_checkout_keeps_its_ids_and_tags(repo, shown):
    snapshot = shown(repo)
    for command in (["log", "--stat"], ["describe", "--dirty"], ["blame", "pkg/a.py"], ["tag", "-n"], ["status"]):
        assert git_in(snapshot, *command) == git(repo, *command)
    git_in(snapshot, "fsck", "--strict")


def test_nothing_but_the_ancestors_can_be_read_and_the_repository_is_not_written(repo, shown):
    here = head_commit(repo)
    commit(repo, "LATER", {"pkg/a.py": "one\ntwo\n" * 50 + "LATER\n"})
    later = head_commit(repo)
    shown(repo).git.start().result()  # The cache now holds the later commit.
    git(repo, "tag", "-am", "LATER", "v-LATER")
    git(repo, "branch", "LATER-branch")
    git(repo, "notes", "add", "-m", "LATER", here)
    git(repo, "reset", "--hard", here)
    git(repo, "replace", "--graft", "HEAD~", later)
    write_files(repo, {"pkg/a.py": "LATER stashed\n"})
    git(repo, "stash")
    git(repo, "--no-replace-objects", "gc", "--aggressive")
    write_files(repo, {"pkg/a.py": "LATER staged\n", "id_rsa": "LATER", ".git/hooks/pre-commit": "LATER"})
    git(repo, "add", "--all")
    write_files(repo, {"pkg/a.py": "one\ntwo\n"})
    git(repo, "hash-object", "-w", "--stdin", stdin=b"LATER dangling")
    git(repo, "remote", "add", "origin", "https://LATER.example/repo")
    before = state(repo)
    snapshot = shown(repo)
    assert subjects(snapshot) == ["Third", "Only OUTSIDE", "First"]
    assert "LATER" not in everything(snapshot) and later not in everything(snapshot)
    assert state(repo) == before


def test_uncommitted_changes_are_one_more_commit_with_no_clock_in_it(repo, shown):
    write_files(repo, {"new.py": "new\n"})
    (repo / "outside.txt").unlink()
    first = shown(repo)
    os.utime(repo / "new.py", (1e9, 1e9))
    second = shown(repo)
    assert first.root != second.root and git_in(first, "log") == git_in(second, "log")
    assert git_in(first, "show", "--name-status", "--format=%P %ct").split() == [
        *git(repo, "log", "-1", "--format=%H %ct").split(),
        *("A", "new.py", "D", "outside.txt"),
    ]
    assert git_in(first, "status", "--short") == ""


def test_a_later_commit_builds_on_the_cached_packs(repo, shown):
    packs = {path.name for path in shown(repo).git.start().result().folder.rglob("*.pack")}
    commit(repo, "Fourth", {"b.py": ""})
    snapshot = shown(repo)
    assert packs < {path.name for path in snapshot.git.start().result().folder.rglob("*.pack")}
    git_in(snapshot, "fsck", "--strict")


def test_a_sub_folder_has_its_own_history_and_nothing_from_outside(repo, shown):
    git(repo, "checkout", "-qb", "side", "HEAD~")
    commit(repo, "Side", {"pkg/b.py": "side\n"})
    git(repo, "checkout", "-q", "main")
    git(repo, "merge", "-qm", "Merge", "side")
    commit(repo, "OUTSIDE last", {"outside.txt": "OUTSIDE 3\n"})
    before = state(repo)
    snapshot = shown(repo / "pkg")
    options = ["log", "--topo-order", "--format=%s %an %ad"]
    assert git_in(snapshot, *options) == git(repo, *options, "--", "pkg")
    assert git_in(snapshot, "show", "v1:a.py") == git_in(snapshot, "show", "light:a.py") == "one\n"
    assert git_in(snapshot, "describe").startswith("v1-3-g")
    assert "outside" not in everything(snapshot).lower()
    assert state(repo) == before
    git_in(snapshot, "fsck", "--strict")


@pytest.mark.parametrize(
    ("options", "count"),
    [(["--depth=2"], 2), (["--filter=blob:none"], 3), (["--filter=tree:0"], 3), (["--shared"], 3)],
    ids=["shallow", "blobless", "treeless", "alternates"],
)
def test_clones_show_what_they_have_and_fetch_nothing(repo, shown, tmp_path, options, count, monkeypatch):
    monkeypatch.delenv("GIT_NO_LAZY_FETCH", raising=False)
    git(repo, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "-q", *options, str(repo) if options == ["--shared"] else f"file://{repo}", "clone")
    before = state(tmp_path / "clone")
    snapshot = shown(tmp_path / "clone")
    assert (len(subjects(snapshot)), git_in(snapshot, "status", "--short")) == (count, "")
    assert subjects(shown(tmp_path / "clone/pkg"))[0] == "Third"
    assert state(tmp_path / "clone") == before


def test_a_worktree_has_the_history_of_its_own_commit(repo, shown, tmp_path):
    git(repo, "worktree", "add", "-q", str(tmp_path / "old"), "HEAD~")
    assert subjects(shown(tmp_path / "old")) == ["Only OUTSIDE", "First"]


def test_submodules_stay_links_whose_files_are_there(repo, shown, tmp_path):
    for name in ("lib", "absent"):
        git(repo, "submodule", "add", str(make_repo(tmp_path / name, {"lib.py": name})), f"vendor/{name}")
    commit(repo, "Vendor", {})
    git(repo, "submodule", "deinit", "vendor/absent")
    snapshot = shown(repo)
    assert (subjects(snapshot)[0], git_in(snapshot, "status", "--short")) == ("Vendor", "")
    with contextlib.closing(snapshot_of_commit(repo, "HEAD")) as committed:
        assert committed.digest == snapshot.digest and committed.text("vendor/lib/lib.py") == "lib"


def test_sha256_repositories_keep_their_ids_and_the_usual_digest(shown, tmp_path):
    files = {"pkg/a.py": "one\n"}
    git(write_files(tmp_path / "new", files), "init", "-q", "--object-format=sha256")
    commit(tmp_path / "new", "First", {})
    snapshot = shown(tmp_path / "new")
    assert git_in(snapshot, "rev-parse", "HEAD").strip() == head_commit(tmp_path / "new")
    assert snapshot.digest == git(make_repo(tmp_path / "old", files), "write-tree").strip()
    assert subjects(shown(tmp_path / "new/pkg")) == ["First"]


def test_folders_without_a_commit_get_a_single_one(repo, shown, tmp_path):
    git(write_files(tmp_path / "fresh", {"a": ""}), "init", "-q")
    write_files(repo, {"untracked/a": ""})
    logs = {git_in(shown(folder), "log") for folder in (tmp_path / "fresh", repo / "untracked")}
    assert len(logs) == 1 and logs.pop().count("commit ") == 1


def test_a_replay_gets_the_tags_and_the_depth_that_the_run_had(repo, shown, tmp_path):
    git(tmp_path, "clone", "-q", "--depth=2", f"file://{repo}", "clone")
    run = shown(tmp_path / "clone")
    git(repo, "tag", "added-since")
    replay = shown(repo, run.git.history.record())
    assert git_in(replay, "log", "--decorate") == git_in(run, "log", "--decorate")


def test_a_run_of_format_1_finds_its_git_folder_among_the_files(repo, shown):
    with contextlib.closing(shown(repo).as_in_format_1()) as snapshot:
        blob = snapshot.blobs["pkg/a.py"][1]
        assert b"one\ntwo\n" in (snapshot.root / ".git/objects" / blob[:2] / blob[2:]).read_bytes()
        assert git(snapshot.root, "log", "--format=%s") == "The repository as the issue found it\n"
        assert git(snapshot.root, "diff-files") == ""


def test_a_history_that_cannot_be_read_is_left_out_with_a_warning(repo, shown):
    lost = git(repo, "rev-parse", "HEAD~").strip()
    git(repo, "tag", "-d", "v1", "light")
    (repo / ".git/objects" / lost[:2] / lost[2:]).unlink()
    notices = []
    snapshot = shown(repo, listener=notices.append)
    asyncio.run(snapshot.git.built())
    assert len(subjects(snapshot)) == 1 and "git fsck" in notices[-1].text


def test_a_url_is_cloned_with_its_history_if_that_is_asked_for(repo, shown):
    with open_checkout(f"file://{repo}", git(repo, "rev-parse", "HEAD~").strip(), history=True) as checkout:
        snapshot = shown(checkout.folder)
        assert subjects(snapshot) == ["Only OUTSIDE", "First"] and git_in(snapshot, "tag").split() == ["light", "v1"]


def test_a_snapshot_of_a_commit_has_the_files_of_a_checkout(repo):
    commit(repo, "Line ends", {".gitattributes": "*.py eol=crlf\npkg/a.py export-ignore\n"})
    commit(repo, "Later", {"pkg/a.py": "later\n"})
    write_files(repo, {".gitattributes": "", "pkg/untracked.py": ""})
    git(repo, "config", "core.splitIndex", "true")
    before = state(repo)
    with contextlib.closing(snapshot_of_commit(repo / "pkg", "HEAD~")) as snapshot:
        assert (snapshot.paths, snapshot.text("a.py")) == (["a.py"], "one\r\ntwo\r\n")
        assert subjects(snapshot)[1:] == ["Third", "First"]
    assert state(repo) == before
    with pytest.raises(InputError, match="has no commit '--all'"):
        snapshot_of_commit(repo, "--all")


def test_closing_a_snapshot_stops_the_work_on_its_history(repo, shown):
    snapshot = shown(repo)
    building = snapshot.git.start()
    snapshot.close()
    assert building.done()
    assert len(subjects(shown(repo))) == 3


def test_git_sees_an_edit_of_the_same_size_and_second_that_came_before_its_folder_was_built(repo, tmp_path):
    time.sleep(1.1 - time.time() % 1)
    with contextlib.closing(take_snapshot(write_files(repo, {"pkg/a.py": "old\n"}))) as snapshot:
        tree = write_files(shutil.copytree(snapshot.root, tmp_path / "tree"), {"pkg/a.py": "new\n"})
        time.sleep(1)
        shutil.copytree(snapshot.git.start().result().folder, tree / ".git", dirs_exist_ok=True)
    assert "pkg/a.py" in git(tree, "status", "--short")
