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

from support import github
from support.actions import CALC, CHECK, FROM_ISSUE, ISSUE, bash, fix, submit, view
from support.best_of import WEAK
from support.changes import BREAKING_FIX, GOOD_FIX, PROJECT, THOUSANDS, change
from support.command import ctxagent, wait_until
from support.credentials import JWT, PASSWORD, VENDOR_TOKENS
from support.github import FORK, SLUG, hub  # noqa: F401
from support.repos import commit, git, read_tree, write_files
from support.rounds import REQUEST, SECOND
from support.servers import Http, JsonServer, ModelServer

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
EXAMPLES = {path.name: path.read_text() for path in (ROOT / "examples/github-action").glob("*.yml")}
SERVER = "https://github.example"
TOKEN, KEY = "ghs_runner_token", "sk-the-model-key"
TITLE = 'add is wrong"; $(touch injected) `touch injected`'
SAID = "::error::forged ##[error]forged"


CHECKED_EVENTS = ("issue_comment", "pull_request")


class Runner:
    def __init__(self, folder, api, server=SERVER, api_url=None):
        self.api, self.places = api, {"SERVER_URL": server, "API_URL": api_url or api.root}
        self.workspace, self.temp = folder / "workspace", folder / "temp"
        self.temp.mkdir()
        (self.temp / "ctxagent").symlink_to(sys.prefix)

    def on(self, name, event):
        event = self.api.published.event(name, event) if self.api.published and name in CHECKED_EVENTS else event
        (self.temp / "event.json").write_text(json.dumps(event))
        self.places |= {"EVENT_NAME": name, "EVENT_PATH": self.temp / "event.json"}
        return self

    def start(self, url, **given):
        name = "check" if given.get("mode") == "check" else "solve"
        (step,) = (step for step in ACTION["runs"]["steps"] if step.get("id") == name)
        inputs = {name: spec.get("default", "") for name, spec in ACTION["inputs"].items()}
        inputs |= {"issue": "7", "github-token": TOKEN, "api-key": KEY, "base-url": url} | given
        env = {name: inputs[re.fullmatch(r"\${{ inputs\.(\S+) }}", value)[1]] for name, value in step["env"].items()}
        places = {"ACTION_PATH": ROOT, "WORKSPACE": self.workspace, **self.places}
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


@pytest.fixture
def on_hub(hub, tmp_path, monkeypatch):  # noqa: F811
    """A runner for the GitHub on loopback. It has no credentials but those of the action's inputs."""
    monkeypatch.delenv("GITHUB_TOKEN")
    (tmp_path / "gitconfig").write_text("")
    git(tmp_path, "clone", "--quiet", f"{hub.root}/{SLUG}", "workspace")
    return Runner(tmp_path, hub, hub.root, hub.variables["GITHUB_API_URL"])


def commented(runner, body, url, login="maintainer", action="created", **inputs):
    event = {"action": action, "issue": {"number": 8, "pull_request": {"html_url": runner.api.url}}}
    event["comment"] = {"body": body, "user": {"login": login}}
    given = {"mode": "revise", "github-token": github.TOKEN} | inputs
    return runner.finish(runner.on("issue_comment", event).start(url, **given))


def checked(runner, repo, edits, event="pull_request", **inputs):
    """Open a pull request from a fork, check out its head as actions/checkout does, and run the action."""
    commit(repo, "Prices", PROJECT)
    git(repo, "push", "--quiet", runner.api.bare(), "main")
    base = {"ref": "main", "sha": git(repo, "rev-parse", "HEAD").strip()}
    runner.api.open_pull(change(repo, edits), {}, slug=FORK)
    git(runner.workspace, "fetch", "--quiet", "origin", "main", head := runner.api.head)
    git(runner.workspace, "checkout", "--quiet", head)
    runner.on(event, {"action": "synchronize", "pull_request": {"base": base}})
    return runner.finish(runner.start("", mode="check", **inputs))


@pytest.mark.full
def test_a_comment_adds_a_commit_whose_run_verifies(on_hub, repo, tmp_path):
    api = on_hub.api
    api.open_pull(repo, {"calc.py": CALC.replace("a - b", "a + b")})
    with ModelServer(SECOND) as model:
        assert commented(on_hub, f"/ctxagent --branch x\r\n{REQUEST} {TITLE}\n{SAID}", model.url) == 0
    assert (on_hub.outputs["status"], on_hub.outputs["pushed"], on_hub.commands) == ("proven", api.head, [])
    assert "float(a)" in api.show("calc.py") and "github-actions[bot]" in git(api.bare(), "show", api.head)
    assert f"[request]\n--branch x\n{REQUEST} {TITLE}" in model.completions[0]["messages"][1]["content"]
    assert "issuecomment-1" in (on_hub.temp / "summary").read_text() and len(api.comments) == 1
    assert git(on_hub.workspace, "status", "--short") == "" and not list(tmp_path.rglob("injected"))
    assert ctxagent("verify", on_hub.outputs["run"], "--repo", repo).returncode == 0


@pytest.mark.parametrize(
    ("body", "event", "slug", "code", "message"),
    [
        ("/ctxagent Go.", {"login": "stranger"}, SLUG, 0, "Only someone with write access"),
        ("/ctxagent Go.", {}, FORK, 2, "is from a fork"),
        pytest.param("/ctxagents are nice", {}, SLUG, 0, "not a new comment", marks=pytest.mark.full),
        pytest.param("/ctxagent Go.", {"action": "edited"}, SLUG, 0, "not a new comment", marks=pytest.mark.full),
        pytest.param("/ctxagent", {}, SLUG, 2, "no open review", marks=pytest.mark.full),
    ],
)
def test_a_comment_that_may_not_or_cannot_start_a_run(on_hub, repo, body, event, slug, code, message):
    on_hub.api.open_pull(repo, {"calc.py": "Theirs.\n"}, slug=slug)
    with ModelServer([]) as model:
        assert commented(on_hub, body, model.url, **event) == code
    assert message in on_hub.commands[0] and on_hub.outputs["status"] == ("error" if code else "skipped")
    assert not model.requests and on_hub.api.head not in git(on_hub.workspace, "fsck", "--unreachable")
    assert [message in text for text in on_hub.api.posted("/comments")] == ([True] if code else [])


@pytest.mark.full
def test_check_annotates_a_regression_without_a_key_or_a_token(on_hub, repo):
    noisy = {"odd,na:me%.py": f"print({SAID!r})\n", "ctxagent.toml": '[checks]\ntest = "true"\n'}
    assert checked(on_hub, repo, BREAKING_FIX | noisy) == 1
    assert on_hub.commands[0].startswith(
        f"::error title=ctxagent%3A Regression,file=test_prices.py,line=10::{THOUSANDS}"
    )
    assert any("file=odd%2Cna%3Ame%25.py" in line for line in on_hub.commands) and not on_hub.api.requests
    summary = (on_hub.temp / "summary").read_text()
    assert summary.startswith("### ctxagent check: unproven") and THOUSANDS in summary
    assert Path(on_hub.outputs["run"], "report.html").is_file()


@pytest.mark.full
@pytest.mark.parametrize(
    ("edits", "inputs", "code", "status"),
    [
        (GOOD_FIX, {"fail-on": "unproven"}, 0, "proven"),
        ({"README.md": "Parses prices.\n"}, {}, 0, "unproven"),
        ({"README.md": "Parses prices.\n"}, {"fail-on": "unproven"}, 1, "unproven"),
        (GOOD_FIX, {"event": "pull_request_target"}, 2, "error"),
    ],
)
def test_when_check_fails(on_hub, repo, edits, inputs, code, status):
    assert (checked(on_hub, repo, edits, **inputs), on_hub.outputs["status"]) == (code, status)


def test_the_step_and_the_workflow_that_run_a_forks_code_hold_no_secret():
    (step,) = (step for step in ACTION["runs"]["steps"] if step.get("id") == "check")
    assert not re.search("token|key|secret", json.dumps(step), re.IGNORECASE)
    workflow = yaml.safe_load(EXAMPLES["ctxagent-check.yml"])
    assert workflow["jobs"]["check"]["permissions"] == {"contents": "read"} and "secrets." not in json.dumps(workflow)


def test_no_expression_is_pasted_into_a_script():
    jobs = [ACTION["runs"], *(job for text in EXAMPLES.values() for job in yaml.safe_load(text)["jobs"].values())]
    assert not any("${{" in step.get("run", "") for job in jobs for step in job["steps"])


@pytest.mark.skipif(not all(map(shutil.which, ["actionlint", "shellcheck"])), reason="needs actionlint and shellcheck")
def test_actionlint(tmp_path):
    """It reads an action's steps only in a workflow, and checks the inputs only of a local action."""
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    job["outputs"] = {name: output["value"] for name, output in ACTION["outputs"].items()}
    files = {
        "action.yml": (ROOT / "action.yml").read_text(),
        **{f".github/workflows/{name}": text.replace("OWNER/ctxagent@COMMIT", "./") for name, text in EXAMPLES.items()},
        ".github/workflows/steps.yml": yaml.dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"steps": job}}),
    }
    git(write_files(tmp_path, files), "init", "--quiet")
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
