"""Later rounds of a run: what they begin with, what they give, and what they leave alone."""

import json
import shutil
from pathlib import Path

import pytest

from ctxagent.agent import Delivery, resume
from ctxagent.agent.api import revised_config
from ctxagent.agent.delivery.apply import apply_run
from ctxagent.agent.proof.statements import caveat
from ctxagent.common.diffs import touched_paths
from ctxagent.common.events import ignore
from ctxagent.common.home import home
from ctxagent.store import InputError, load_config, read_trajectory
from ctxagent.store.resumed_settings import load_revised_config, remember_as_own
from support.actions import CALC, CHECK, FROM_ISSUE, ISSUE, WHOLE_FIX, bash, cite, edit, fix, submit, view, write
from support.command import ctxagent
from support.pictures import encoded, scene
from support.repos import commit, git, make_repo, read_tree, write_files
from support.rounds import LAST_REQUEST, REQUEST, SECOND, TEXT_CHECK, THIRD
from support.servers import ModelServer, by_turn, failure

FINAL = CALC.replace("a - b", "float(a) + float(b)").replace("total of", "sum of")
ASKED = cite("request", "accept numbers given as text")
full = pytest.mark.full


def sources(evidence):
    return [(item.line, item.reply, *(cited.source for cited in item.citations)) for item in evidence]


def test_three_rounds_give_one_patch_that_verifies_anywhere(run, revised, verified, repo, tmp_path):
    first = run(*WHOLE_FIX).result.out
    before = read_tree(first)
    second = revised(first, REQUEST, *SECOND)
    third = revised(second.out, LAST_REQUEST, *THIRD)

    result = third.result
    assert (result.status, result.round.number, read_tree(first)) == ("proven", 3, before)
    assert sources(result.evidence) == [
        (2, "round2.o1", "round2.request"),
        (2, "round1.o2", "round1.o1"),
        (11, "o2", "request"),
    ]
    assert sources(result.round.evidence) == [(11, "o2", "request")]
    assert [(c.command, c.result) for c in result.checks if c.kind == "earlier_proof"] == [(TEXT_CHECK, "passed")]
    assert all(text in third.prompt for text in (ISSUE, REQUEST, LAST_REQUEST, "+    return float(a) + float(b)"))
    for patches in ([third.out / "patch.diff"], [second.out / "patch.diff", third.out / "interdiff.diff"]):
        for patch in patches:
            git(repo, "apply", patch)
        assert (repo / "calc.py").read_text() == FINAL
        git(repo, "checkout", ".")

    sent = shutil.move(third.out, tmp_path / "sent")
    shutil.rmtree(first)
    shutil.rmtree(second.out)
    checked = verified(sent, repo, issue=ISSUE)
    assert (checked.status, checked.remarks, checked.citations.total, checked.citations.on_trust) == (
        "verified",
        [],
        3,
        2,
    )
    shutil.rmtree(sent / "round-1")
    assert verified(sent, repo).status == "unconfirmed"


def test_the_patch_so_far_is_guarded_like_the_project(run, revised):
    first = run(view(), fix(), edit("notes.txt", "", "one\n", FROM_ISSUE), bash(CHECK), submit("o4")).result.out
    second = revised(
        first,
        REQUEST,
        edit("calc.py", "a + b", "b + a"),
        bash("git checkout calc.py"),
        bash("rm notes.txt"),
        edit("notes.txt", "one", "two"),
        edit("calc.py", "total of", "sum of", ASKED),
        edit("calc.py", "a + b", "b + a", cite("request", "Nobody asked for this.")),
        bash("git stash -q; git stash pop -q"),
        edit("calc.py", "a + b", "b + a", cite("patch", "return a + b") + cite("issue", "numbers given as text")),
        edit("notes.txt", "one", "two", cite("patch", "return a + b")),
        edit("calc.py", "b + a", "a + b"),
        bash("rm notes.txt", ASKED),
        bash(CHECK),
        submit("o12"),
    )
    assert second.result.refusals == [*["no_evidence"] * 4, "unseen_target", "quote_not_found", "stale"]
    assert [(c.source, c.verdict) for c in second.replies["o8"].citations] == [("patch", "valid"), ("request", "valid")]
    assert (touched_paths(second.result.patch), touched_paths(second.result.round.interdiff)) == (
        ["calc.py"],
        ["notes.txt"],
    )
    assert sources(second.result.round.evidence) == [(1, "o11", "request")]
    assert sources(second.result.evidence) == [(2, "round1.o2", "round1.o1")]


@full
def test_a_round_that_brings_the_first_bug_back_is_told_and_says_so(run, revised, verified):
    script = write("/tmp/sum.py", "from calc import add\nassert add(2, 3) == 5")
    first = run(view(), fix(), script, bash("PYTHONPATH=. python /tmp/sum.py"), submit("o4")).result.out
    weak = """python -c 'from calc import add; assert add("2", "3") == 6'"""
    wrong = edit("calc.py", "a + b", "int(a) * int(b)", ASKED)
    second = revised(first, REQUEST, wrong, bash("echo > /tmp/sum.py"), bash(weak), submit("o3"), submit("o3"))
    assert "An earlier round's proof" in second.replies["o4"].text and not second.replies["o4"].final
    (check,) = (check for check in second.result.checks if check.kind == "earlier_proof")
    assert (second.result.status, check.result) == ("proven", "unknown") and "AssertionError" in check.output
    assert verified(second.out).status == "verified"
    third = revised(second.out, "Once more.", bash(weak), submit())
    assert third.replies["o2"].final and "an earlier round's proof fails now" in caveat(third.result.verdict)
    assert verified(third.out).status == "verified"


@full
def test_a_received_run_chooses_neither_the_server_nor_the_set_up(run, repo, tmp_path, monkeypatch):
    theirs = run(*WHOLE_FIX, agent={"evidence": "off"}, environment={"setup": "echo theirs"})
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path / "reviewer"))
    assert revised_config(theirs.trajectory) == load_config()
    with ModelServer([*WHOLE_FIX[-2:-1], submit()]) as mine:
        monkeypatch.setenv("OPENAI_BASE_URL", mine.url)
        done = ctxagent("revise", theirs.result.out, "Is that all?", "--out", tmp_path / "second")
    assert done.returncode == 0 and "your own settings" in done.stdout + done.stderr
    assert "theirs" not in str(read_trajectory(tmp_path / "second").briefing.config)


@pytest.mark.parametrize("loosened", [{"agent": {"evidence": "off"}}, {"checks": {"test": "true"}}])
def test_a_received_run_is_not_taken_for_ones_own_on_the_same_repository(loosened):
    remember_as_own("repo", {})
    assert load_revised_config("repo", loosened, None, {}) == load_config()
    remember_as_own("repo", loosened)
    assert load_revised_config("repo", loosened, None, {}) == load_config(overrides=loosened)


@full
def test_a_round_that_undoes_the_whole_patch_can_be_applied(run, revised, repo):
    before, first = read_tree(repo), run(*WHOLE_FIX, delivery=Delivery(apply=True)).result.out
    second = revised(first, REQUEST, edit("calc.py", "a + b", "a - b", ASKED), "Undone.", agent={"max_steps": 2})
    assert second.result.status == "no_patch" and read_tree(repo) != before
    assert ctxagent("apply", second.out).returncode == 0 and read_tree(repo) == before


@full
def test_what_is_applied_replaces_an_earlier_round_and_keeps_the_users_edits(run, revised, verified, repo):
    first = run(*WHOLE_FIX, delivery=Delivery(apply=True)).result.out
    calc = repo / "calc.py"
    calc.write_text(calc.read_text().replace("value * factor", "factor * value"))
    second = revised(first, REQUEST, *SECOND)
    third = revised(second.out, LAST_REQUEST, *THIRD, delivery=Delivery(apply=True))
    assert "has changed since the run" in second.notices and b"factor * value" not in third.result.patch
    assert calc.read_text() == FINAL.replace("value * factor", "factor * value")
    assert verified(third.out).status == "verified"
    for _ in range(2):
        apply_run(third.out, None, ignore)
        assert calc.read_text() in (FINAL, FINAL.replace("value * factor", "factor * value"))
        git(repo, "checkout", ".")
    assert apply_run(second.out, None, ignore) and calc.read_text() == CALC.replace("a - b", "float(a) + float(b)")


@full
def test_a_repository_that_has_moved_on(run, revised, verified, repo, tmp_path, monkeypatch):
    clean = run(*WHOLE_FIX).result.out
    write_files(repo, {"draft.txt": "Not committed.\n"})
    dirty = run(*WHOLE_FIX, out=tmp_path / "dirty").result.out
    commit(repo, "Later", {"draft.txt": "Rewritten.\n", "calc.py": "Gone.\n"})
    second = revised(dirty, REQUEST, *SECOND, delivery=Delivery(branch="both"))
    assert git(repo, "show", "both:calc.py") == CALC.replace("a - b", "float(a) + float(b)")
    assert verified(second.out).status == "verified"

    monkeypatch.setenv("CTXAGENT_HOME", str(home() / "elsewhere"))
    moved = shutil.move(repo, tmp_path / "moved")
    with pytest.raises(InputError, match="Name your checkout with --repo"):
        revised(clean, REQUEST)
    assert revised(clean, REQUEST, *SECOND, repo=moved).result.status == "proven"
    with pytest.raises(InputError, match="no longer on this machine"):
        revised(dirty, REQUEST, repo=moved)


@full
def test_files_of_every_kind_go_through_a_round(run, revised, verified, tmp_path):
    files = {"calc.py": CALC.replace("\n", "\r\n"), "old.bin": b"\0\xff" * 50, "gone.txt": "x\n", "é.txt": b"caf\xe9\n"}
    repo = make_repo(tmp_path / "kinds", files)
    moving = bash("mv old.bin new.bin; cat gone.txt é.txt; chmod +x calc.py; ln -s calc.py link", FROM_ISSUE)
    rest = bash("rm gone.txt; printf 'th\\xe9' >> é.txt", FROM_ISSUE)
    first = run(view(), fix(), moving, rest, bash(CHECK), submit("o5"), repo=repo, out=repo / "one").result
    assert not first.refusals and len(touched_paths(first.patch)) == 6
    second = revised(first.out, REQUEST, *SECOND, out=repo / "two", delivery=Delivery(apply=True)).result
    assert (second.status, touched_paths(second.round.interdiff)) == ("proven", ["calc.py"])
    assert second.patch.split(b"diff --git")[2:] == first.patch.split(b"diff --git")[2:]
    assert (repo / "é.txt").read_bytes() == b"caf\xe9\nth\xe9" and (repo / "new.bin").exists()
    assert verified(second.out).status == "verified"


@full
def test_a_round_can_be_resumed_tried_again_and_attempted_several_times(run, revised, verified, tmp_path):
    first = run(*WHOLE_FIX).result.out
    broken = revised(first, REQUEST, SECOND[0], failure(401, "No."))
    with pytest.raises(InputError, match="has not ended"):
        revised(broken.out, REQUEST)
    with ModelServer(SECOND[1:]) as model:
        resumed = resume(broken.out, config=load_config(overrides={"model": {"base_url": model.url}}))
    again = revised(first, REQUEST, view(), view(), view(), *SECOND, agent={"tries": 2, "max_steps": 3}).result
    answer = next(by_turn(SECOND))
    best = revised(first, REQUEST, *[answer] * 6, agent={"best_of": 2}, judge={"name": "none"}).result
    for result in (resumed, again, best):
        assert (result.status, result.round.interdiff) == ("proven", (result.out / "interdiff.diff").read_bytes())
        assert b"-    return a + b" in result.round.interdiff and verified(result.out).status == "verified"
    assert verified(revised(best.out, LAST_REQUEST, *THIRD).out).status == "verified"


@full
def test_an_unproven_or_empty_round_can_be_gone_on_from_with_an_image(run, revised, verified, tmp_path):
    (shot := tmp_path / "shot.png").write_bytes(encoded(scene("red")))
    first = run(submit()).result
    region = [{"source": "issue", "region": [0, 0, 9, 9]}]
    second = revised(first.out, "Look at calc.py.", view(), fix(region), bash(CHECK), submit("o3"), attach=[shot])
    assert (first.status, second.result.status) == ("no_patch", "proven") and "no patch so far" in second.prompt
    assert verified(second.out).status == "verified"
    third = revised(second.out, "Take it all back.", bash("git checkout .", cite("request", "Take it all back.")))
    assert third.result.status == "no_patch" and b"+    return a - b" in third.result.round.interdiff


@full
def test_a_change_that_had_no_evidence_is_not_cleared_by_a_later_round(run, revised, verified):
    first = run(view(), fix(()), bash(CHECK), submit("o3"), agent={"evidence": "warn"}).result.out
    checked = verified(revised(first, LAST_REQUEST, *THIRD).out)
    assert (checked.status, [remark.where for remark in checked.remarks]) == ("unsupported", ["round 1, o2"])


@full
def test_a_folder_that_is_used_again_loses_no_run(run, revised, tmp_path):
    first = run(*WHOLE_FIX, out=tmp_path / "runs/round-1").result.out
    with pytest.raises(InputError, match="holds round-1"):
        revised(first, REQUEST, out=tmp_path / "runs")
    for _ in range(2):
        out = revised(first, REQUEST, out=tmp_path / "again").out
    assert read_tree(out / "earlier-1/round-1") == read_tree(out / "round-1") != {}
    with pytest.raises(InputError, match="stays as it is"):
        revised(out / "round-1", REQUEST, out=out)


@full
def test_a_round_whose_only_change_was_refused_is_told_so_once(run, revised):
    uncited = edit("calc.py", "a + b", "b + a")
    second = revised(run(*WHOLE_FIX).result.out, REQUEST, uncited, bash(CHECK), submit("o2"), submit("o2"))
    assert "changed nothing" in second.replies["o3"].text
    assert (second.result.status, second.result.round.interdiff) == ("proven", b"")


@full
def test_a_run_of_the_first_release_can_be_revised(revised, verified, tmp_path):
    released = Path(__file__).parents[2] / "released"
    first = shutil.copytree(released / "state/home/runs/proven", tmp_path / "first")
    git(tmp_path, "clone", "--quiet", released / "repos/till.bundle", "till")
    notes = edit("NOTES.txt", "", "Fixed.\n", cite("request", "Add a note."))
    proof = bash(read_trajectory(first).end.proof.command)
    second = revised(first, "Add a note.", notes, proof, submit("o2"), repo=tmp_path / "till")
    assert (second.result.status, touched_paths(second.result.round.interdiff)) == ("proven", ["NOTES.txt"])
    assert verified(second.out, tmp_path / "till").status == "verified"


@full
def test_the_command_keeps_the_runs_settings_and_refuses_bad_input(repo, tmp_path):
    typed = f"view calc.py\ncite o1 return a - b\nedit calc.py\na - b\n.\na + b\n.\nbash {CHECK}\nsubmit o3 Adds.\n"
    first = tmp_path / "first"
    assert ctxagent("solve", repo, ISSUE, "--model", "manual", "--out", first, stdin=typed).returncode == 0
    (message := tmp_path / "message.md").write_bytes(b"\xef\xbb\xbf[bold]Swap the two terms.\r\n\r\n")
    typed = f"cite request Swap the two terms.\nedit calc.py\na + b\n.\nb + a\n.\nbash {CHECK}\nsubmit o2 Swapped.\n"
    done = ctxagent("revise", "last", message, stdin=typed)
    assert done.returncode == 0 and "what changed since round 1" in done.stdout and "-    return a + b" in done.stdout

    def refusal(*arguments):
        done = ctxagent("revise", *arguments, "--json")
        assert done.returncode == 2
        return json.loads(done.stdout)["error"]

    assert "Say what to change" in refusal(first, " ")
    assert "stays as it is" in refusal(first, "More.", "--out", first / "inside")
    (first / "patch.diff").write_text("Edited.")
    assert "not the patch that the run made" in refusal(first, "More.")
