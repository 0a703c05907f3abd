"""The action's own step, run as a runner runs it: a shallow checkout, a bare `origin`, and scripted servers."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.actions import CALC, CHECK, FROM_ISSUE, ISSUE, bash, fix, submit, view
from support.best_of import WEAK
from support.command import ctxagent, wait_until
from support.credentials import JWT, PASSWORD, VENDOR_TOKENS
from support.repos import git, read_tree, write_files
from support.servers import Http, JsonServer, ModelServer

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
EXAMPLE = ROOT / "examples/github-action/ctxagent.yml"
SERVER = "https://github.example"
TOKEN, KEY = "ghs_runner_token", "sk-the-model-key"
TITLE = 'add is wrong"; $(touch injected) `touch injected`'
SAID = "::error::forged ##[error]forged"


class Runner:
    def __init__(self, folder, api):
        self.folder, self.api = folder, api
        self.workspace, self.temp = folder / "workspace", folder / "temp"

    def start(self, url, **given):
        (step,) = (step for step in ACTION["runs"]["steps"] if step.get("id") == "solve")
        inputs = {name: spec.get("default", "") for name, spec in ACTION["inputs"].items()}
        inputs |= {"issue": "7", "github-token": TOKEN, "api-key": KEY, "base-url": url} | given
        env = {name: inputs[re.fullmatch(r"\${{ inputs\.(\S+) }}", value)[1]] for name, value in step["env"].items()}
        places = {"ACTION_PATH": ROOT, "WORKSPACE": self.workspace, "SERVER_URL": SERVER, "API_URL": self.api.root}
        places |= {"REPOSITORY": "acme/calc", "OUTPUT": self.temp / "output", "STEP_SUMMARY": self.temp / "summary"}
        env |= {f"GITHUB_{name}": str(value) for name, value in places.items()} | {"RUNNER_TEMP": str(self.temp)}
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        return subprocess.Popen(command, cwd=self.workspace, env=os.environ | env, stdout=subprocess.PIPE, text=True)

    def finish(self, process):
        self.log, _ = process.communicate()
        self.outputs = dict(line.split("=", 1) for line in (self.temp / "output").read_text().splitlines())
        return process.returncode

    @property
    def commands(self):
        """Those that a runner would obey."""
        obeyed = re.sub(r"(?s)::stop-commands::(\w+)\n.*?\n::\1::\n", "", self.log)
        return [line for line in obeyed.splitlines() if "::" in line or "##[" in line]


@pytest.fixture
def runner(repo, tmp_path, monkeypatch):
    answers = {
        "": {"default_branch": "main"},
        "/issues/7": {"title": TITLE, "body": ISSUE, "html_url": f"{SERVER}/acme/calc/issues/7"},
        "/issues/7/comments": [],
        "/pulls": Http(201, {"html_url": f"{SERVER}/acme/calc/pull/8"}),
    }
    git(repo, "commit", "--quiet", "--allow-empty", "--message=Second")
    git(tmp_path, "clone", "--quiet", "--bare", repo, "origin.git")
    write_files(tmp_path, {"gitconfig": f'[url "file://{tmp_path}/origin.git"]\ninsteadOf = {SERVER}/acme/calc\n'})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    git(tmp_path, "clone", "--quiet", "--depth=1", f"{SERVER}/acme/calc", "workspace")
    (tmp_path / "temp").mkdir()
    (tmp_path / "temp/ctxagent").symlink_to(sys.prefix)
    with JsonServer(lambda request: answers[request.path.removeprefix("/repos/acme/calc").partition("?")[0]]) as api:
        yield Runner(tmp_path, api)


def test_an_issue_becomes_a_pull_request_whose_run_verifies(runner, tmp_path):
    # A push to a folder needs no password, so a hook asks git what it would send to this server, and to another.
    asking = f"for url in {SERVER} https://other.example; do echo url=$url | git credential fill; done"
    hook = write_files(runner.workspace, {".git/hooks/pre-push": f"#!/bin/sh\n{asking} >{tmp_path}/asked 2>&1; :\n"})
    (hook / ".git/hooks/pre-push").chmod(0o755)
    looking = bash(f"echo '{SAID}'; env; cat .git/config /proc/*/environ")
    with ModelServer([view(), fix(FROM_ISSUE), looking, bash(WEAK), submit("o4")]) as model:
        assert runner.finish(runner.start(model.url, options="--max-steps 9\n--set 'agent.redact=true'")) == 0

    outputs, request = runner.outputs, runner.api.requests[-1]
    assert (outputs["status"], outputs["pull-request"]) == ("proven", f"{SERVER}/acme/calc/pull/8")
    assert (request.body["title"], request.body["head"]) == (f"Fix: {TITLE}", outputs["branch"])
    assert git(tmp_path / "origin.git", "show", f"{outputs['branch']}:calc.py") == CALC.replace("a - b", "a + b")
    assert outputs["pull-request"] in (runner.temp / "summary").read_text()
    assert git(runner.workspace, "status", "--short", "--ignored") == "" and not list(tmp_path.rglob("injected"))
    assert SAID in runner.log and runner.commands == []

    assert (tmp_path / "asked").read_text().count(f"password={TOKEN}") == 1
    assert request.headers["authorization"] == f"Bearer {TOKEN}"
    assert model.requests[-1].headers["authorization"] == f"Bearer {KEY}"
    artifact = Path(outputs["run"])
    public = runner.log + json.dumps(model.completions) + repr(read_tree(artifact))
    assert "PYTHONUNBUFFERED" in public and not any(word in public for word in (TOKEN, KEY, "[redacted]", "INPUT_"))

    downloaded = shutil.copytree(artifact, tmp_path / "downloaded")
    assert ctxagent("verify", downloaded, "--repo", tmp_path / "repo", "--cited-only").returncode == 0


def test_no_secret_reaches_the_log_the_summary_or_the_artifact(runner, monkeypatch):
    monkeypatch.setenv("LICENCE", PASSWORD)
    said = f"{PASSWORD} {VENDOR_TOKENS[1]} {JWT} password=hunter2hunter"
    script = [view(), fix(), bash(f"echo '{said}'; {CHECK}"), ("submit", {"summary": said, "proof": "o3"})]
    with ModelServer(script) as model:
        assert runner.finish(runner.start(model.url, options="--secret LICENCE")) == 0
    artifact = read_tree(Path(runner.outputs["run"]))
    public = runner.log + repr(artifact) + (runner.temp / "summary").read_text()
    assert not any(secret[-12:] in public for secret in said.split())
    assert "[redacted]" in runner.log and b"trajectory.jsonl" in artifact["redactions.txt"]
    assert b"+    return a + b" in artifact["patch.diff"] and not list(runner.temp.glob("ctxagent-private-*"))


def test_a_cancelled_job_keeps_its_patch_and_opens_nothing(runner):
    with ModelServer([view(), fix(), bash("sleep 600")]) as model:
        process = runner.start(model.url)
        wait_until(lambda: len(model.completions) == 3)
        process.send_signal(signal.SIGINT)
        assert runner.finish(process) == 128 + signal.SIGTERM
    assert "+    return a + b" in Path(runner.outputs["run"], "patch.diff").read_text()
    assert runner.outputs["pull-request"] == "" and runner.commands == [
        "::warning title=ctxagent::The fix is not proven."
    ]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"issue": "7; touch injected"}, "`issue` is not"),
        ({"base-url": ""}, "`base-url` is empty"),
        ({"path": "absent"}, "Run actions/checkout first"),
        ({"options": "--setup 'npm"}, "`options` cannot be read"),
        ({"options": "--max-stepz 3"}, "No such option"),
    ],
)
def test_bad_inputs(runner, inputs, message):
    assert runner.finish(runner.start(runner.api.root, **inputs)) == 2
    (command,) = runner.commands
    assert command.startswith("::error") and message in command
    assert runner.outputs["status"] == "error" and not runner.api.requests


def test_no_expression_is_pasted_into_a_script():
    steps = ACTION["runs"]["steps"] + yaml.safe_load(EXAMPLE.read_text())["jobs"]["solve"]["steps"]
    assert not any("${{" in step.get("run", "") for step in steps)


@pytest.mark.skipif(not all(map(shutil.which, ["actionlint", "shellcheck"])), reason="needs actionlint and shellcheck")
def test_actionlint(tmp_path):
    """It reads an action's steps only in a workflow, and checks the inputs only of a local action."""
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    job["outputs"] = {name: output["value"] for name, output in ACTION["outputs"].items()}
    files = {
        "action.yml": (ROOT / "action.yml").read_text(),
        ".github/workflows/example.yml": EXAMPLE.read_text().replace("uses: OWNER/ctxagent@COMMIT", "uses: ./"),
        ".github/workflows/steps.yml": yaml.dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"steps": job}}),
    }
    git(write_files(tmp_path, files), "init", "--quiet")
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
