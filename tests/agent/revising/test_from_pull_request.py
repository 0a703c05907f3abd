"""Revising a pull request, with real git against a GitHub on loopback."""

import json

import pytest

from ctxagent.agent import Delivery, resume
from ctxagent.store import InputError, load_config
from support.actions import CALC, CHECK, WHOLE_FIX, bash, cite, edit, submit
from support.changes import PRICES, PROJECT, THOUSANDS
from support.command import ctxagent
from support.github import FORK, SLUG, said
from support.repos import commit, git, read_tree
from support.rounds import LAST_REQUEST, REQUEST, SECOND, THIRD
from support.servers import ModelServer, failure

ADDING = CALC.replace("a - b", "a + b")
REVISED = CALC.replace("a - b", "float(a) + float(b)")
PUSH = Delivery(pull_request=True)
full = pytest.mark.full


def clone(hub, tmp_path):
    git(tmp_path, "clone", "--quiet", f"{hub.root}/{SLUG}", "clone")
    return tmp_path / "clone"


def test_someone_elses_pull_request_gets_a_commit_and_replies(hub, repo, revised, verified, tmp_path):
    hub.open_pull(repo, {"calc.py": ADDING, "logo.bin": b"\0\xff", "kept.txt": "The author's.\n"})
    git(repo, "checkout", "--quiet", "main")
    commit(repo, "The base moves on", {"later.txt": "Not in the pull request.\n"})
    git(repo, "push", "--quiet", hub.bare(), "main")
    head, asked = hub.head, hub.thread(f"{REQUEST} @everyone ```")
    hub.thread("Rename this?", path="kept.txt", line=1)
    hub.check_run("tests", [b"2026-01-01T00:00:00.0Z TypeError: no text\n2026-01-01T00:00:00.0Z ##[error]Exit 1.\n"])

    run = revised(hub.url, "", *SECOND, delivery=PUSH)
    assert (run.result.status, run.result.error, run.result.pushed) == ("proven", None, hub.head)
    assert git(hub.bare(), "log", "--format=%P %s", "-1", hub.head) == f"{head} Revise: Fix add\n"
    assert git(hub.bare(), "diff", "--name-only", head, hub.head) == "calc.py\n" and hub.show("calc.py") == REVISED
    assert (
        "Open thread on calc.py, line 2:" in run.prompt and "Failed check tests:\n    TypeError: no text" in run.prompt
    )
    assert b"kept.txt" in run.result.patch and b"later.txt" not in run.result.patch

    (comment,), (answer,) = hub.posted("/issues/8/comments"), hub.posted("/replies")
    assert hub.requests[-1].path.endswith(f"/{asked}/replies") and "+    return float(a)" in answer
    assert all(text in comment for text in (hub.head, "**Proven.**", "Cited from request (valid)", f"r{asked + 1000}"))
    assert f"r{asked}" not in comment and run.result.reply.endswith("#issuecomment-1")
    checked = verified(run.out, f"{hub.root}/{SLUG}", issue=hub.url)
    assert (checked.status, checked.remarks) == ("verified", [])


@full
def test_a_pull_request_that_solve_opened_gets_the_later_rounds(hub, run, revised, verified, tmp_path):
    checkout = clone(hub, tmp_path)
    first = run(*WHOLE_FIX, repo=checkout, delivery=PUSH).result
    opened = hub.head
    second = revised(first.out, REQUEST, *SECOND)
    assert hub.head == opened
    third = revised(second.out, LAST_REQUEST, *THIRD, delivery=PUSH)
    assert (third.result.pushed, git(hub.bare(), "rev-parse", f"{hub.head}^").strip()) == (hub.head, opened)
    assert hub.show("calc.py") == REVISED.replace("total of", "sum of") and len(hub.posted("/pulls")) == 1
    assert verified(third.out).status == "verified"
    with pytest.raises(InputError, match="has moved"):
        revised(second.out, "Something else.", delivery=PUSH)
    fourth = revised(third.out, "Is that all?", bash(CHECK), submit(), delivery=PUSH)
    assert fourth.result.pushed is None and "needed no change" in hub.posted("/comments")[-1]


@full
def test_a_fork_is_pushed_to_only_if_it_allows_that(hub, repo, revised, verified, tmp_path):
    hub.open_pull(repo, {"calc.py": ADDING, "ctxagent.toml": '[environment]\nsetup = "false"\n'}, slug=FORK)
    with pytest.raises(InputError, match=r"Permission to stranger/calc.*allow edits by maintainers, or drop --pr"):
        revised(hub.url, REQUEST, failure(500, "The model must not be asked."), delivery=PUSH)
    second = revised(hub.url, REQUEST, *SECOND)
    assert second.result.status == "proven" and not hub.posted("/comments")
    hub.pushable.add(FORK)
    third = revised(second.out, LAST_REQUEST, *THIRD, delivery=PUSH)
    assert git(hub.bare(FORK), "rev-parse", "feature").strip() == third.result.pushed
    assert git(hub.bare(), "branch") == "* main\n"
    assert verified(third.out, f"{hub.root}/{SLUG}").status == "verified"


@full
@pytest.mark.parametrize("event", ["moved", "rewound", "deleted", "closed"])
def test_nothing_is_pushed_over_what_happened_during_the_run(hub, repo, revised, event):
    hub.open_pull(repo, {"calc.py": ADDING})
    hub.push(repo, {"more.txt": "More.\n"})
    happen = {
        "moved": lambda: hub.push(repo, {"theirs.txt": "The author went on.\n"}),
        "rewound": lambda: git(hub.bare(), "update-ref", "refs/heads/feature", "feature^"),
        "deleted": lambda: git(hub.bare(), "update-ref", "-d", "refs/heads/feature"),
        "closed": lambda: hub.pull.update(state="closed"),
    }[event]
    branches = []

    def meanwhile(_):
        happen()
        branches.append(git(hub.bare(), "for-each-ref", "refs/heads"))
        return SECOND[0]

    result = revised(hub.url, REQUEST, meanwhile, *SECOND[1:], delivery=PUSH).result
    assert (result.status, result.exit_code, result.pushed) == ("proven", 2, None)
    assert {"rewound": "moved"}.get(event, event) in result.error and "The patch is kept in" in result.error
    assert [git(hub.bare(), "for-each-ref", "refs/heads")] == branches
    assert b"float(a)" in (result.out / "interdiff.diff").read_bytes()


@full
def test_a_patch_that_breaks_a_test_is_not_pushed(hub, repo, revised):
    commit(repo, "Prices", PROJECT)
    git(repo, "push", "--quiet", hub.bare(), "main")
    hub.open_pull(repo, {"prices.py": PRICES.replace("+ 2", "* 2")})
    head, proof = hub.head, "python -c 'import prices; assert prices.parse(\"1,5\") == 1.5'"
    hub.thread("Read a comma as a decimal point.", path="prices.py")
    breaking = edit("prices.py", '",", ""', '",", "."', cite("request", "comma as a decimal point"))
    script = [bash("cat prices.py"), breaking, bash(proof), submit("o3"), submit("o3")]
    result = revised(hub.url, "", *script, delivery=PUSH).result
    assert (result.status, result.regressions, result.exit_code, hub.head) == ("unproven", [THOUSANDS], 1, head)
    (comment,) = hub.posted("/comments")
    assert "Nothing was pushed, because the patch breaks" in comment and THOUSANDS in comment
    assert not hub.posted("/replies")


@full
def test_the_users_own_checkout_and_a_project_in_a_sub_folder(hub, repo, revised, verified, tmp_path):
    commit(repo, "Web", {"web/calc.py": CALC, ".gitattributes": "*.py text eol=crlf\n"})
    git(repo, "push", "--quiet", hub.bare(), "main")
    checkout = clone(hub, tmp_path)
    hub.open_pull(repo, {"web/calc.py": ADDING, "outside.txt": "Outside.\n"})
    before = read_tree(checkout), git(checkout, "for-each-ref")
    with pytest.raises(InputError, match="Name it with --repo"):
        revised(hub.url, REQUEST, delivery=Delivery(apply=True))
    stopped = revised(8, REQUEST, SECOND[0], failure(401, "No."), repo=checkout / "web", delivery=PUSH)
    assert (read_tree(checkout), git(checkout, "for-each-ref")) == before and "outside.txt" in stopped.notices

    git(checkout, "fetch", "--quiet")
    git(checkout, "checkout", "--quiet", "feature")
    with ModelServer(SECOND[1:]) as model:
        config = load_config(overrides={"model": {"base_url": model.url}})
        result = resume(stopped.out, config=config, delivery=Delivery(pull_request=True, apply=True, branch="mine"))
    assert (result.error, git(checkout, "rev-parse", "mine").strip()) == (None, hub.head)
    assert (hub.show("web/calc.py"), hub.show("outside.txt")) == (REVISED, "Outside.\n")
    assert git(checkout, "diff", "mine") == "" and verified(result.out).status == "verified"


@full
def test_a_moved_submodule_stays_and_the_proof_is_not_claimed_for_it(hub, repo, revised):
    (repo / "vendor").mkdir()
    git(repo, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    hub.open_pull(repo, {"calc.py": ADDING})
    run = revised(hub.url, REQUEST, *SECOND, delivery=PUSH)
    assert "1" * 40 in git(hub.bare(), "ls-tree", run.result.pushed) and "are not tested: vendor" in run.notices
    assert "without the pull request's change to a submodule" in hub.posted("/comments")[0]


@full
def test_a_record_cannot_pass_its_own_changes_off_as_the_authors(hub, repo, revised, verified):
    hub.open_pull(repo, {"calc.py": ADDING})
    honest = hub.head
    hub.push(repo, {"extra.py": "print('never reviewed')\n"})
    run = revised(hub.url, REQUEST, *SECOND)
    file = run.out / "trajectory.jsonl"
    file.write_text(file.read_text().replace(hub.head, honest))
    checked = verified(run.out, repo)
    assert checked.status == "contradicted" and "the pull request's head: `changes`" in checked.remarks[0].message


@full
def test_the_commands_say_what_is_wrong(hub, repo, tmp_path, monkeypatch):
    hub.open_pull(repo, {"calc.py": ADDING})
    hub.thread("Done with.", isResolved=True)
    hub.reviews += [said("Wrong.", state="CHANGES_REQUESTED"), said("Fine now.", state="APPROVED")]

    def refusal(*arguments):
        done = ctxagent(*arguments, "--model", "manual", "--json")
        assert done.returncode == 2
        return json.loads(done.stdout)["error"]

    for arguments in ((repo, f"{hub.url}/files"), (clone(hub, tmp_path), "8"), (hub.url, "Mend it.")):
        assert f"run `ctxagent revise {hub.url}" in refusal("solve", *arguments)
    assert "no open review and no failed check" in refusal("revise", hub.url)
    assert "Use `ctxagent solve" in refusal("revise", hub.url.replace("pull", "issues"))
    assert "404" in refusal("revise", hub.url + "1")
    assert "`origin` is not on" in refusal("revise", "8", "--repo", repo)
    hub.pull["state"] = "closed"
    assert "is closed" in refusal("revise", hub.url, "More.")
    hub.pull["merged"] = True
    assert "has been merged" in refusal("revise", hub.url, "More.")
