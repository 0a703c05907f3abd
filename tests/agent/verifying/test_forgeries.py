"""A run that was edited afterwards never verifies."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ctxagent.agent import solve
from ctxagent.agent.verifying.outputs import difference
from ctxagent.sandbox.output import BoundedOutput
from ctxagent.store import CtxagentError, load_config
from support.actions import CALC, FROM_ISSUE, ISSUE, bash, cite, fix, submit, view
from support.contests import WEAK
from support.fuzzing import damaged_json
from support.repos import make_repo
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
        ("crc 0xdeadbeef", "crc 0x00c0ffee", []),
        ("ok\n[... 9 bytes left out ...]\nok", "ok\n3 failed\nok", []),
    ],
)
def test_what_may_vary(recorded, replayed, reasons):
    found = difference(recorded, replayed)
    assert (found.reasons, found.is_explained) == (reasons, bool(reasons))
