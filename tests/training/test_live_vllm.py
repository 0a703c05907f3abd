"""Training on rollouts from a real vLLM, wherever the `vllm` program is on PATH."""

import importlib.util
import json
import os
import signal
import subprocess

import httpx
import pytest
import torch

from ctxagent.models.local.loading import load_model
from ctxagent.models.serving import managed
from ctxagent.store import read_trajectory
from ctxagent.store.training import read_metrics
from support.command import CTXAGENT, wait_until
from support.models import TINY_MODEL, random_model
from support.training import options, train, write_data

LARGEST_RATIO = "sampling/raw_importance_sampling_ratio/max"

pytestmark = [pytest.mark.full, pytest.mark.skipif(not managed.vllm_program(), reason="vllm is not on PATH")]


@pytest.fixture(scope="module")
def server():
    arguments = [*json.loads(os.environ.get("TEST_VLLM_ARGS", "[]")), "--enable-lora"]
    command = [CTXAGENT, "serve", "--model", TINY_MODEL, "--set", f"serve.vllm_args={json.dumps(arguments)}"]
    with subprocess.Popen(command, env=os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as serving:
        wait_until(lambda: managed.running_server() or serving.poll() is not None, 900)
        yield managed.running_server()
        serving.send_signal(signal.SIGINT)


def gap_at_the_choice_of_tool(weights, batch):
    """Between the server's log-probability and these weights', both among the tokens that the grammar allows."""
    model, tokenizer = load_model(str(weights))
    turn = read_trajectory(min(batch.glob("attempts/*/*"))).steps[0].turn.tokens
    place = next(n for n in range(len(turn.sampled)) if tokenizer.decode(turn.sampled[:n]).endswith('"tool": "'))
    allowed = [
        token for text, token in tokenizer.get_vocab().items() if "bash".startswith(text) or "view".startswith(text)
    ]
    with torch.no_grad():
        logits = model(torch.tensor([turn.context + turn.sampled[:place]]), logits_to_keep=1).logits[0, 0]
    return abs(logits[turn.sampled[place]] - logits[allowed].logsumexp(0) - turn.logprobs[place])


def test_the_server_samples_from_each_steps_own_weights(server, tmp_path, monkeypatch):
    """The steps are so large that a stale adapter, or a stale prefix cache, would show in the log-probabilities.

    A grammar only raises a token's probability, so with the same weights on both sides no ratio is above 1.
    """
    monkeypatch.setenv("OPENAI_API_KEY", server.api_key)
    settings = ["--base-url", server.base_url, "--steps", 3, "--set", "train.learning_rate=3e-3"]
    train(*options(TINY_MODEL, tmp_path, write_data(tmp_path)), *settings)
    steps = read_metrics(out := tmp_path / "out")
    assert len(steps) == 3 and all(0.9 < step.values[LARGEST_RATIO] < 1.01 for step in steps)
    last_batch = out / "rollouts/step-000002"
    own = gap_at_the_choice_of_tool(out / "checkpoints/rl/checkpoint-2", last_batch)
    assert own < 1e-3 and gap_at_the_choice_of_tool(TINY_MODEL, last_batch) > 20 * own

    runs = [
        json.loads(path.read_text().split("\n")[1]) for path in out.glob("rollouts/*/attempts/*/*/trajectory.jsonl")
    ]
    assert len({run["model"] for run in runs}) == 3 and {run["policy"] for run in runs} == {"vllm"}
    listed = httpx.get(f"{server.base_url}/models", headers={"Authorization": f"Bearer {server.api_key}"}).json()
    assert [model["id"] for model in listed["data"]] == [TINY_MODEL]
    assert not [path for path in out.rglob("*") if path.is_file() and server.api_key.encode() in path.read_bytes()]


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vllm is not installed beside the trainer")
def test_a_colocated_vllm_gives_whole_rollouts_from_each_steps_adapter(tmp_path):
    """vLLM computes in bf16 here, which rounds logits of this size to an eighth."""
    model = random_model(tmp_path / "model", hidden_size=256)  # vLLM has no kernel for narrower heads.
    settings = ["--steps", 3, "--set", "train.learning_rate=3e-2", "--set", "rollouts.sampler=colocate"]
    train(*options(model, tmp_path, write_data(tmp_path)), *settings)
    values = [step.values for step in read_metrics(tmp_path / "out")]
    assert [(each["rollouts/crashed"], each["rollouts/steps"]) for each in values] == [(0, 2)] * 3
    last_batch = tmp_path / "out/rollouts/step-000002"
    own = gap_at_the_choice_of_tool(tmp_path / "out/checkpoints/rl/checkpoint-2", last_batch)
    assert own < 0.25 and gap_at_the_choice_of_tool(model, last_batch) > 3 * own
