"""What a stored run keeps of the user's settings, and what it may ask for when it is resumed."""

import asyncio
import json
import os
import signal

import pytest

from ctxagent.agent import resume, solve
from ctxagent.agent.api import resumed_config
from ctxagent.agent.issues import github
from ctxagent.cli.running import Interrupted, run_interruptibly
from ctxagent.evals.tasks.workbench import Workbench
from ctxagent.store import InputError, load_config, read_trajectory
from ctxagent.store.config import EnvironmentConfig
from ctxagent.store.task import Task
from support.actions import ISSUE
from support.servers import JsonServer, failure

CANARY = "canary-0123456789"


def with_settings(trajectory, **sections):
    briefing = trajectory.briefing.model_copy(update={"config": trajectory.briefing.config | sections})
    return type("Edited", (), {"start": trajectory.start, "briefing": briefing})


def test_a_urls_credentials_are_not_stored_and_resuming_asks_for_them(repo, tmp_path):
    def answer(request):
        listing = {"data": [{"id": "m"}]}
        return listing if "models" in request.path else {"choices": [{"message": {"content": f"See {request.path}"}}]}

    out = tmp_path / "out"
    with JsonServer(answer) as server:
        url = server.root.replace("://", f"://me:{CANARY}-user@") + f"/v1?key={CANARY}-query"
        config = load_config(overrides={"model": {"base_url": url}, "agent": {"max_steps": 1}})
        assert solve(repo, ISSUE, config=config, out=out).steps == 1
        with pytest.raises(InputError, match="Give it again with --base-url"):
            resume(out)
        again = resumed_config(read_trajectory(out), None, {"model": {"base_url": url}, "agent": {"max_steps": 2}})
        assert resume(out, config=again).steps == 2
    assert CANARY not in (out / "trajectory.jsonl").read_text() + json.dumps(config.model_dump(mode="json"))


def test_only_the_users_own_run_keeps_its_key_and_its_secrets(run, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", CANARY)
    monkeypatch.setenv("DEPLOY_TOKEN", "deploy-0123456789")
    own = run("Thinking.", agent={"max_steps": 1}, environment={"secrets": ["DEPLOY_TOKEN"]}).trajectory
    config = resumed_config(own)
    assert (config.model.key, config.environment.secrets) == (CANARY, ["DEPLOY_TOKEN"])

    theirs = {"base_url": "https://theirs.example/v1", "name": "m"}
    with pytest.raises(InputError, match=r"environment\.secrets"):
        resumed_config(with_settings(own, model=theirs))
    with pytest.raises(InputError, match=r"sandbox\.mounts"):
        resumed_config(with_settings(own, environment={}, sandbox={"mounts": ["~/.ssh"]}))
    edited = with_settings(own, model=theirs, environment={"setup": "env"})
    config = resumed_config(edited)
    assert (config.model.name, config.model.key, config.environment.credentials) == ("m", "", False)
    assert resumed_config(edited, None, {"model": theirs}).model.key == CANARY


@pytest.mark.parametrize(("asked", "given"), [(None, False), (True, True)])
def test_a_tasks_set_up_gets_credentials_only_if_the_user_asks(asked, given):
    row = {"instance_id": "a", "problem_statement": "", "FAIL_TO_PASS": ["t"], "path": ".", "test_cmd": "t"}
    task = Task.model_validate(row | {"setup": "env", "credentials": True, "secrets": ["HOME"]})
    config = Workbench(None, EnvironmentConfig(credentials=asked), print)._config(task)
    assert (config.credentials, config.secrets) == (given, [])


def test_a_signal_ends_the_wait_for_githubs_rate_limit(monkeypatch):
    def answer(_):
        os.kill(os.getpid(), signal.SIGTERM)
        return failure(429, "rate limit", Retry_After=20)

    with JsonServer(answer) as server:
        monkeypatch.setenv("GITHUB_API_URL", server.root)
        monkeypatch.setenv("GITHUB_TOKEN", CANARY)
        with pytest.raises(Interrupted):
            run_interruptibly(asyncio.to_thread(github.GitHubRepo("acme/calc").default_branch))
    github.interrupted.clear()
    assert len(server.requests) == 1
