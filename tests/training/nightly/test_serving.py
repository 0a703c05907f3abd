"""Promotion as a user meets it, against a scripted server. `test_live_vllm.py` uses the real one."""

import json
import subprocess

import pytest

from ctxagent.agent import solve
from ctxagent.models.trained import with_trained_settings
from ctxagent.store import load_config
from ctxagent.store.registry import Registry
from support.actions import ISSUE, WHOLE_FIX
from support.command import CTXAGENT, ctxagent, wait_until
from support.nights import AdapterServer, damage, store, value_of, write_adapter


@pytest.fixture(autouse=True)
def versions(home, tmp_path):
    for number in range(3):
        folder = write_adapter(tmp_path / str(number), number)
        (folder / "policy.toml").write_text(f"model.actions = 'tools'\nagent.max_steps = {20 + number}\n")
        store(folder, "trained" if number else "start")


def policy(*arguments, code=0):
    done = ctxagent("policy", *arguments, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def test_a_run_keeps_its_policy_through_a_promotion_and_a_restart(repo, monkeypatch, tmp_path):
    def promote_and_restart(_):
        names.append(policy("promote", "v2")["name"])
        server.adapters.clear()
        syncs.append(subprocess.Popen([CTXAGENT, "policy", "sync"]))
        return WHOLE_FIX[0]

    syncs = []
    with AdapterServer([promote_and_restart, *WHOLE_FIX[1:], *WHOLE_FIX]) as server:
        names = [policy("promote", "v1", "--base-url", server.url)["name"]]
        assert solve(repo, ISSUE).status == "proven"
        assert {request["model"] for request in server.completions} == {names[0]}
        assert syncs[0].wait() == 0
        monkeypatch.setenv("CTXAGENT_HOME", str(tmp_path / "laptop"))
        solve(repo, ISSUE, config=load_config(overrides={"model": {"base_url": server.url}, "agent": {"max_steps": 1}}))
        assert server.completions[-1]["model"] == names[1]


def test_a_rollback_is_served_under_a_new_name_and_retired_adapters_go():
    with AdapterServer() as server:
        server.adapters["someone-elses"] = "/elsewhere"
        policy("promote", "v1", "--base-url", server.url)
        back = policy("rollback", "--set", "serve.retire_after=0")
        with subprocess.Popen([CTXAGENT, "policy", "sync", "--watch", "--set", "serve.retire_after=0"]) as watching:
            wait_until(lambda: set(server.adapters) == {"someone-elses", back["name"]})
            server.adapters.clear()
            wait_until(lambda: back["name"] in server.adapters)
            watching.terminate()
    assert value_of(server.adapters[back["name"]]) == 0


def test_a_server_that_is_watched_is_taken_off_a_policy_whose_weights_are_damaged():
    with AdapterServer() as server:
        name = policy("promote", "v1", "--base-url", server.url)["name"]
        server.adapters.clear()
        with subprocess.Popen([CTXAGENT, "policy", "sync", "--watch"]) as watching:
            wait_until(lambda: name in server.adapters)
            damage(Registry().folder("v1") / "adapter_model.safetensors")
            wait_until(lambda: len(server.adapters) == 2)
            watching.terminate()
    assert value_of(server.adapters[Registry().served().served_name]) == 0
    assert policy("list")["history"][-1]["cause"] == "damage"


def test_an_adapter_that_the_server_refuses_is_not_promoted_but_a_rollback_needs_no_server():
    with AdapterServer() as server:
        policy("promote", "v1", "--base-url", server.url)
        server.refuses = True
        assert "max-lora-rank" in policy("promote", "v2", code=3)["error"]
    assert policy("list")["served"] == "v1"
    done = ctxagent("policy", "rollback", "--set", "model.retries=0")
    assert done.returncode == 0 and "policy sync" in done.stderr and policy("show")["id"] == "v0"
    assert with_trained_settings(load_config()).model.base_url == server.url
    ctxagent("policy", "sync", "--forget")
    assert with_trained_settings(load_config()).model.base_url is None


def test_without_a_server_solve_loads_the_promoted_folder_unless_a_model_is_named():
    registry, default = Registry(), with_trained_settings(load_config())
    registry.promote("v2", "promote", None)
    chosen = with_trained_settings(load_config())
    assert (chosen.model.name, chosen.agent.max_steps) == (str(registry.folder("v2")), 22)
    assert with_trained_settings(load_config(overrides={"model": {"name": "other"}})).model.name == "other"
    registry.roll_back()
    assert with_trained_settings(load_config()).model.name == str(registry.folder("v0"))
    registry.roll_back()
    assert with_trained_settings(load_config()) == default


def test_export_writes_a_peft_folder_with_its_lineage_and_overwrites_nothing(tmp_path):
    policy("export", "v2", "--out", out := tmp_path / "out")
    assert value_of(out) == 2 and json.loads((out / "lineage.json").read_text())["id"] == "v2"
    assert "not an empty folder" in policy("export", "v1", "--out", out, code=2)["error"]
