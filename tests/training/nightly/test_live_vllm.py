"""Promotion, rollback and a night on a real vLLM, wherever the `vllm` program is on PATH."""

import asyncio
import contextlib
import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import peft
import pytest
import transformers

from ctxagent.common.events import ignore
from ctxagent.models.adapters import loaded_adapters
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.listing import find_model
from ctxagent.models.prompts import Prompt
from ctxagent.models.serving import managed
from ctxagent.models.tokens import Sampling
from ctxagent.models.vllm import VllmModel
from ctxagent.store.config import ModelConfig
from ctxagent.store.registry import Registry
from ctxagent.training.nightly.adapter_files import make_blank
from support.command import CTXAGENT, ctxagent, wait_until
from support.models import random_model
from support.nights import FUNCTIONS, repo_of, store

CLIENTS = 4

pytestmark = [pytest.mark.full, pytest.mark.skipif(not managed.vllm_program(), reason="vllm is not on PATH")]


@contextlib.contextmanager
def served(model):
    arguments = os.environ.get("TEST_VLLM_ARGS", "[]")
    with subprocess.Popen([CTXAGENT, "serve", "--model", model, "--set", f"serve.vllm_args={arguments}"]) as serving:
        try:
            wait_until(lambda: managed.running_server() or serving.poll() is not None, 900)
            yield serving
        finally:
            serving.kill()


def connection():
    """With no retries, so that no failure is hidden."""
    return Endpoint(managed.running_server().applied_to(ModelConfig(retries=0)), ignore)


async def a_run(promoted=True):
    """Like `solve`, it learns the policy once and keeps it. Returns that, and what tells its weights apart."""
    async with connection() as endpoint:
        model = VllmModel(endpoint, await find_model(endpoint, promoted=promoted))
        answers = [await model.complete(Prompt([5, 6, 7, 8]), Sampling(8, temperature=0)) for _ in range(3)]
    return model.name, {tuple(answer.ids) for answer in answers}


async def adapters():
    async with connection() as endpoint:
        return set(await loaded_adapters(endpoint))


def test_promotion_and_rollback_under_load_and_a_night_through_a_restart(tmp_path, home):
    model = str(random_model(tmp_path / "model", hidden_size=256))  # vLLM has no kernel for narrower heads.
    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), lora)
    for name in ("start", "trained"):
        adapted.save_pretrained(tmp_path / name)
    make_blank(tmp_path / "start")
    store(tmp_path / "start", "start", model)
    store(tmp_path / "trained", "trained", model)
    night = [CTXAGENT, "nightly", "--preset", "smoke", "--model", model, "--repo", repo_of(tmp_path / "r", FUNCTIONS)]
    night += ["--set", "model.max_reply_tokens=12", "--set", "model.retries=1", "--set", "nightly.tasks=2", "--json"]
    runs, names, over = [], [], threading.Event()

    def client():
        while not over.is_set():
            runs.append(asyncio.run(a_run()))

    with served(model) as serving:
        stranger = httpx.delete(managed.running_server().base_url.removesuffix("v1") + "adapters/any", trust_env=False)
        assert stranger.status_code == 401
        _, of_base = asyncio.run(a_run())
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client) for _ in range(CLIENTS)]
            try:
                for command in (["promote", "v1"], ["rollback"], ["promote", "v1"]):
                    names.append(json.loads(ctxagent("policy", *command, "--json").stdout)["name"])
                    wait_until(lambda: [run[0] for run in runs].count(names[-1]) >= 8 or any(c.done() for c in clients))
            finally:
                over.set()
        assert [each.exception() for each in clients] == [None] * CLIENTS
        print(f"{len(runs)} runs of 3 requests")
        said = [set().union(*(ids for name, ids in runs if name == wanted)) for wanted in names]
        assert said[0] == said[2] != said[1] == of_base and len(said[0]) == 1
        with subprocess.Popen(night, stdout=subprocess.DEVNULL) as running:
            wait_until(lambda: any(home.glob("nightly/nights/*/work/training/rollouts/*")) or running.poll(), 900)
            serving.kill()
        assert running.returncode == 3

    with served(model):
        assert asyncio.run(a_run()) == (names[2], said[0])
        finished = json.loads(ctxagent(*night[1:]).stdout)
        assert (finished["number"], finished["decision"], finished["incumbent"]) == (1, "rejected", "v1")
        assert finished["on_vllm"] and len(finished["failures"]) == 1 and Registry().served().policy == "v1"
        assert asyncio.run(adapters()) == set(names)
