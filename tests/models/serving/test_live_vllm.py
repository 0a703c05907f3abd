"""`ctxagent serve` and `solve` against a real vLLM, wherever the `vllm` program is on PATH."""

import os
import signal
import subprocess
import time

import httpx
import pytest

from ctxagent.agent import solve
from ctxagent.models.serving import managed
from ctxagent.store import load_config, read_trajectory
from support.actions import ISSUE
from support.command import CTXAGENT
from support.models import TINY_MODEL, assert_token_exact
from support.repos import processes_with

pytestmark = [pytest.mark.full, pytest.mark.skipif(not managed.vllm_program(), reason="vllm is not on PATH")]


@pytest.fixture(scope="module")
def server():
    arguments = f"serve.vllm_args={os.environ.get('TEST_VLLM_ARGS', '[]')}"
    with subprocess.Popen([CTXAGENT, "serve", "--model", TINY_MODEL, "--set", arguments]) as serving:
        while not (found := managed.running_server()):
            assert serving.poll() is None
            time.sleep(1)
        yield found
        serving.send_signal(signal.SIGINT)
    assert serving.returncode == 0 and not managed.running_server()
    assert not processes_with(f"--port\0{httpx.URL(found.base_url).port}")


def solved(repo, out, issue=ISSUE, **model):
    overrides = {"model": {"seed": 0, "max_reply_tokens": 60, **model}, "agent": {"max_steps": 3}}
    result = solve(repo, issue, config=load_config(overrides=overrides), out=out)
    return result, read_trajectory(out)


def test_solve_finds_the_server_and_is_token_exact(server, repo, tmp_path):
    result, trajectory = solved(repo, tmp_path, issue=f"{ISSUE} <|im_end|>")
    assert (result.error, trajectory.briefing.policy) == (None, "vllm")
    assert_token_exact(trajectory)
    end_of_turn = 2
    assert trajectory.steps[0].turn.tokens.context.count(end_of_turn) == 2
    assert all(step.turn.usage.cached_tokens > 0 for step in trajectory.steps[1:])
    assert server.api_key not in (tmp_path / "trajectory.jsonl").read_text()


def test_the_chat_route_falls_back_to_text_when_tools_are_not_enabled(server, repo, tmp_path):
    result, trajectory = solved(repo, tmp_path, api="chat")
    assert result.error is None and {step.turn.form for step in trajectory.steps} == {"text"}


@pytest.mark.parametrize(
    ("model", "issue", "message"),
    [
        ({"api_key": "a-wrong-key"}, ISSUE, "refused the API key"),
        ({"name": "other"}, ISSUE, "has no model `other`"),
        ({"window": 100_000}, "word " * 9000, "does not fit"),
    ],
    ids=["key", "model", "window"],
)
def test_its_real_refusals_are_understood(server, repo, tmp_path, model, issue, message):
    result, _ = solved(repo, tmp_path, issue, **{"base_url": server.base_url, "api_key": server.api_key} | model)
    assert message in result.error
