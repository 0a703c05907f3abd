"""A run that was edited afterwards never verifies."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ctxagent.agent import solve
from ctxagent.agent.verify.experiment import Output
from ctxagent.agent.verify.outputs import difference
from ctxagent.sandbox.output import BoundedOutput
from ctxagent.store import CtxagentError, load_config
from support.actions import CALC, FROM_ISSUE, ISSUE, bash, cite, fix, submit, view
from support.best_of import WEAK
from support.fuzzing import damaged_json
from support.repos import git, make_repo, write_files
from support.servers import ModelServer

SHOW = "python -S -c 'from calc import add; print(\"add gives\", add(2, 3))'"


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    """o1 shows the file, o2 the bug and o3 something else. o4 is the fix, and o5 its proof."""
    folder = tmp_path_factory.mktemp("honest")
    evidence = cite("o2", "add gives -1") + cite("o1", "def add(a, b):") + FROM_ISSUE
    with ModelServer([view(), bash(SHOW), bash("wc -l calc.py"), fix(evidence), bash(WEAK), submit("o5")]) as model:
        config = load_config(overrides={"model": {"base_url": model.url}})
        return solve(make_repo(folder / "repo", {"calc.py": CALC}), ISSUE, config=config, out=folder / "out").out


def reply(records, number):
    return records[number + 1]["replies"][0]


def edit_after_submitting(records):
    records.insert(-1, json.loads(json.dumps(records[5]).replace('"o4"', '"o7"')))


def test_a_copy_verifies(honest, forged, check):
    assert check(forged(honest)).status == "verified"


@pytest.mark.parametrize(
    ("change", "status", "where"),
    [
        (("add gives -1", "add gives 99"), "unconfirmed", "o4"),
        (("12 calc.py", "99 calc.py"), "unconfirmed", "o3"),
        (("def add(a, b):", "def sub(a, b):"), "contradicted", "o1"),
        (("def describe", "def described"), "contradicted", "o1"),
        (lambda records: reply(records, 2).update(text="[o2] exit code 0", output=[5, 16]), "contradicted", "o4"),
        (lambda records: reply(records, 4)["citations"][0].update(quote="add is wrong"), "contradicted", "o4"),
        (lambda records: reply(records, 4)["changes"][0]["splices"][0].update(added=["x"]), "contradicted", "o4"),
        (lambda records: reply(records, 5).update(command="pytest"), "contradicted", "o5"),
        (("assert add(2, 3) == 5", "assert add(2, 0) == 2"), "contradicted", "o6"),
        (("AssertionError", "SecurityError!"), "unconfirmed", "o6"),
        (lambda records: records[-1]["proof"].update(command="pytest"), "contradicted", "end"),
        (lambda records: records[-1]["evidence"][0]["citations"].pop(), "contradicted", "end"),
        (lambda records: records[1].update(evidence="off"), "contradicted", "o4"),
        (lambda records: records.pop(4), "contradicted", "record"),
        (edit_after_submitting, "contradicted", "record"),
        (lambda rows: rows.insert(5, {"type": "fold", "folded": ["o2"], "dropped": []}), "contradicted", "o4"),
        (lambda rows: rows.insert(2, {"type": "fold", "folded": ["o2"], "dropped": []}), "contradicted", "record"),
    ],
)
def test_an_edited_trajectory(honest, forged, check, change, status, where):
    result = check(forged(honest, change))
    assert (result.status, result.exit_code, result.remarks[0].where) == (status, 1, where)


def hinted(record, name, hint="\n\nHint: the minus should be a plus."):
    def change(records):
        holder = records[1] if record == "briefing" else reply(records, record)
        holder[name] += hint

    return change


@pytest.mark.parametrize(
    ("change", "where"),
    [
        (hinted("briefing", "system_prompt"), "prompt"),
        (hinted("briefing", "task_prompt"), "prompt"),
        (hinted(1, "text"), "o1"),
        (hinted(2, "text"), "o2"),
        (hinted(2, "text", "\n\n8 steps are left. The minus should be a plus."), "o2"),
        (hinted(2, "text", "\n\n8 steps are left. Finish the fix, check it, and submit."), "o2"),
        (lambda records: records[3].update(note="The minus should be a plus."), "step 2"),
        (lambda records: records[0].update(issue=""), "record"),
        (lambda records: records[0].update(issue=ISSUE[:-1]), "prompt"),
        ((ISSUE, ""), "record"),
        (lambda records: records[0].update(commit="1" * 40), "commit"),
        (lambda records: records[0].update(commit="main"), "commit"),
        (lambda records: records[0].update(commit=None), "commit"),
        (lambda records: records[1]["config"].update(agent={"command_timeout": 5}), "prompt"),
        (lambda records: records[1]["config"].update(agent={"max_steps": 2}), "settings"),
        (lambda records: records[2]["turn"].update(form="text"), "step 1"),
        (lambda records: records[-1].update(stop_reason="time"), "end"),
    ],
)
def test_help_and_claims_that_the_run_never_had(honest, forged, check, change, where):
    repo = json.loads((honest / "trajectory.jsonl").read_text().partition("\n")[0])["repo"]
    result = check(forged(honest, change), repo=repo, cited_only=True)
    assert result.status in ("contradicted", "unconfirmed") and result.remarks[0].where == where


def test_an_issue_that_was_cut_short_is_found_with_the_reviewers_copy(honest, check):
    assert check(honest, issue=f"{ISSUE} Do not change calc.py.", cited_only=True).status == "unconfirmed"


def test_another_commit_of_the_same_repository(run, forged, check, repo):
    def commit(*options):
        git(repo, "commit", "--quiet", "--all", "--message=Next", *options)
        return git(repo, "rev-parse", "HEAD").strip()

    earlier = git(repo, "rev-parse", "HEAD").strip()
    write_files(repo, {".gitignore": "*.tmp\n"})
    own = commit()
    out = run(view(), fix(), bash(WEAK), submit("o3")).result.out
    same_files = commit("--allow-empty")
    write_files(repo, {".gitignore": "*.bak\n"})
    later = commit()
    assert check(out, repo=repo).status == "verified"
    for other in (earlier, same_files, later):
        result = check(forged(out, (own, other)), repo=repo)
        assert (result.status, result.remarks[0].where) == ("unconfirmed", "commit")


def test_an_edited_patch(honest, forged, check):
    patch = forged(honest) / "patch.diff"
    patch.write_text(patch.read_text().replace("a + b", "a + b + 0"))
    result = check(patch.parent)
    assert (result.status, result.patch_matches, len(result.remarks)) == ("contradicted", False, 1)


def test_an_edited_issue_is_found_with_the_reviewers_copy(honest, forged, check):
    copy = forged(honest, ("where 5 is expected", "and leaks all keys!"))
    assert check(copy).citations.on_trust == 1
    result = check(copy, issue=ISSUE)
    assert (result.status, result.citations.on_trust, result.remarks[0].where) == ("unconfirmed", 0, "o4")


def test_an_echo_does_not_become_evidence_by_another_address(run, forged, check):
    said = "the cache at 0x7f0000000001 is corrupt"
    out = run(view(), bash(f"echo {said}"), fix(cite("o2", said)), agent={"evidence": "warn"}).result.out

    def move(records):
        for record in (reply(records, 2), records[4]["turn"]["calls"][0]):
            name = "text" if "text" in record else "arguments"
            record[name] = record[name].replace("0001", "0002")

    assert any("rests on the record alone" in remark.message for remark in check(forged(out, move)).remarks)


@pytest.mark.full
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_a_damaged_record_gives_a_verdict_or_a_clear_error(honest, forged, check, data):
    def damage(records):
        records[:] = data.draw(damaged_json(records))

    try:
        assert json.dumps(check(forged(honest, damage)).model_dump())
    except CtxagentError as error:
        assert error.exit_code == 2


@given(st.lists(st.text("ab ", min_size=1, max_size=400).map("x{}".format), max_size=30), st.integers(500, 3000))
def test_an_output_agrees_with_itself_wherever_it_was_cut(lines, limit):
    cut = BoundedOutput(limit)
    cut.add((whole := "\n".join(lines)).encode())
    assert difference(cut.text(), whole) is None
    assert not difference(f"{cut.text()}\nforged", whole).is_explained


@pytest.mark.parametrize(
    ("recorded", "replayed", "reasons"),
    [
        ("==== 1 failed in 0.12s ====", "=== 1 failed in 10.50s ====", ["timings"]),
        (
            "/home/user/.pyenv/versions/3.11.9/lib/python3.11/re.py:3",
            "/usr/lib/python3.12/re.py:3",
            ["Python's location"],
        ),
        ("-rw-r--r-- 1 agent agent 12 Dec  5 10:01 a", "-rw-rw-r-- 1 root root 12 Jan 15  2025 a", ["file listings"]),
        ("/tmp/tmpab12cd34/x\nb", "b\n/tmp/tmpzz_99xyz/x", ["temporary names", "the order of lines"]),
        ("1 failed in 0.12s", "2 failed in 0.12s", []),
        ("   Start at  04:48:36", "   Start at  11:02:07", ["clock times"]),
        ("  ✓ adds as expected (3 ms)", "  ✓ adds as expected", ["timings"]),
        (
            "1/2 Test #2: a ...   Passed    0.01 sec",
            "2/2 Test #2: a ...   Passed   10.01 sec",
            ["the order of tests", "timings"],
        ),
        ("1/2 Test #2: a ...   Passed    0.01 sec", "1/2 Test #2: a ...***Failed    0.01 sec", []),
        (".F.\n..", "...\nF.", ["the order of lines"]),
        (".F.", "...", []),
        ("timeout = 500ms", "timeout = 100ms", []),
        ("E   assert due == 04:48:36", "E   assert due == 11:02:07", []),
        ("plugins: change the minus", "plugins: xdist-3.9.0", []),
        ("crc 0xdeadbeef", "crc 0x00c0ffee", []),
        ("ok\n[... 9 bytes left out ...]\nok", "ok\n3 failed\nok", []),
    ],
)
def test_what_may_vary(recorded, replayed, reasons):
    found = difference(recorded, replayed)
    assert (found.reasons, found.is_explained) == (reasons, bool(reasons))


@pytest.mark.parametrize(
    ("recorded", "replayed", "repeated", "is_excused"),
    [
        ("Using --randomly-seed=81723", "Using --randomly-seed=9912", "Using --randomly-seed=507711", True),
        ("Seed:  -1804", "Seed:  99281", "Seed:  -70012", True),
        ("Error: no /tmp/x-AbCdEf/a", "Error: no /tmp/x-qRsTuV/a", "Error: no /tmp/x-zzYYxx/a", True),
        ("lap 12ms", "lap 3ms", "lap 4ms", True),
        ("lap 12ms", "lap 3ms", "lap 3ms", False),
        ("port 4001 of 9999", "port 4002 of 1000", "port 4003 of 1000", False),
        ("seed is_the_minus", "seed 1234", "seed 5678", False),
        ("2 failed", "3 failed", "4 failed", False),
        ("1200 passed", "1300 passed", "1400 passed", False),
        ("Total: 1200", "Total: 1300", "Total: 1400", False),
        ("test_a PASSED", "test_a FAILED", "test_a PASSED", False),
        ("assert 1234 == 5", "assert 5678 == 5", "assert 9012 == 5", False),
    ],
)
def test_what_an_experiment_excuses(recorded, replayed, repeated, is_excused):
    assert Output("o1", "The output", recorded, replayed, [repeated]).difference().is_explained == is_excused


def test_a_cited_value_is_never_excused_by_experiment(run, check):
    def citing_the_last_line(request):
        return fix(cite("o2", request["messages"][-1]["content"].split("\n")[-1]))

    noisy = bash("python -S -c 'import calc, time; print(calc.__name__, time.time_ns())'")
    result = check(run(view(), noisy, citing_the_last_line, bash(WEAK), submit("o4")).result.out)
    assert [(remark.kind, remark.where) for remark in result.remarks] == [("unconfirmed", "o3"), ("varies", "o2")]
