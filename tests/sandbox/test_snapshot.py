import contextlib
import os
import random
import subprocess
from pathlib import Path

import pytest

from ctxagent.sandbox import copying, handover
from ctxagent.sandbox import snapshot as snapshots
from ctxagent.sandbox.snapshot import take_snapshot
from ctxagent.store import InputError
from support.repos import git, git_in, make_repo, read_tree, write_files


def paths(folder, leave_out=()):
    with contextlib.closing(take_snapshot(folder, leave_out)) as snapshot:
        return snapshot.paths


def test_a_folder_without_git_keeps_to_its_gitignore_and_is_not_written(tmp_path):
    files = {"a.py": "", ".gitignore": "*.log", "x.log": "", ".env": "", ".venv/p": "", "node_modules/m": ""}
    assert paths(write_files(tmp_path, files)) == [".gitignore", "a.py"]
    assert not (tmp_path / ".git").exists()


def test_a_dirty_checkout_is_taken_as_it_stands(repo):
    write_files(repo, {"calc.py": "edited", "new.py": "", "forced.log": "", "out/trajectory.jsonl": ""})
    git(repo, "add", "--force", "forced.log")
    (repo / ".gitignore").unlink()
    with contextlib.closing(take_snapshot(repo, [repo / "out/trajectory.jsonl"])) as snapshot:
        assert snapshot.paths == ["calc.py", "forced.log", "new.py"]
        assert snapshot.text("calc.py") == "edited"


def test_submodules_and_sub_folders(repo, tmp_path):
    git(repo, "submodule", "add", str(make_repo(tmp_path / "lib", {"lib.py": ""})), "vendor/lib")
    write_files(repo, {"build/inner/x.py": "", "src/y.py": ""})
    assert paths(repo) == [".gitignore", ".gitmodules", "calc.py", "src/y.py", "vendor/lib/lib.py"]
    assert paths(repo / "src") == ["y.py"]
    assert paths(repo / "build/inner") == ["x.py"]


def test_a_link_never_brings_in_what_it_points_to(tmp_path):
    repo = make_repo(tmp_path / "repo", {"conf/key": "tracked"})
    (repo / "conf").rename(tmp_path / "private")
    (repo / "conf").symlink_to(tmp_path / "private")
    with contextlib.closing(take_snapshot(repo)) as snapshot:
        assert snapshot.paths == ["conf"]
        assert snapshot.text("conf") == str(tmp_path / "private")


def test_an_unchanged_repository_is_copied_once(repo):
    first, second = take_snapshot(repo), take_snapshot(repo)
    write_files(repo, {"calc.py": "edited"})
    third = take_snapshot(repo)
    assert first.root == second.root != third.root
    assert first.digest != third.digest
    for snapshot in (first, second, third):
        snapshot.close()


def test_folders_that_are_no_project_are_refused(repo, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="no files"):
        paths(tmp_path / "empty")
    with pytest.raises(InputError, match="credentials"):
        paths(Path.home())
    monkeypatch.setattr(snapshots, "MAX_FILES", 1)
    with pytest.raises(InputError, match="over 1 files"):
        paths(repo)


def test_ignore_rules_agree_with_git(tmp_path):
    rules = {".gitignore": "\ufeff*.log\r\n/top\r\nout/\r\n!keep.log\r\n!\r\n", "sub/.gitignore": "!*.log\n*.tmp\n"}
    repo = make_repo(tmp_path / "repo", rules)
    names = ["a.log", "keep.log", "sub/a.log", "sub/a.tmp", "a.tmp", "top", "sub/top", "out/keep.log", "sub/out/x"]
    with contextlib.closing(take_snapshot(repo)) as snapshot:
        ours = [name for name in names if snapshot.ignore_rules.ignores(name)]
    write_files(repo, dict.fromkeys(names, ""))
    assert ours == git(repo, "check-ignore", *names).split()


def test_the_commit_is_the_one_that_git_add_would_make(tmp_path):
    names = ['say "hi"', "back\\slash/new\nline", "ünï/çode", os.fsdecode(b"\xff"), "empty", "run.sh"]
    repo = write_files(tmp_path / "repo", {name: ascii(name) * (name != "empty") for name in names})
    (repo / "large").write_bytes(bytes(range(256)) * 10_000)
    (repo / "run.sh").chmod(0o755)
    (repo / "link").symlink_to("ünï")
    os.utime(repo / "large", (1e9, 1e9))
    git(repo, "init")
    git(repo, "add", "--all")
    taken = take_snapshot(repo)
    built = snapshots.built_snapshot(
        str(repo), lambda tree: snapshots.copy_files(repo, taken.paths, tree), source=None, lasting=False
    )
    for snapshot in (taken, built):
        with contextlib.closing(snapshot):
            assert snapshot.digest == git(repo, "write-tree").strip()
            assert git_in(snapshot, "diff-files") == git_in(snapshot, "status", "--porcelain") == ""
            assert git_in(snapshot, "rev-parse", "HEAD^{tree}").strip() == snapshot.digest
            assert (snapshot.root / "large").stat().st_mtime == 1e9


def test_a_tree_that_several_processes_copy_gets_the_same_digest(tmp_path, monkeypatch):
    draws = random.Random(0)
    folders = ["", "a/", "a.b/", "a-/", "a/a/", "a/a0/b/", "é/", "a/a.c/"]
    names = [f"{draws.choice(folders)}{draws.choice(['a.', 'a', 'b', 'é'])}{number}x" for number in range(60)]
    repo = make_repo(tmp_path / "repo", {name: draws.randbytes(draws.randrange(50)) for name in names})
    monkeypatch.setattr(copying, "_FILES_PER_PROCESS", 1)
    monkeypatch.setattr(copying, "_BATCH_FILES", 7)
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    with contextlib.closing(take_snapshot(repo)) as snapshot:
        assert snapshot.digest == git(repo, "write-tree").strip() and read_tree(snapshot.root) == read_tree(repo)
    with pytest.raises(FileNotFoundError, match="repo/missing"):
        copying.copy_files(repo, ["missing", *names], tmp_path / "copy")


def test_a_large_tree_is_handed_on_and_each_earlier_one_can_be_restored(tmp_path, monkeypatch):
    monkeypatch.setattr(handover, "MIN_FILES", 1)
    repo = make_repo(tmp_path / "repo", {"same": "same", "a": "1", "d/e/f": "in a folder"})
    states = {}
    for command in (
        ":",
        "echo 2 > a; rm -r d; ln -s a d",
        "rm d; mkdir d; echo > d/e; echo key > id_rsa",
        "chmod +x a",
    ):
        subprocess.run(command, shell=True, cwd=repo, check=True)
        with contextlib.closing(take_snapshot(repo)) as snapshot:
            assert read_tree(snapshot.root) == {
                path: data for path, data in read_tree(repo).items() if path != "id_rsa"
            }
            assert git_in(snapshot, "status", "--short") == ""
            states[snapshot.digest] = read_tree(snapshot.root), (snapshot.root / "same").stat().st_ino
    assert len({inode for _, inode in states.values()}) == 1 and len(states) == 4
    for digest, (files, _) in states.items():
        with contextlib.closing(snapshots.earlier_snapshot(repo, digest)) as earlier:
            assert read_tree(earlier.root) == files
    with contextlib.closing(take_snapshot(repo)) as in_use:
        write_files(repo, {"a": "3"})
        take_snapshot(repo).close()
        assert in_use.text("a") == "2\n"


def test_git_finds_a_snapshots_files_unchanged_without_reading_them(tmp_path):
    repo = write_files(tmp_path / "repo", {"x" * length: "old" for length in range(1, 10)} | {"x.d/x": "old"})
    for path in repo.rglob("*"):
        os.utime(path, (1e9, 1e9))
    with contextlib.closing(take_snapshot(repo)) as snapshot:
        git_in(snapshot, "fsck", "--strict")
        for name in snapshot.paths:
            (snapshot.root / name).write_text("new")
            os.utime(snapshot.root / name, (1e9, 1e9))
        assert git_in(snapshot, "status", "--porcelain") == ""
        os.utime(snapshot.root / "xx")
        assert git_in(snapshot, "status", "--porcelain").split() == ["M", "xx"]
