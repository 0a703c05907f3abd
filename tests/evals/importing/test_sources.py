import codecs
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.evals.importing.chat import step_of
from ctxagent.evals.importing.record import LoggedRun, Skipped
from ctxagent.evals.importing.sources import read_runs
from ctxagent.store import InputError
from support.actions import CALC, ISSUE, WHOLE_FIX, bash
from support.logs import BUGS, REAL, diff_of, mini_log, needs_real_runs, save_logs
from support.repos import make_repo
from support.servers import ModelServer
from support.tasks import FILES, evaluate, save_rows, task


def read(*paths):
    return list(read_runs(map(str, paths)))


@pytest.fixture(scope="module")
def real():
    return read(REAL)


@needs_real_runs
def test_every_real_file_imports_or_is_explained(real):
    runs = [run for run in real if isinstance(run, LoggedRun)]
    formats = {"mini-swe-agent-1": 251, "swe-agent": 7, "swe-smith": 8, "openhands": 10, "atif": 10}
    assert Counter(run.format for run in runs) == formats
    skipped = {each.place.rpartition("/")[2] for each in real if isinstance(each, Skipped)}
    assert {name for name in skipped if not name.startswith("LICENSE")} == {"labels.json"}
    for run in runs:
        if run.format in ("mini-swe-agent-1", "swe-agent"):
            assert run.patch.startswith("diff --git") and "\r" not in run.patch.partition("\n")[0], run.place
        if run.task:
            assert run.repo and run.actions and 0 < len(run.issue) < len(run.prompt), run.place
        assert run.evaluation == (run.format == "mini-swe-agent-1")


@needs_real_runs
def test_the_traps_of_real_formats(real):
    runs = [run for run in real if isinstance(run, LoggedRun)]
    (after_demo,) = (run for run in runs if run.task == "pydicom__pydicom-1458")
    assert after_demo.issue.startswith("Pixel Representation") and len(after_demo.steps) == 12
    (graded,) = (run for run in runs if run.place.endswith("pr_8316.traj"))
    assert (graded.repo, graded.commit, graded.resolved) == ("pydantic/pydantic", "acb0f10f", True)
    assert "python__mypy-15976" in {run.task for run in runs}
    foreign = [run for run in runs if run.warning]
    assert [run.repo for run in foreign] == ["arrow-py/arrow", "pudo/dataset", "sqlfluff/sqlfluff"]
    assert not any(run.patch for run in foreign)


def test_our_own_run(run, tmp_path):
    solved = run(*WHOLE_FIX)
    (logged,) = read(tmp_path / "out")
    assert (logged.format, logged.issue, logged.patch) == ("ctxagent", ISSUE, solved.patch)
    assert [(a.id, a.tool, a.edits) for a in logged.actions[:2]] == [("o1", "view", False), ("o2", "edit", True)]
    assert logged.actions[1].citations[0].verdict == "valid"
    file = tmp_path / "out/trajectory.jsonl"
    file.write_bytes(file.read_bytes()[:-50])
    assert "cut off" in read(tmp_path / "out")[0].reason


@pytest.mark.full
def test_a_run_of_mini_swe_agent_2(tmp_path):
    pytest.importorskip("minisweagent")
    submit = bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff")
    script = [
        "I forgot to call.",
        [bash("cat calc.py"), bash("echo two")],
        bash("sed -i 's/a - b/a + b/' calc.py"),
        submit,
    ]
    tasks = [task(make_repo(tmp_path / "repo", FILES), repo="acme/calc")]
    with ModelServer(script) as model:
        evaluate(tmp_path, tasks, "--harness", "mini", "--base-url", model.url)
    (run,) = read(tmp_path / "out")
    assert (run.format, run.task, run.repo, run.resolved) == ("mini-swe-agent-2", "calc-1", "acme/calc", True)
    assert run.issue == ISSUE and "+    return a + b" in run.patch
    assert run.steps[0].text == "I forgot to call." and "No tool calls" in run.steps[0].note
    first, second = run.steps[1].actions
    assert CALC.strip() in first.output and "two" in second.output


def test_bad_files_are_named_and_the_rest_is_read(tmp_path):
    folder = save_logs(tmp_path, [mini_log("first")])
    whole = json.dumps(mini_log("shipping"))
    bad = {
        "cut.json": (json.dumps(mini_log("shipping"), indent=2)[:900], "not valid JSON"),
        "cut.traj": (json.dumps(mini_log("shipping"), indent=2)[:900], "cut off"),
        "empty.json": ("", "empty"),
        "other.json": ('{"name": "x"}', "no trajectory"),
        "shape.json": ('{"messages": [{"content": "x"}]}', "lacks 'role'"),
        "silent.json": ('{"messages": []}', "never takes a turn"),
        "deep.json": ("[" * 100_000, "too deeply"),
        "notes.txt": ("hello", "ends in none"),
    }
    for name, (text, _) in bad.items():
        (folder / name).write_text(text)
    (folder / "rows.jsonl").write_text(f"{whole}\n{whole[:500]}")
    found = read(folder)
    reasons = {each.place.rpartition("/")[2]: each.reason for each in found if isinstance(each, Skipped)}
    assert all(words in reasons[name] for name, (_, words) in bad.items()), reasons
    assert "cut off" in reasons["rows.jsonl, line 2"]
    assert [run.task for run in found if isinstance(run, LoggedRun)] == ["acme__shop-1", "acme__shop-2"]
    with pytest.raises(InputError, match="no file or folder"):
        read(folder / "absent")


def test_saved_variants_and_parquet_read_alike(tmp_path):
    logs = [mini_log(bug) for bug in BUGS]
    expected = [run.digest for run in read(save_rows(tmp_path / "clean.jsonl", logs))]
    (tmp_path / "windows.jsonl").write_bytes(codecs.BOM_UTF8 + "\r\n\r\n".join(map(json.dumps, logs)).encode())
    (tmp_path / "list.json").write_text(json.dumps(logs, indent=1), encoding="utf-16")
    for name in ("windows.jsonl", "list.json"):
        assert [run.digest for run in read(tmp_path / name)] == expected
    parquet = pytest.importorskip("pyarrow.parquet")
    rows = [{"messages": json.dumps(log["messages"]), "patch": log["info"]["submission"]} for log in logs]
    parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert [run.digest for run in read(tmp_path / "rows.parquet")] == expected


def test_a_patch_of_another_repository_is_left_out(tmp_path):
    foreign = diff_of("a\n", "b\n", "other/thing.py") + "--- /dev/null\n+++ b/try_first.py\n@@ -0,0 +1 @@\n+x\n"
    (run,) = read(save_rows(tmp_path / "row.jsonl", [{"messages": mini_log("first")["messages"], "patch": foreign}]))
    assert not run.patch and "other/thing.py" in run.warning


@given(st.lists(st.sampled_from(["x", "\n", "</parameter> y", "<b>", "</function> z", "&amp;", "```"])).map("".join))
def test_the_xml_form_escapes_nothing(value):
    text = f"Look.\n<function=bash>\n<parameter=command>{value}</parameter>\n<parameter=n>1</parameter>\n</function>"
    step = step_of({"content": text})
    assert (step.text, [a.arguments for a in step.actions]) == ("Look.", [{"command": value, "n": "1"}])


_KEYS = [
    "messages",
    "role",
    "content",
    "history",
    "trajectory",
    "info",
    "steps",
    "source",
    "id",
    "test_result",
    "agent",
]
_WORDS = st.sampled_from(["assistant", "user", "agent", "ATIF-v1.6", "ActionEvent", "start", "[]"])
_FIELDS = st.sampled_from([*_KEYS, "schema_version", "action", "kind", "tool_calls", "type", "ctxagent", "report"])


@given(
    st.recursive(
        st.none() | st.integers(0, 2) | _WORDS, lambda v: st.lists(v, max_size=3) | st.dictionaries(_FIELDS, v)
    )
)
def test_no_json_makes_reading_fail(tmp_path_factory, value):
    file = tmp_path_factory.getbasetemp() / "any.json"
    file.write_text(json.dumps(value))
    assert read(file)
