"""The command, as a user or a script runs it."""

import json
import signal
import socket
import subprocess
import uuid

import pytest

from ctxagent.common.home import home
from ctxagent.store import read_trajectory
from support.actions import CHECK, ISSUE, WHOLE_FIX, bash, cite, fix, submit, view
from support.command import CTXAGENT, ctxagent, wait_until
from support.repos import processes_with, write_files
from support.servers import ModelServer

KEY = "sk-live-0123456789abcdef"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def solve(repo, out):
    def solve(script, *options, issue=ISSUE, **running):
        with ModelServer(script) as server:
            return ctxagent("solve", repo, issue, "--base-url", server.url, "--out", out, *options, **running)

    return solve


def test_json_is_one_object_with_the_contracts_fields(solve, out):
    done = solve([view(), fix(cite("o1", "not in the file")), fix(), bash(CHECK), submit("o4")], "--json")
    printed = json.loads(done.stdout)
    assert (done.returncode, printed["status"], printed["steps"]) == (0, "proven", 5)
    assert printed["refusals"] == ["quote_not_found"]
    assert sorted(path.name for path in out.iterdir()) == ["ctxagent.log", "patch.diff", "trajectory.jsonl"]
    assert solve([view(), fix()], "--json").returncode == solve([], "--json").returncode == 1


def test_the_view_shows_steps_verdicts_evidence_and_proof_as_plain_text(solve):
    hostile = "[/red][bold]x \x1b[2J\x1b]0;title\x07"
    script = [view(), fix([]), fix(), bash(f"{CHECK} # {hostile}"), ("submit", {"summary": hostile, "proof": "o4"})]
    done = solve(script)
    assert "refused (no_evidence)" in done.stderr and "✓ o1 return a - b" in done.stderr
    assert any("@@" in line and "✓ o1 return a - b" in line for line in done.stdout.split("\n"))
    for part in (
        "+    return a + b",
        "exit code 1",
        "proven (not fully checked)  5 steps, 1 refusal, 500 tokens in",
        "[/red][bold]x",
    ):
        assert part in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_issue_file_reads_the_same_however_it_was_saved(solve, out, tmp_path, encoding):
    file = write_files(tmp_path, {"issue": "\r\nCafé\r\n\r\nis wrong\r\n".encode(encoding)}) / "issue"
    solve([], issue=file)
    assert read_trajectory(out).start.issue == "Café\n\nis wrong"


def test_an_issue_from_standard_input_or_as_long_text(solve, out):
    solve([], issue="-", stdin="Piped in\n")
    assert read_trajectory(out).start.issue == "Piped in"
    solve([], issue="x" * 5000)
    assert read_trajectory(out).start.issue == "x" * 5000


def test_a_key_is_in_no_output(solve, repo, out, tmp_path):
    config = write_files(tmp_path, {"c.toml": f'[model]\napi_key = "{KEY}"'}) / "c.toml"
    write_files(repo, {"settings.txt": KEY})
    done = solve([bash(f"cat settings.txt | tee copy; env; false {KEY}")], "--config", config, issue=f"I use {KEY}")
    assert "[redacted]" in done.stderr
    assert KEY not in done.stdout + done.stderr + (out / "trajectory.jsonl").read_text()


BAD_INPUT = {
    "missing repository": (["{tmp}/nowhere", ISSUE], "does not exist"),
    "a file for a repository": (["{repo}/calc.py", ISSUE], "is not a folder"),
    "empty issue": (["{repo}", " \n"], "issue is empty"),
    "missing issue file": (["{repo}", "isue.md"], "Cannot read the file"),
    "endless issue file": (["{repo}", "/dev/zero"], "over 200,000 characters"),
    "no issue": (["{repo}"], "Give a repository and an issue"),
    "bad number": (["{repo}", ISSUE, "--max-steps", "0"], "max_steps"),
    "bad choice": (["{repo}", ISSUE, "--evidence", "maybe"], "maybe"),
    "bad setting": (["{repo}", ISSUE, "--set", "agent.max_step=3"], "Did you mean `agent.max_steps`"),
    "bad URL": (["{repo}", ISSUE, "--base-url", "localhost:8000"], "must look like"),
    "a file for --out": (["{repo}", ISSUE, "--out", "{repo}/calc.py"], "Cannot use"),
    "an image without Docker": (["{repo}", ISSUE, "--image", "python:3.12"], "needs Docker"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_exits_2_with_one_message(repo, tmp_path, case):
    arguments, message = BAD_INPUT[case]
    done = ctxagent("solve", *(word.format(repo=repo, tmp=tmp_path) for word in arguments), "--json")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (2, "error")
    assert done.stderr.count("Error:") == 1 and message in done.stderr


def test_a_dead_endpoint_exits_3(repo, out):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://me:password@127.0.0.1:{reserved.getsockname()[1]}/v1"
        done = ctxagent("solve", repo, ISSUE, "--base-url", url, "--out", out)
        diagnosis = ctxagent("doctor", "--base-url", url, "--json")
    assert done.returncode == diagnosis.returncode == 3
    assert "cannot be reached" in done.stderr and "password" not in done.stderr
    assert read_trajectory(out).end.status == "error"
    assert [check["name"] for check in json.loads(diagnosis.stdout)["checks"] if not check["ok"]] == ["model"]


def test_a_full_disk_exits_3_and_keeps_the_whole_steps(solve, out, tmp_path):
    out.mkdir()
    script = f'mount -t tmpfs -o size=40k none {out} && "$@"; code=$?; cp -r {out} {tmp_path}/kept; exit $code'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    done = solve([view(), fix(), *(bash(f"seq {n} 9000") for n in range(9))], "--json", prefix=small_disk)
    assert (done.returncode, json.loads(done.stdout)["status"]) == (3, "error")
    assert done.stderr.count("Error: The disk is full") == 1
    assert len(read_trajectory(tmp_path / "kept").steps) >= 2


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_killed_run_leaves_no_process_and_can_be_resumed(repo, out, how):
    marker = f"1000.{uuid.uuid4().int}"
    with ModelServer([view(), fix(), bash(f"setsid sleep {marker} & sleep {marker}"), *WHOLE_FIX[2:]]) as server:
        command = [CTXAGENT, "solve", repo, ISSUE, "--base-url", server.url, "--out", out, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as solving:
            wait_until(lambda: len(processes_with(marker)) >= 2)
            assert "Another run is writing" in ctxagent("solve", "--resume", out).stderr
            solving.send_signal(how)
            printed = solving.stdout.read()
        wait_until(lambda: not processes_with(marker))
        if how != signal.SIGKILL:
            assert (solving.returncode, json.loads(printed)["stop_reason"]) == (128 + how, "interrupted")
            assert "a + b" in (out / "patch.diff").read_text()
        assert ctxagent("solve", "--resume", out).returncode == 0
    assert list((home() / "work").iterdir()) == []


def test_a_person_can_type_the_actions(repo, out):
    typed = f"what\nview calc.py 1 3\ncite o1 return a - b\nedit calc.py\na - b\n.\na + b\n.\nbash {CHECK}\n"
    paused = ctxagent("solve", repo, ISSUE, "--model", "manual", "--out", out, stdin=typed)
    assert paused.returncode == 1 and "[o1] calc.py, lines 1-3" in paused.stderr and "--resume" in paused.stdout
    assert ctxagent("solve", "--resume", out, "--apply", stdin="submit o3 It subtracted.\n").returncode == 0
    assert "a + b" in (repo / "calc.py").read_text()


def test_clean_frees_caches_and_keeps_runs(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path / "state"))
    with ModelServer(WHOLE_FIX) as server:
        assert ctxagent("solve", repo, ISSUE, "--base-url", server.url).returncode == 0
    assert json.loads(ctxagent("clean", "--json").stdout)["bytes"] > 0
    kept = {path.name for path in home().rglob("*") if path.is_file()}
    assert kept == {"ctxagent.log", "patch.diff", "trajectory.jsonl"}


def test_solving_against_an_endpoint_imports_no_torch(solve, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = {line.rpartition("|")[2].strip() for line in solve(WHOLE_FIX).stderr.split("\n")}
    assert "httpx" in imported and imported.isdisjoint({"torch", "transformers"})
