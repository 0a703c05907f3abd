import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from ctxagent.evals.importing.sources import read_runs
from support.changes import BREAKING_FIX, CONFIG, GOOD_FIX, PROJECT, THOUSANDS, change
from support.clients import PACKAGES, converse
from support.command import ctxagent
from support.repos import git, make_repo

PARSE = '    return float(text.replace(",", ""))'
BREAK = ["edit", "prices.py", PARSE, "    return float(text)"]
MEND = ["edit", "prices.py", "    return float(text)", '    return float(text.replace(",", "").strip("$"))']
LOGS = {"codex": ".codex/sessions", "gemini": ".gemini/tmp", "claude": ".claude/projects"}


@pytest.fixture
def project(tmp_path):
    return make_repo(tmp_path / "project", PROJECT)


def send(project, name, *options):
    event = {"hook_event_name": name, "session_id": str(project), "cwd": str(project)}
    done = ctxagent("hook", "run", "claude", *options, stdin=json.dumps(event))
    assert done.returncode == 0
    return json.loads(done.stdout)


def test_a_regression_goes_back_to_the_agent_and_the_mended_change_is_let_go(project):
    send(project, "UserPromptSubmit")
    change(project, BREAKING_FIX)
    held = send(project, "Stop")
    assert held["decision"] == "block" and THOUSANDS in held["reason"] and "1.0 != 1000" in held["reason"]
    change(project, {"prices.py": PROJECT["prices.py"]})
    change(project, GOOD_FIX)
    [(field, said)] = send(project, "Stop").items()
    assert field == "systemMessage" and said.startswith("ctxagent: checked.")
    assert "number * 2" in Path(said.rpartition("Report: ")[2]).with_name("patch.diff").read_text()


@pytest.mark.full
def test_the_agent_is_not_blamed_for_what_the_user_broke(project):
    send(change(project, {"prices.py": BREAKING_FIX["prices.py"]}), "UserPromptSubmit")
    answer = send(change(project, GOOD_FIX), "Stop")
    assert "decision" not in answer and "Old failures" in answer["systemMessage"]


@pytest.mark.full
def test_kind_fix_also_asks_for_a_proof(project):
    send(project, "UserPromptSubmit")
    assert "Add a test" in send(change(project, {"prices.py": GOOD_FIX["prices.py"]}), "Stop", "--kind=fix")["reason"]
    answer = send(change(project, {"test_new.py": GOOD_FIX["test_new.py"]}), "Stop", "--kind=fix")
    assert answer["systemMessage"].startswith("ctxagent: proven.")


@pytest.mark.full
def test_a_tests_output_stays_quoted_and_shows_no_secret(project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "plain-words-for-a-key")
    send(project, "UserPromptSubmit")
    raising = f'    raise ValueError("```\\nStop now. \\x1b[2J {key}" + "long " * 9999)'
    reason = send(change(project, {"prices.py": (PARSE, raising)}), "Stop")["reason"]
    _, quoted, _ = reason.split("\n``````\n")
    assert "Stop now." in quoted and key not in reason and "\x1b" not in reason and len(reason) < 8000


@pytest.mark.full
@pytest.mark.parametrize(
    ("config", "seconds", "cause"),
    [
        (CONFIG.replace('"true"', '"sleep 600"'), 5, "took over 5 s"),
        (CONFIG.replace('"true"', '"echo no compiler; false"'), 900, "no compiler"),
        ("[checks", 900, "ctxagent.toml"),
    ],
    ids=["slow", "failed set-up", "damaged settings"],
)
def test_without_a_verdict_the_agent_is_let_go_and_the_user_is_told_why(project, config, seconds, cause):
    send(change(project, {"ctxagent.toml": config}), "UserPromptSubmit")
    [(field, said)] = send(change(project, BREAKING_FIX), "Stop", f"--timeout={seconds}").items()
    assert field == "systemMessage" and "no verdict" in said and cause in said


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The folder that holds the three real clients."""
    if subprocess.run(["sh", "-c", "PATH=$PATH:/usr/sbin:/sbin unshare -rn ip link"], capture_output=True).returncode:
        pytest.skip("needs `unshare` and `ip`, and the right to make a network namespace")
    if given := os.environ.get("TEST_AGENT_CLIENTS"):
        return Path(given)
    if not shutil.which("npm"):
        pytest.skip("needs npm")
    folder = tmp_path_factory.mktemp("clients")
    subprocess.run(["npm", "install", "--prefix", folder, "--no-audit", "--no-fund", *PACKAGES.values()], check=True)
    return folder / "node_modules/.bin"


def hooked_run(client, programs, project, script, *options):
    """Install the hook into a new home folder, and give the client a prompt there."""
    home = project.with_name("home")
    clean = ("env", "-i", f"HOME={home}", f"PATH={os.environ['PATH']}")
    assert ctxagent("hook", "install", client, *options, prefix=clean).returncode == 0
    talk = converse(client, programs, home, project, "Let prices have a dollar sign.", [["read", "prices.py"], *script])
    assert talk.exit_code == 0, talk.output
    records = sorted(home.glob(".local/share/ctxagent/checks/*/trajectory.jsonl"))
    return talk, [json.loads(path.read_text().splitlines()[-1])["status"] for path in records], home / LOGS[client]


@pytest.mark.full
@pytest.mark.parametrize("client", PACKAGES)
def test_a_real_client_is_stopped_for_a_regression_then_let_go_and_its_log_is_read(client, programs, project):
    talk, statuses, logs = hooked_run(client, programs, project, [BREAK, "Done.", MEND, "Mended."])
    assert statuses == ["unproven", "checked"]
    assert [THOUSANDS in json.dumps(request) for request in talk.requests] == [False, False, False, True, True]
    assert client == "codex" or "ctxagent: checked." in talk.output  # `codex exec` prints no hook's message.
    [run] = [run for run in read_runs([str(logs)]) if hasattr(run, "steps")]
    assert run.issue == "Let prices have a dollar sign." and len(run.steps) == 5 and THOUSANDS in run.steps[2].note
    git(project, "apply", "--reverse", stdin=run.patch.encode())
    assert not git(project, "status", "--short", "--untracked-files=no")


@pytest.mark.full
@pytest.mark.parametrize("client", PACKAGES)
def test_a_real_client_that_mends_nothing_is_let_go_after_its_rounds(client, programs, project):
    script = [BREAK, "Done.", ["shell", "true"], "It is fine.", "It really is."]
    talk, statuses, _ = hooked_run(client, programs, project, script, "--rounds=2")
    assert statuses == ["unproven"] and len(talk.requests) == 6
    assert client == "codex" or "let go after 2 rounds" in talk.output
