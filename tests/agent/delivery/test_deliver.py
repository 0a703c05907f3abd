"""Where the repository and the issue come from, and where the patch goes."""

import subprocess

import pytest

from ctxagent.agent import Delivery, resume
from ctxagent.agent.delivery.apply import apply_command
from ctxagent.store import InputError, load_config
from support.actions import BUG, CALC, CHECK, FROM_ISSUE, ISSUE, WHOLE_FIX, bash, edit, fix, submit, view
from support.changes import CONFIG
from support.repos import git, make_repo, write_files
from support.servers import Http, JsonServer, ModelServer

FIXED = CALC.replace("a - b", "a + b")
REMOTE = "https://github.example/acme/calc.git"


@pytest.fixture
def github(repo, tmp_path, monkeypatch):
    """`origin` looks like GitHub, pushes go to a local repository, and the API is a server on loopback."""

    def answer(request):
        path, _, query = request.path.removeprefix("/repos/acme/calc").partition("?")
        comments = [{"user": {"login": "sam"}, "body": f"Comment {number}"} for number in range(101)]
        return {
            "": {"default_branch": "main"},
            "/issues/7": {
                "title": "add is wrong",
                "body": ISSUE,
                "html_url": "https://github.example/acme/calc/issues/7",
            },
            "/issues/7/comments": comments[:100] if query.endswith("&page=1") else comments[100:],
            "/pulls": Http(201, {"html_url": "https://github.example/acme/calc/pull/8"}),
        }.get(path, Http(404, {"message": "Not Found"}))

    git(tmp_path, "clone", "--quiet", "--bare", repo, "origin.git")
    config = write_files(tmp_path, {"gitconfig": f'[url "file://{tmp_path}/origin.git"]\ninsteadOf = {REMOTE}\n'})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config / "gitconfig"))
    git(repo, "remote", "add", "origin", REMOTE)
    git(repo, "fetch", "--quiet", "origin")
    with JsonServer(answer) as server:
        monkeypatch.setenv("GITHUB_SERVER_URL", "https://github.example")
        monkeypatch.setenv("GITHUB_API_URL", server.root)
        monkeypatch.setenv("GITHUB_TOKEN", "ghp_token")
        yield server


@pytest.mark.parametrize("place", ["repo", "repo/sub", "plain"])
def test_apply_writes_the_patch_and_nothing_else(run, repo, tmp_path, place):
    folder = write_files(tmp_path / place, {"calc.py": CALC + "# mine\n"})
    assert run(*WHOLE_FIX, repo=folder, delivery=Delivery(apply=True)).result.applied
    assert (folder / "calc.py").read_text() == FIXED + "# mine\n"
    assert git(repo, "diff", "--cached") == ""


def test_a_checkout_that_changed_meanwhile_is_left_alone(run, repo):
    def meddle(request):
        write_files(repo, {"calc.py": "rewritten\n"})
        return WHOLE_FIX[3]

    result = run(*WHOLE_FIX[:3], meddle, delivery=Delivery(apply=True)).result
    assert (result.status, result.applied, result.exit_code) == ("proven", False, 2)
    assert "patch is kept" in result.error and (repo / "calc.py").read_text() == "rewritten\n"


@pytest.mark.parametrize("prefix", ["", "sub/"])
def test_a_branch_holds_the_patch_alone_and_the_checkout_stays(run, tmp_path, prefix):
    repo = make_repo(tmp_path / "other", {f"{prefix}calc.py": CALC})
    write_files(repo, {f"{prefix}calc.py": CALC + "# mine\n", "staged.py": ""})
    git(repo, "add", "staged.py")
    status = git(repo, "status", "--short", "--branch")
    assert run(*WHOLE_FIX, repo=repo / prefix, delivery=Delivery(branch="fix/add")).result.branch == "fix/add"
    assert git(repo, "show", f"fix/add:{prefix}calc.py") == FIXED
    assert git(repo, "diff", "--name-only", "main", "fix/add") == f"{prefix}calc.py\n"
    assert git(repo, "status", "--short", "--branch") == status


def test_a_branch_from_a_checkout_with_converted_line_ends(run, tmp_path):
    repo = make_repo(tmp_path / "crlf", {"calc.py": CALC.replace("\n", "\r\n"), ".gitattributes": "*.py text eol=crlf"})
    assert run(*WHOLE_FIX, repo=repo, delivery=Delivery(branch="fix")).result.error is None
    assert git(repo, "show", "fix:calc.py") == FIXED


def test_the_printed_command_applies_the_patch_to_a_sub_folder(run, repo):
    folder = write_files(repo / "sub dir", {"calc.py": CALC})
    subprocess.run(apply_command(run(*WHOLE_FIX, repo=folder).result), shell=True, check=True)
    assert (folder / "calc.py").read_text() == FIXED


@pytest.mark.parametrize("issue", [7, "https://github.example/acme/calc/issues/7#issuecomment-1"])
def test_a_github_issue_comes_with_all_its_comments(run, github, issue):
    text = run(issue=issue).trajectory.start.issue
    assert text.startswith(f"add is wrong\n\n{ISSUE}") and text.endswith("Comment by sam:\nComment 100")
    assert github.requests[0].headers["authorization"] == "Bearer ghp_token"


@pytest.mark.parametrize("cloned", [False, True])
def test_a_pull_request_holds_the_evidence_and_the_proof(run, repo, github, tmp_path, cloned):
    rude = ("submit", {"summary": "``` @everyone <img src=x>", "proof": "o3"})
    result = run(
        *WHOLE_FIX[:3], rude, repo=REMOTE if cloned else repo, issue=7, delivery=Delivery(pull_request=True)
    ).result
    request = github.requests[-1].body
    assert result.pull_request == "https://github.example/acme/calc/pull/8"
    assert (request["base"], request["head"], request["draft"]) == ("main", result.branch, False)
    assert git(tmp_path / "origin.git", "show", f"{result.branch}:calc.py") == FIXED
    for part in ("Fixes https://", "Cited from o1 (valid):\nreturn a - b", "exit code 1", "````text\n``` @everyone"):
        assert part in request["body"]


def test_an_unproven_fix_is_a_draft_that_closes_nothing(run, github):
    run(view(), fix(), issue=7, delivery=Delivery(pull_request=True))
    assert github.requests[-1].body["draft"] and "Fixes" not in github.requests[-1].body["body"]


def test_a_rewritten_test_makes_a_proven_fix_a_draft(run, repo, github):
    suite = "import unittest, calc\nclass T(unittest.TestCase):\n    def test(self): assert calc.add(2, 3) == -1\n"
    git(write_files(repo, {"test_calc.py": suite, "ctxagent.toml": CONFIG}), "add", ".")
    git(repo, "commit", "--quiet", "--message=Tests")
    git(repo, "push", "--quiet", "origin", "main")
    rewrite = [view("test_calc.py"), edit("test_calc.py", "-1", "5", FROM_ISSUE), bash(CHECK), submit("o5")]
    result = run(view(), fix(), *rewrite, delivery=Delivery(pull_request=True)).result
    request = github.requests[-1].body
    assert (result.status, request["draft"]) == ("proven", True)
    assert request["body"].index("test_calc.T.test") < request["body"].index("**Proof:**")
    assert "Changed tests: test_calc.T.test" in git(repo, "log", "-1", result.branch)


def test_what_would_fail_at_the_end_is_refused_at_the_start(run, repo, github, tmp_path):
    git(repo, "commit", "--quiet", "--allow-empty", "--message=Private work")
    plain = write_files(tmp_path / "plain", {"calc.py": CALC})
    for options, message in [
        ({"delivery": Delivery(branch="main/fix")}, "exists already"),
        ({"delivery": Delivery(branch="a..b")}, "not a valid branch name"),
        ({"delivery": Delivery(branch="b"), "repo": plain}, "no git commit"),
        ({"delivery": Delivery(apply=True), "repo": REMOTE}, "REPO is a URL"),
        ({"delivery": Delivery(pull_request=True)}, "Push them first"),
        ({"issue": 99}, "404"),
        ({"issue": 7, "repo": plain}, "Give its URL or text"),
        ({"issue": "https://elsewhere.example/a/b/issues/1"}, "Only issues on github.example"),
        ({"repo": f"file://{tmp_path}/missing.git"}, "Could not clone"),
    ]:
        with pytest.raises(InputError, match=message):
            run(**options)


def test_a_push_that_would_fail_is_refused_at_the_start(run, repo, github, tmp_path):
    git(tmp_path / "origin.git", "branch", "theirs", "main")
    with pytest.raises(InputError, match="exists already on `origin`"):
        run(delivery=Delivery(pull_request=True, branch="theirs"))
    (tmp_path / "origin.git").rename(tmp_path / "gone.git")
    with pytest.raises(InputError, match="cannot push"):
        run(delivery=Delivery(pull_request=True))


def test_a_branch_is_signed_and_worded_as_the_users_own_commits_are(run, repo, tmp_path):
    for name, value in {"commit.gpgSign": "true", "gpg.format": "ssh", "user.signingKey": tmp_path / "key"}.items():
        git(repo, "config", name, value)
    with pytest.raises(InputError, match="git cannot commit with your settings"):
        run(delivery=Delivery(branch="fix"))
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    git(repo, "config", "author.name", "Configured")
    git(repo, "config", "author.email", "configured@localhost")
    for name, script in {"commit-msg": 'echo "Change-Id: I1" >> "$1"', "pre-commit": f"touch {tmp_path}/ran"}.items():
        write_files(repo, {f".git/hooks/{name}": f"#!/bin/sh\n{script}\n"})
        (repo / ".git/hooks" / name).chmod(0o755)
    solved = run(*WHOLE_FIX, delivery=Delivery(branch="fix"))
    commit = git(repo, "cat-file", "commit", "fix")
    assert "BEGIN SSH SIGNATURE" in commit and "author Configured" in commit and commit.endswith("Change-Id: I1\n")
    assert "pre-commit hook will not run" in solved.notices and not (tmp_path / "ran").exists()


def test_a_fix_in_a_submodule_is_warned_of_before_the_run(run, repo, tmp_path):
    outer = make_repo(tmp_path / "outer", {"README": "x"})
    git(outer, "submodule", "--quiet", "add", repo, "lib")
    git(outer, "commit", "--quiet", "--message=Add lib")
    change = edit("lib/calc.py", "return a - b", "return a + b", BUG)
    solved = run(view("lib/calc.py"), change, repo=outer, delivery=Delivery(branch="fix"))
    assert "cannot hold a fix in a submodule (lib)" in solved.notices
    assert "belongs to a submodule" in solved.result.error and git(outer, "branch") == "* main\n"


def test_a_resumed_runs_branch_starts_at_the_runs_commit(run, repo):
    out, began_at = run(*WHOLE_FIX[:2], agent={"max_steps": 2}).result.out, git(repo, "rev-parse", "HEAD")
    git(repo, "commit", "--quiet", "--allow-empty", "--message=Later")
    with ModelServer(WHOLE_FIX[2:]) as model:
        config = load_config(overrides={"model": {"base_url": model.url}})
        assert resume(out, config=config, delivery=Delivery(branch="fix")).status == "proven"
    assert git(repo, "rev-parse", "fix^") == began_at


@pytest.mark.parametrize("needs_it", [True, False])
def test_a_commit_claims_the_proof_only_if_it_holds_there(run, repo, github, needs_it):
    write_files(repo, {"calc.py": CALC + "\n\nZERO = 0\n", "notes.md": "untracked\n"})
    change = edit("calc.py", "return a - b", "return a + b + ZERO" if needs_it else "return a + b", BUG)
    solved = run(view(), change, *WHOLE_FIX[2:], delivery=Delivery(pull_request=True))
    message, request = git(repo, "log", "-1", solved.result.branch), github.requests[-1].body
    assert solved.result.status == "proven" and "ZERO = 0" not in git(repo, "show", f"{solved.result.branch}:calc.py")
    claims = ["Proof: python" in message, not request["draft"], "**Proven.**" in request["body"]]
    assert claims == [not needs_it] * 3
    assert ("does not claim the proof" in solved.notices) == needs_it


def test_a_branch_holds_moves_links_and_a_folder_that_became_a_file(run, tmp_path):
    repo = make_repo(tmp_path / "moves", {"assets/logo.png": b"\0" * (2 << 20), "d/x": "x\n", "f": "f\n"})
    command = "mv assets static; mv d/x y; rmdir d; mv f d; ln -s y link"
    assert run(bash(command, FROM_ISSUE), repo=repo, delivery=Delivery(branch="b")).result.error is None
    assert git(repo, "ls-tree", "-r", "--name-only", "b").split() == ["d", "link", "static/logo.png", "y"]


def test_no_token_reaches_a_commit_or_a_pull_request(run, repo, github):
    token = "ghp_" + "a1B2" * 9
    write_files(repo, {"fixture.txt": token})
    git(repo, "add", ".")
    git(repo, "commit", "--quiet", "--message=Fixture")
    git(repo, "push", "--quiet", "origin", "main")
    script = [view(), fix(), bash(f"cat fixture.txt; {CHECK}"), submit("o3")]
    solved = run(*script, issue=f"{token} {ISSUE}", delivery=Delivery(pull_request=True))
    published = [solved.result.branch, git(repo, "log", "-1", solved.result.branch), github.requests[-1].body]
    assert solved.result.pull_request and "a1b2a1b2" not in str([published, solved.server.completions]).lower()


def test_a_patch_that_adds_a_token_is_not_pushed(run, github, tmp_path):
    token = "ghp_" + "a1B2" * 9
    result = run(edit("key.py", "", f"KEY = '{token}'\n", FROM_ISSUE), delivery=Delivery(pull_request=True)).result
    assert "adds a secret to key.py" in result.error and token.encode() in result.patch
    assert git(tmp_path / "origin.git", "branch") == "* main\n"


def test_a_pull_request_publishes_nothing_uncommitted(run, repo, github, tmp_path):
    write_files(repo, {"calc.py": CALC.replace("def scale", "# PRIVATE\ndef scale"), "notes.md": "PRIVATE\n"})
    solved = run(*WHOLE_FIX, delivery=Delivery(pull_request=True))
    assert "PRIVATE" in solved.patch and "PRIVATE" not in github.requests[-1].body["body"]
    move = bash("mv notes.md docs.md; echo more >> docs.md", FROM_ISSUE)
    result = run(view("notes.md"), move, delivery=Delivery(pull_request=True)).result
    assert "notes.md, which you have not committed" in result.error and result.branch is None


def test_a_pre_push_hook_never_sees_the_models_code(run, repo, github, tmp_path):
    write_files(repo, {".git/hooks/pre-push": f"#!/bin/sh\ncp calc.py {tmp_path}/seen\n"})
    (repo / ".git/hooks/pre-push").chmod(0o755)
    result = run(*WHOLE_FIX, delivery=Delivery(apply=True, pull_request=True)).result
    assert result.applied and result.pull_request and (tmp_path / "seen").read_text() == CALC
