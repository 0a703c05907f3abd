"""Images through a real vLLM, wherever the `vllm` program is on PATH."""

import importlib.util
import json
import os
import signal
import subprocess

import pytest

from ctxagent.agent import solve
from ctxagent.models.serving import managed
from ctxagent.store import load_config, read_trajectory
from ctxagent.store.training import read_metrics
from support.actions import ISSUE
from support.command import CTXAGENT, wait_until
from support.models import prompts_of
from support.training import train
from support.vision_models import noise, random_vision_model
from support.visual_learning import write_pairs

GAP = "sampling/sampling_logp_difference/max"

pytestmark = [pytest.mark.full, pytest.mark.skipif(not managed.vllm_program(), reason="vllm is not on PATH")]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return random_vision_model(tmp_path_factory.mktemp("model"), "idefics3", width=128)  # For vLLM's kernels.


@pytest.fixture(scope="module")
def server(seeing):
    arguments = [*json.loads(os.environ.get("TEST_VLLM_ARGS", "[]")), "--enable-lora", "--enable-scale-out"]
    command = [CTXAGENT, "serve", "--model", seeing, "--set", f"serve.vllm_args={json.dumps(arguments)}"]
    with subprocess.Popen(command, env=os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as serving:
        wait_until(lambda: managed.running_server() or serving.poll() is not None, 900)
        yield managed.running_server()
        serving.send_signal(signal.SIGINT)


def options(model, folder, *settings):
    """The steps are large, and the selection term moves the weights whatever the rewards."""
    pairs = write_pairs(folder)
    settings += ("rollouts.kind=visual", "model.max_reply_tokens=8", "train.learning_rate=1e-2", "selection.weight=1")
    data = ["--tasks", pairs, "--pairs", pairs, "--out", folder / "out"]
    return ["--preset", "smoke", "--model", model, *data, *(word for each in settings for word in ("--set", each))]


def test_solve_shows_the_attachment_with_no_option(server, seeing, repo, tmp_path):
    noise(0).save(picture := tmp_path / "bug.png")
    config = load_config(overrides={"model": {"seed": 0, "max_reply_tokens": 20}, "agent": {"max_steps": 2}})
    result = solve(repo, f"{ISSUE} <image>", config=config, out=tmp_path / "out", attach=[picture])
    trajectory = read_trajectory(result.out)
    assert (result.error, trajectory.briefing.policy) == (None, "vllm")
    token = json.loads((seeing / "config.json").read_text())["image_token_id"]
    for step, prompt in zip(trajectory.steps, prompts_of(trajectory), strict=True):
        assert (len(prompt), prompt.count(token)) == (
            step.turn.usage.prompt_tokens,
            5 * 64,
        )  # Four tiles and the whole.
        assert len(step.turn.tokens.sampled) == len(step.turn.tokens.logprobs) > 0


def test_the_server_and_the_trainer_agree_on_replies_to_images(server, seeing, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", server.api_key)
    train(*options(seeing, tmp_path), "--base-url", server.base_url)
    assert [step.values[GAP] < 1e-2 for step in read_metrics(tmp_path / "out")] == [True, True]
    unsplit = options(seeing, tmp_path, "model.extra.mm_processor_kwargs.do_image_splitting=false")
    assert "--mm-processor-kwargs" in train(*unsplit, "--base-url", server.base_url, "--dry-run", code=3)["error"]


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vllm is not installed beside the trainer")
def test_a_colocated_vllm_and_the_trainer_agree_on_replies_to_images(seeing, tmp_path):
    settings = "rollouts.sampler=colocate", "model.extra.mm_processor_kwargs.do_image_splitting=false"
    train(*options(seeing, tmp_path, *settings))
    # TRL leaves vLLM in bf16, which alone makes a mean gap of 0.06. With the last step's weights it is 0.3.
    gaps = [step.values["sampling/sampling_logp_difference/mean"] for step in read_metrics(tmp_path / "out")]
    assert [gap < 0.15 for gap in gaps] == [True, True]
