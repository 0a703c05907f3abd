import json
import signal
import subprocess
import threading

import pytest

from support.command import CTXAGENT, ctxagent, wait_until
from support.logs import BUGS, mini_log, save_logs
from support.servers import ModelServer
from support.training import PAIR


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path / "home"))
    markup = [("Look.", "ls", "[/bold] \x1b]0;title\x07")]
    return save_logs(tmp_path / "logs", [mini_log(bug, extra=markup) for bug in BUGS])


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_mine_names_bad_files_and_audit_passes(logs, tmp_path):
    (logs / "[red]cut.json").write_text('{"messages": [')
    done = ctxagent("pairs", "mine", logs, "--out", tmp_path / "pairs.jsonl")
    assert done.returncode == 0 and "[red]cut.json: it is cut off" in done.stderr
    assert "same function or class" in done.stdout and "Wrote 6 pairs" in done.stdout
    audit = json.loads(ctxagent("pairs", "audit", tmp_path / "pairs.jsonl", "--json").stdout)
    assert audit["passed"] and (audit["pairs"], audit["couples"]) == (6, 3)


def test_no_pairs_is_explained_and_keeps_an_earlier_file(logs, tmp_path):
    out = tmp_path / "pairs.jsonl"
    out.write_text(earlier := json.dumps(PAIR))
    done = ctxagent("pairs", "mine", logs, "--out", out, "--strict", "--json")
    assert done.returncode == 1 and "Drop --strict" in json.loads(done.stdout)["explanation"]
    assert out.read_text() == earlier and sorted(p.name for p in tmp_path.iterdir() if p.is_file()) == [out.name]


def test_a_file_that_is_not_pairs_is_never_replaced(logs, tmp_path):
    (out := tmp_path / "tasks.jsonl").write_text(tasks := '{"instance_id": "calc-1"}\n')
    assert ctxagent("pairs", "mine", logs, "--out", out).returncode == 2 and out.read_text() == tasks


def test_runs_are_never_overwritten(logs):
    before = (logs / "0.traj.json").read_bytes()
    assert ctxagent("pairs", "mine", logs, "--out", logs / "0.traj.json").returncode == 2
    assert (logs / "0.traj.json").read_bytes() == before


def verdict(request):
    prompt = request["messages"][0]["content"]
    if "try_first" not in prompt:
        return "Fair.\n**VERDICT:** valid"
    if "try_discount" in prompt:
        return "It is not valid.\nVERDICT: invalid"
    return "VERDICT: valid" if BUGS["first"][2] in prompt else "I cannot say [/red]."


def test_uncertain_pairs_wait_for_review(logs, tmp_path):
    out, waiting = tmp_path / "pairs.jsonl", tmp_path / "pairs.uncertain.jsonl"
    with ModelServer([verdict] * 99) as model:
        mining = ("pairs", "mine", logs, "--out", out, "--base-url", model.url, "--json")
        result = json.loads(ctxagent(*mining).stdout)
        assert (result["pairs"], result["uncertain"], len(rows(waiting))) == (2, 2, 2)
        assert "model-labelled by scripted" in rows(out)[0]["verdict"]
        assert json.loads(ctxagent("pairs", "review", out, "--json").stdout)["waiting"] == 2
        done = ctxagent("pairs", "review", out, stdin="a\n")
        assert "[/bold]" in done.stderr and "\x1b]" not in done.stderr
        assert len(rows(out)) == 4 and not waiting.exists()
        # Neither the model nor the reviewer is asked twice.
        assert json.loads(ctxagent(*mining).stdout)["pairs"] == 4
        assert len(model.completions) == 6


def test_an_interruption_leaves_no_file(logs, tmp_path):
    with ModelServer([lambda _: threading.Event().wait()] * 9) as model:
        command = [CTXAGENT, "pairs", "mine", logs, "--out", tmp_path / "p.jsonl", "--base-url", model.url, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda: model.completions)
            process.send_signal(signal.SIGTERM)
            said, errors = process.communicate()
    assert process.returncode == 143 and "Interrupted" in json.loads(said)["error"] and "Traceback" not in errors
    assert not [path for path in tmp_path.iterdir() if path.is_file()]
