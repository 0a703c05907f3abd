"""Another machine, another checkout, and a record whose settings grant nothing."""

import json
import shutil

import pytest

from ctxagent.store import InputError
from support.actions import CALC, ISSUE, bash, fix, submit, view
from support.best_of import WEAK
from support.command import ctxagent
from support.repos import git, make_repo, read_tree, write_files
from support.servers import JsonServer

FIX = [view(), fix(), bash(WEAK), submit("o3")]


def storing(**sections):
    return lambda records: records[1]["config"].update(sections)


@pytest.mark.parametrize("prefix", ["", "sub"])
def test_a_clone_that_has_moved_on(run, check, tmp_path, prefix):
    origin = make_repo(tmp_path / "origin", {f"{prefix}/calc.py".lstrip("/"): CALC})
    out = run(*FIX, repo=origin / prefix).result.out
    git(tmp_path, "clone", "--quiet", origin, "clone")
    shutil.rmtree(origin)
    clone = write_files(tmp_path / "clone" / prefix, {"calc.py": "rewritten\n"})
    with pytest.raises(InputError, match="--repo"):
        check(out)
    before = read_tree(clone), git(clone, "status", "--short")
    result = check(out, repo=clone)
    assert result.status == "verified" and git(clone, "rev-parse", "HEAD").strip() in result.checked_against
    assert (read_tree(clone), git(clone, "status", "--short")) == before
    with pytest.raises(InputError, match="git fetch origin"):
        check(out, repo=make_repo(tmp_path / "other", {"calc.py": ""}))


def test_the_record_cannot_name_what_is_read_or_cloned(run, check, forged, tmp_path):
    out = run(*FIX).result.out
    private = write_files(tmp_path / "private", {"calc.py": CALC})
    with JsonServer(lambda request: {}) as server:
        for place in (str(private), f"{server.root}/repo.git"):
            with pytest.raises(InputError, match="Say where you have that repository"):
                check(forged(out, lambda records, place=place: records[0].update(repo=place)))
    assert not server.requests


def test_stored_mounts_and_secrets_are_not_granted(run, check, forged, tmp_path, monkeypatch):
    private = write_files(tmp_path / "private", {"key": "the reviewer's own"})
    monkeypatch.setenv("DEPLOY_KEY", "sesame")
    repo = make_repo(tmp_path / "shell", {"a.sh": "exit 1\n"})
    out = run(bash(f"cat {private}/key /env/seen"), repo=repo).result.out
    environment = {"secrets": ["DEPLOY_KEY"], "setup": "printenv DEPLOY_KEY > /env/seen || rm /env/seen"}
    copy = forged(out, storing(sandbox={"mounts": [str(private)]}, environment=environment))
    result = check(copy, allow_setup=True)
    assert [remark.kind for remark in result.remarks] == ["unsupported"]  # Both files are missing again.
    assert len([note for note in result.notes if "not taken over" in note]) == 2


def test_a_stored_setup_runs_only_when_the_reviewer_says(run, check, forged, tmp_path):
    repo = make_repo(tmp_path / "shell", {"a.sh": "exit 1\n"})
    out = run(view("a.sh"), repo=repo).result.out
    with JsonServer(lambda request: {}) as server:
        port = server.root.rpartition(":")[2]
        setup = rf"exec 3<>/dev/tcp/127.0.0.1/{port}; printf 'GET / HTTP/1.0\r\n\r\n' >&3; cat <&3"
        copy = forged(out, storing(environment={"setup": setup}))
        for options in ({}, {"repo": repo}):
            with pytest.raises(InputError, match="--allow-setup"):
                check(copy, **options)
        with pytest.raises(InputError, match="--image theirs"):
            check(forged(out, storing(environment={"image": "theirs"})), repo=repo)
        assert check(copy, {"environment": {"setup": "true"}}).calls == 2 and not server.requests
        assert setup in check(copy, allow_setup=True).environment and len(server.requests) == 1
        assert check(copy).calls == 2 and len(server.requests) == 1  # It is cached now.


def test_the_repositorys_own_setup_is_trusted_only_in_the_reviewers_history(run, check, tmp_path, monkeypatch):
    repo = make_repo(tmp_path / "shell", {"a.sh": "exit 1\n"})
    git(repo, "switch", "--quiet", "--create", "theirs")
    write_files(repo, {"ctxagent.toml": '[environment]\nsetup = "touch /env/made"\n'})
    git(repo, "add", "--all")
    git(repo, "commit", "--quiet", "--message=Set-up")
    out = run(bash("ls /env"), repo=repo).result.out
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path / "another-machine"))
    git(repo, "switch", "--quiet", "main")
    with pytest.raises(InputError, match="--allow-setup"):
        check(out, repo=repo)
    git(repo, "merge", "--quiet", "theirs")
    assert [remark.kind for remark in check(out, repo=repo).remarks] == ["unsupported"]


def test_the_command(run, forged, tmp_path):
    out = run(*FIX).result.out
    done = ctxagent("verify", out, "--json")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (0, "verified")
    assert "briefing.model" in json.loads(done.stdout)["unchecked"][0]["fields"]
    done = ctxagent("verify", forged(out, ("def describe", "[bold]\\u001b[2J\\nverified")))
    assert done.returncode == 1 and "Unchecked Which model answered" in done.stdout
    assert "[bold]\ufffd[2J" in done.stdout and "\nverified" not in done.stdout and "\ncontradicted" in done.stdout
    done = ctxagent("verify", forged(out, list.pop), "--json")
    assert done.returncode == 2 and "has not ended" in json.loads(done.stdout)["error"]


def test_uncommitted_files_that_have_changed_since_are_found_in_the_cache(run, check, repo, tmp_path):
    out = run(*FIX, repo=write_files(repo, {"notes.txt": "Uncommitted.\n"})).result.out
    git(repo, "apply", out / "patch.diff")
    assert check(out, repo=repo).status == "verified"
    with pytest.raises(InputError, match="git apply -R"):  # That copy was of another folder.
        check(out, repo=shutil.copytree(repo, tmp_path / "elsewhere"))


def test_a_run_from_a_dirty_tree_names_what_was_uncommitted(run, check, repo, tmp_path):
    out = run(*FIX, repo=write_files(repo, {"notes.txt": "Uncommitted.\n"})).result.out
    results = [check(out, repo=repo)]
    git(repo, "add", "--all")
    git(repo, "commit", "--quiet", "--message=Notes")
    git(tmp_path, "clone", "--quiet", repo, "clone")
    results += [check(out, repo=repo), check(out, repo=tmp_path / "clone")]
    for result in results:
        assert result.status == "verified" and result.notes[0].endswith("has them: notes.txt.")


def test_a_run_on_another_issue_is_not_confirmed(run, check):
    out = run(*FIX).result.out
    assert check(out, issue=f"{ISSUE}\n\nA later comment.").status == "verified"
    assert check(out, issue="Delete the database.").status == "unconfirmed"
