"""Starting and stopping a server, with stand-ins for the GPU and for vLLM. `test_live_vllm.py` uses the real one."""

import subprocess
import sys
from pathlib import Path

import pytest

from ctxagent.agent import solve
from ctxagent.models.serving import managed
from ctxagent.store import load_config
from support.actions import ISSUE
from support.command import CTXAGENT, wait_until
from support.repos import processes_with, write_files

VLLM = f"""#!{sys.executable}
import os, subprocess, sys, time
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from support.actions import WHOLE_FIX
from support.servers import ModelServer
if "--fail" in sys.argv:
    sys.exit("ValueError: No available memory for the cache blocks.")
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)", sys.argv[0]])
ModelServer(WHOLE_FIX, port=int(sys.argv[sys.argv.index("--port") + 1]))
time.sleep(300)
"""

pytestmark = pytest.mark.skipif(Path(sys.executable).with_name("vllm").exists(), reason="the real vllm would be found")


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    programs = write_files(tmp_path / "bin", {"vllm": VLLM, "nvidia-smi": "#!/bin/sh\necho 'NVIDIA H100, 81559'"})
    for program in programs.iterdir():
        program.chmod(0o755)
    monkeypatch.setenv("PATH", str(programs), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return str(programs / "vllm")


def test_on_a_gpu_solve_starts_and_stops_its_own_server(vllm, repo):
    result = solve(repo, ISSUE)
    assert result.status == "proven"
    assert managed.DEFAULT_GPU_MODEL in (result.out / "trajectory.jsonl").read_text()
    assert processes_with(vllm) == []


def test_a_server_that_fails_to_start_says_why(vllm, repo):
    result = solve(repo, ISSUE, config=load_config(overrides={"serve": {"vllm_args": ["--fail"]}}))
    assert result.exit_code == 3 and "No available memory" in result.error


@pytest.mark.full
def test_serve_is_found_by_solve_and_its_server_dies_with_it(vllm, repo):
    with subprocess.Popen([CTXAGENT, "serve"]) as serving:
        try:
            wait_until(managed.running_server)
            assert solve(repo, ISSUE).status == "proven"
            assert processes_with(vllm)
        finally:
            serving.kill()
    wait_until(lambda: not processes_with(vllm))
    assert managed.running_server() is None
