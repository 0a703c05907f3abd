import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxagent.common.redaction.redactor import redact_secrets
from ctxagent.evals.importing.chat import call_of
from ctxagent.evals.importing.export import Export, to_chat_row
from ctxagent.evals.importing.record import LoggedRun, LoggedStep
from ctxagent.evals.importing.sources import read_runs
from support.actions import WHOLE_FIX
from support.command import ctxagent
from support.logs import REAL, mini_log, needs_real_runs, save_logs

# In pieces, so that no scanner takes this file for a leak.
SECRETS = [
    "sk-" + "ant-api03-" + "aB3" * 9,
    "ghp" + "_" + "aB3" * 12,
    "hf" + "_" + "aBc" * 11,
    "AKIA" + "IOSFODNN7EXAMPLE",
    "eyJ" + "hbGciOiJIUzI1.eyJ" + "zdWIiOiIxMjM0.SflKxwRJSMeKKF2Q",
]


def essence(run):
    steps = [(s.text, s.written, [(a.tool, a.arguments, a.output, a.citations) for a in s.actions]) for s in run.steps]
    return run.issue, run.patch, run.task, run.repo, run.resolved, steps


def runs_in(*paths):
    return [run for run in read_runs(map(str, paths)) if isinstance(run, LoggedRun)]


def test_our_run_goes_out_and_comes_back_whole(run, tmp_path):
    run(*WHOLE_FIX)
    done = ctxagent("export", tmp_path / "out", tmp_path / "out", "--out", tmp_path / "atif", "--json")
    assert json.loads(done.stdout)["runs"] == 1
    assert essence(*runs_in(tmp_path / "atif")) == essence(*runs_in(tmp_path / "out"))
    Export([str(tmp_path / "out")]).to_chat_rows(tmp_path / "sft.jsonl")
    row = json.loads((tmp_path / "sft.jsonl").read_text())
    assert [m["role"] for m in row["messages"]] == ["system", "user", *["assistant", "tool"] * 3, "assistant"]
    assert row["messages"][2]["tool_calls"][0]["id"] == row["messages"][3]["tool_call_id"]
    assert "edit" in [tool["function"]["name"] for tool in row["tools"]]


@needs_real_runs
def test_real_runs_are_valid_atif(tmp_path):
    models = pytest.importorskip("harbor.models.trajectories", reason="Harbor's own models are not installed")
    Export([str(REAL)]).to_atif(tmp_path)
    files = list(tmp_path.iterdir())
    assert len(files) > 280
    for file in files:
        models.Trajectory.model_validate_json(file.read_bytes())


def test_chat_rows_keep_the_form_and_lose_the_secrets(tmp_path):
    log = mini_log("first", repo="django__django", extra=[("Look.", "env", f"KEY={SECRETS[0]}")], resolved=True)
    folder = save_logs(tmp_path / "logs", [log, log, mini_log("shipping")])
    job = Export([str(folder)], resolved=True)
    job.to_chat_rows(tmp_path / "sft.jsonl")
    assert job.counts == {"runs": 1, "duplicates": 1, "not_resolved": 1, "evaluation": 1}
    row = json.loads((tmp_path / "sft.jsonl").read_text())
    assert row["evaluation"]
    assert row["messages"] == json.loads(json.dumps(log["messages"][:-1]).replace(SECRETS[0], "[redacted]"))


def test_an_input_is_never_overwritten(tmp_path):
    file = save_logs(tmp_path, [mini_log("first")]) / "0.traj.json"
    before = file.read_bytes()
    assert ctxagent("export", tmp_path, "--out", file).returncode == 2
    assert file.read_bytes() == before


@given(st.sampled_from(SECRETS), st.text(), st.text(), st.sampled_from(" \n\"'=:"))
def test_tokens_go_wherever_they_stand(secret, before, after, edge):
    assert secret not in redact_secrets(before + edge + secret + edge + after)


@pytest.mark.parametrize(
    "text",
    [
        "postgres://app:hunter2hunter@db/x",
        'DB_PASSWORD = "hunter2hunter"',
        "{'api_key': 'hunter2hunter'}",
        "export AWS_SECRET_ACCESS_KEY=hunter2hunter",
        "Authorization: Bearer hunter2hunter2hunter2",
        "-----BEGIN RSA PRIVATE" + " KEY-----\nhunter2hunter2hunter2\n",
    ],
)
def test_labelled_secrets_go(text):
    assert "hunter2" not in redact_secrets(text)


@pytest.mark.parametrize(
    "text",
    ["token = parser.next_token", "password = make_password2(raw)", "task-runner-0123456789abcdefghij", "a://b:80/c"],
)
def test_code_stays(text):
    assert redact_secrets(text) == text


def test_secrets_in_a_calls_arguments_are_redacted_before_json_escapes_them():
    command = 'export API_KEY="abcd1234efgh5678"\nsk-proj-abcdefghij0123456789\nSECRET_KEY = "Winter.2024(x)"'
    step = LoggedStep("", [call_of("bash", {"command": command, "password": "hunter2hunter2"}, "call-1")])
    row = json.dumps(to_chat_row(LoggedRun("ctxagent", [step])))
    assert row.count("[redacted]") == 4 and "export API_KEY" in row
