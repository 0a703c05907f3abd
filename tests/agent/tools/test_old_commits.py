"""Whole runs that look into the git history."""

import asyncio
import json

import pytest

from ctxagent.agent import resume
from ctxagent.agent.verify.verify import Reviewer, verify
from ctxagent.store import load_config, read_trajectory
from support.actions import CALC, CHECK, FROM_ISSUE, bash, cite, edit, fix, submit, view
from support.repos import commit, git, make_repo
from support.servers import ModelServer

SOUND = CALC.replace("a - b", "a + b")
THE_FIX = "-    return a - b\n+    return a + b\n"


@pytest.fixture
def repo(tmp_path):
    repo = make_repo(tmp_path / "repo", {"calc.py": SOUND, "old/only.py": "gone = True\n"})
    git(repo, "tag", "good")
    commit(repo, "Add notes", {"notes.txt": "1\n"})
    git(repo, "rm", "-qr", "old")
    commit(repo, "Drop the old code", {"notes.txt": "2\n"})
    commit(repo, "Speed up add", {"calc.py": CALC})
    commit(repo, "Add more", {"new/more.py": "more = True\n"})
    return repo


def verified(folder):
    return asyncio.run(verify(folder, Reviewer(config=load_config())))


def refusals(solved):
    return [finding.code for reply in solved.replies.values() for finding in reply.findings]


def test_a_bisection_over_several_commands_needs_no_evidence_and_verifies(run, repo):
    solved = run(
        view(),
        bash("git log --decorate; git bisect start HEAD good"),
        bash(f"echo 'debug' >> notes.txt; echo \"{CHECK}\" > check.sh; git checkout notes.txt", FROM_ISSUE),
        edit("calc.py", "return a", "return b", FROM_ISSUE),
        bash("git bisect run sh check.sh"),
        bash("git bisect reset; git status --short"),
        fix(),
        bash("sh check.sh"),
        submit("o8"),
    )
    replies = solved.replies
    assert "`git bisect reset` leads back" in replies["o2"].text and "was not edited" in replies["o4"].text
    assert "Speed up add" in replies["o5"].text.partition("is the first bad commit")[2]
    assert "old commit" not in replies["o6"].text and replies["o6"].changes == []
    assert (solved.result.status, solved.patched_files, refusals(solved)) == ("proven", ["calc.py"], [])
    commit(repo, "A later commit", {"later.txt": ""})
    git(repo, "tag", "added-since", "HEAD~")
    checked = verified(solved.result.out)
    assert (checked.status, checked.remarks) == ("verified", [])


@pytest.mark.parametrize(
    "commands",
    [
        ["git stash -q && git checkout -q good", "git checkout -q main && git stash pop"],
        ["git stash", "git switch -qc try good", "git commit -qm x --allow-empty", "git switch main", "git stash pop"],
        ["git commit -qam fix", "git tag mine; git reset --hard good", "git reset --hard mine"],
        ["git stash -q; git checkout -q good; echo junk >> calc.py; rm old/only.py"],
        ["git stash -q; git bisect start HEAD good; git bisect run false; git bisect reset; git stash pop"],
    ],
    ids=["stash", "branch", "reset", "never back", "one command"],
)
def test_a_fix_survives_a_look_at_an_old_commit(run, commands):
    solved = run(view(), fix(), bash(CHECK), *map(bash, commands), submit("o3"))
    assert (solved.result.status, solved.patched_files, refusals(solved)) == ("proven", ["calc.py"], [])
    assert THE_FIX in solved.patch and "junk" not in solved.patch


@pytest.mark.parametrize(
    "commands",
    [
        ["git checkout good -- calc.py"],
        ["git revert --no-edit HEAD~"],
        ["git checkout -q good", "git reset -q main && git checkout -q main"],
        ["git checkout -q HEAD~", "sed -i 's/a - b/a + b/' calc.py", "git checkout -q main"],
        ["sed -i 's/a - b/a + b/' calc.py; git commit -qa --amend -m x"],
    ],
    ids=["file", "revert", "old files kept", "edit carried back", "amend"],
)
def test_what_is_brought_back_from_the_history_is_a_change(run, commands):
    solved = run(*map(bash, commands), bash("git diff HEAD --stat -- calc.py; git log -1 --format=%s"), submit())
    assert (solved.patch, solved.trajectory.end.refusals) == ("", ["no_evidence"])
    assert solved.replies[f"o{len(commands) + 1}"].shown_output == "exit code 0\nAdd more"


def test_a_refused_revert_can_be_made_again_with_evidence(run):
    revert = "git revert --no-edit HEAD~"
    solved = run(view(), bash(revert), bash(revert, cite("o1", "return a - b")), bash(CHECK), submit("o4"))
    assert solved.result.status == "proven" and THE_FIX in solved.patch


def test_a_run_is_not_ended_while_its_fix_is_in_the_stash(run):
    away, back = bash("git checkout -q good"), bash("git checkout -q main; git stash pop")
    solved = run(view(), fix(), bash(CHECK), bash("git stash"), away, submit("o3"), back, submit("o3"))
    assert "The patch is empty" in solved.replies["o6"].text and solved.result.status == "proven"


def test_a_resumed_run_is_back_on_its_commit_and_is_told_so(run, repo):
    out = run(view(), fix(), bash("git stash -q; git checkout -q good"), agent={"max_steps": 3}).result.out
    git(repo, "commit", "--allow-empty", "-qm", "Made since")
    with ModelServer([bash(f"git log -1 --format=%s; {CHECK}"), submit("o4")]) as model:
        result = resume(out, config=load_config(overrides={"model": {"base_url": model.url}}))
    reply = read_trajectory(out).steps[3].replies[0]
    assert reply.shown_output == "exit code 0\nAdd more" and "put you back on `main`" in reply.text
    assert result.status == "proven" and verified(out).status == "verified"


def test_a_service_and_its_variables_come_from_the_repository_and_are_replayed(run, repo):
    settings = 'variables = { DB_PASSWORD = "Zq8vN2xLp4Rt", B = "theirs" }\nservices = ["echo $DB_PASSWORD > /tmp/up"]'
    commit(repo, "Add a service", {"ctxagent.toml": f"[environment]\n{settings}\n"})
    proof = bash(f'cat /tmp/up && echo "$B" && {CHECK}')
    solved = run(view(), fix(), proof, submit("o3"), environment={"variables": {"B": "mine"}})
    assert solved.replies["o3"].shown_output == "exit code 0\nZq8vN2xLp4Rt\nmine"
    checked = verified(solved.result.out)
    assert checked.status == "verified" and "variable `B=mine`" in checked.environment


def test_history_can_be_turned_off(run):
    solved = run(bash("git log --oneline | wc -l; git tag"), submit(), sandbox={"history": False})
    assert solved.replies["o1"].shown_output == "exit code 0\n1" and solved.trajectory.start.history is None


def test_a_credential_that_only_the_history_holds_is_hidden(run, repo):
    line = "MIIEowIBAAKCAQEAu1SU1LfVLPHCozMxH2Mo4lgOEePzNm0tRgeLezV6ffAt0gun"
    key = f"-----BEGIN RSA {'PRIVATE'} KEY-----\n{line}\n{line[::-1]}\n-----END RSA {'PRIVATE'} KEY-----\n"
    fixture = 'password = "fixture-pw-7731"\n'
    old = {".env": "SESSION_KEY=Zq8vN2xLp4Rt7Yw1\n", "deploy.txt": key, "db.py": 'password = "Tr0ub4dor-x9k"\n'}
    commit(repo, "Add settings", old | {"test_db.py": fixture})
    git(repo, "rm", "-q", *old)
    commit(repo, "Remove the secrets", {})
    solved = run(
        bash("git show HEAD~:.env | cut -d= -f2; git show HEAD~:db.py > /tmp/db.py"),
        view("/tmp/db.py"),
        bash("git log -p -2; echo 'password = \"my-own-pw-1234\"'"),
        submit(),
    )
    sent = json.dumps(solved.server.requests[-1].body)
    assert [secret for secret in ("Zq8vN2xLp4Rt7Yw1", "Tr0ub4dor-x9k", line, line[::-1]) if secret in sent] == []
    assert fixture in solved.replies["o3"].text and "my-own-pw-1234" in solved.replies["o3"].text
