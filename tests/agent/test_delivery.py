"""Where the repository and the issue come from, and where the patch goes."""

import subprocess

import pytest

from ctxagent.agent import Delivery
from ctxagent.agent.delivery import apply_command
from ctxagent.store import InputError
from support.actions import CALC, ISSUE, WHOLE_FIX, fix, view
from support.repos import git, make_repo, write_files
from support.servers import Http, JsonServer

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
    submit = ("submit", {"summary": "``` @everyone <img src=x>", "proof": "o3"})
    result = run(
        *WHOLE_FIX[:3], submit, repo=REMOTE if cloned else repo, issue=7, delivery=Delivery(pull_request=True)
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
