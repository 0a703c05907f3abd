"""The whole command, with real sandboxes and a small random model."""

import os
import signal
import socket
import subprocess

import pytest
from safetensors.torch import load_file

from ctxagent.agent import solve
from ctxagent.store import load_config, read_trajectory
from ctxagent.store.training import read_metrics
from support.actions import ISSUE
from support.command import CTXAGENT, wait_until
from support.models import random_model
from support.repos import processes_with
from support.training import options, train, write_data


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"))


@pytest.mark.full
def test_a_run_that_the_kernel_kills_names_its_checkpoint_resumes_and_gives_a_policy(model, tmp_path):
    out = tmp_path / "out"
    arguments = [*options(model, tmp_path, write_data(tmp_path)), "--steps", 3, "--set", "agent.prompt=bare"]
    arguments += ["--set", "rollouts.keep=2"]
    with subprocess.Popen([CTXAGENT, "train", *map(str, arguments)], stderr=subprocess.PIPE, text=True) as first:
        wait_until(lambda: (out / "checkpoints/rl/checkpoint-1/complete").exists() or first.poll(), 300)
        learner = max(processes_with(f"ctxagent.training.rl\0{out}"), key=resident_pages)
        os.kill(int(learner), signal.SIGKILL)
        said = " ".join(first.stderr.read().split())
    assert first.returncode == 3 and "Memory ran out" in said and "last good checkpoint" in said

    assert train(*arguments, "--set", "train.report_to=['tensorboard']")["counts"]["pairs"] == 1
    steps = read_metrics(out)
    assert [step.step for step in steps] == [1, 2, 3] and list(out.glob("checkpoints/rl/runs/*/events.*"))
    kept = [path.name for part in ("rollouts/*", "checkpoints/rl/checkpoint-*") for path in sorted(out.glob(part))]
    assert kept == ["step-000001", "step-000002", "checkpoint-2", "checkpoint-3"]
    for step in steps:
        assert step.values["sampling/sampling_logp_difference/max"] < 1e-3 and step.values["grad_norm/selection"] > 0
    assert (out / "curves.png").stat().st_size and "contextrl" in (out / "README.md").read_text()
    assert any(
        weight.any() for name, weight in load_file(out / "adapter_model.safetensors").items() if "lora_B" in name
    )

    config = load_config(overrides={"model": {"name": str(out)}, "agent": {"max_steps": 1}})
    trajectory = read_trajectory(solve(tmp_path / "repo", ISSUE, config=config, out=tmp_path / "run").out)
    assert (trajectory.briefing.system_prompt, len(trajectory.steps)) == ("Fix the bug.", 1)
    assert "another `train.seed` (0)" in train(*arguments, "--seed", 1, code=2)["error"]


def resident_pages(process):
    with open(f"/proc/{process}/statm") as file:
        return int(file.read().split()[1])


@pytest.mark.full
def test_a_dead_server_stops_it_before_any_work(model, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        error = train(*options(model, tmp_path, write_data(tmp_path)), "--base-url", url, code=3)["error"]
    assert "cannot be reached" in error and not (tmp_path / "out").exists()


@pytest.mark.full
def test_a_dry_run_finds_tasks_that_no_fix_could_resolve(model, tmp_path):
    data = write_data(tmp_path, [{"FAIL_TO_PASS": ["test_calc.py::test_missing"]}])
    assert "does not resolve calc-0" in train(*options(model, tmp_path, data), "--dry-run", code=3)["error"]


@pytest.mark.full
@pytest.mark.parametrize(("method", "stages"), [("da-sft", ["letters"] * 2 + ["rl"] * 2), ("da-rl", ["rl"] * 2)])
def test_the_baselines_in_two_processes(model, tmp_path, method, stages):
    settings = ["--method", method, "--set", "launch.processes=2", "--set", "selection.rl_share=0.5"]
    train(*options(model, tmp_path, write_data(tmp_path)), *settings, "--set", "rollouts.keep=0")
    assert not (tmp_path / "out/rollouts").exists()
    steps = read_metrics(tmp_path / "out")
    assert [step.stage for step in steps] == stages and "selection/loss" not in steps[-1].values
    assert ("rollouts/right_letter" in steps[-1].values) == (method == "da-rl")


@pytest.mark.full
@pytest.mark.parametrize("method", ["contextrl", "sft"])
def test_the_smoke_preset_needs_nothing_else(tmp_path, method):
    assert train("--preset", "smoke", "--method", method, "--out", tmp_path)["status"] == "trained"
    assert read_metrics(tmp_path)[-1].values["grad_norm"] > 0
