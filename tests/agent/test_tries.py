"""Starting afresh, and the settings that a trained policy relies on."""

import pytest

from ctxagent.agent.api import resume, resumed_config
from ctxagent.agent.policies.text_form import format_action
from ctxagent.models.serving import managed
from ctxagent.models.trained import with_trained_settings
from ctxagent.store import Config, load_config, read_trajectory
from support.actions import BUG, CHECK, WHOLE_FIX, bash, edit, submit, view
from support.servers import ModelServer, failure

WRONG_FIX = [view(), edit("calc.py", "return a - b", "return a * b", BUG), bash(CHECK), submit("o3")]


def test_it_starts_afresh_until_a_proof_holds_and_keeps_each_try(run):
    solved = run(*WRONG_FIX, *WHOLE_FIX, agent={"tries": 5, "max_steps": 4}, model={"seed": 7})
    assert (solved.result.status, solved.result.tries, solved.result.steps) == ("proven", 2, 4)
    earlier = solved.result.out / "earlier-1"
    assert "a * b" in (earlier / "patch.diff").read_text() and "a * b" not in solved.patch
    assert solved.result.usage.total_tokens > read_trajectory(earlier).end.usage.total_tokens > 0
    assert [request["seed"] for request in solved.server.completions] == [7] * 4 + [8] * 4


def test_the_last_try_is_the_result_when_none_is_proven(run):
    solved = run(*WRONG_FIX * 2, agent={"tries": 2, "max_steps": 4})
    assert (solved.result.status, solved.result.tries) == ("unproven", 2) and "a * b" in solved.patch


def test_tries_share_one_limit_on_tokens(run):
    spent = run(*WRONG_FIX, agent={"max_steps": 4}).result.usage.total_tokens
    result = run(*WRONG_FIX * 3, agent={"tries": 9, "max_steps": 4, "max_tokens": spent + 1}).result
    assert (result.stop_reason, result.tries, result.steps) == ("tokens", 2, 1)


@pytest.mark.parametrize("actions", ["tools", "text"])
def test_with_bash_alone_no_other_tool_is_offered_or_obeyed(run, actions):
    script = [format_action(*action) if actions == "text" else action for action in (view(), submit())]
    solved = run(*script, agent={"tools": "bash", "evidence": "off"}, model={"actions": actions})
    assert "The tools are bash, submit." in solved.replies["o1"].text
    assert not {'"view"', '"edit"'} & {
        word.strip(",") for word in str(solved.server.completions[0]).replace("'", '"').split()
    }


def test_a_policys_folder_sets_its_prompt_but_never_the_gate_or_the_endpoint(tmp_path):
    agent = '[agent]\nprompt = "bare"\ntries = 8\nevidence = "off"\n'
    (tmp_path / "policy.toml").write_text(f'{agent}[model]\nbase_url = "http://127.0.0.1:9"\ntemperature = 0.8\n')
    config = with_trained_settings(load_config(overrides={"model": {"name": str(tmp_path)}, "agent": {"tries": 1}}))
    assert (config.agent.prompt, config.agent.tries, config.agent.evidence) == ("bare", 1, "enforce")
    assert (config.model.temperature, config.model.base_url) == (0.8, None)


def test_vllm_is_given_an_adapter_on_its_base(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "some/base", "r": 24}')
    server = managed.ManagedServer(base_url="", model=str(tmp_path), api_key="", base="some/base")
    arguments = managed._arguments(Config(), server, 1)
    assert arguments[1] == "some/base" and arguments[arguments.index("--max-lora-rank") + 1] == "32"


def test_a_try_that_can_no_longer_be_proven_gives_up_its_last_step(run):
    script = [format_action(*action) for action in (*WRONG_FIX[:3], *WHOLE_FIX)]
    result = run(*script, agent={"tries": 2, "max_steps": 4}, model={"actions": "text"}).result
    assert (result.status, read_trajectory(result.out / "earlier-1").end.steps) == ("proven", 3)


def test_a_resumed_run_gets_no_more_tries_than_are_left(run):
    solved = run(*WRONG_FIX, view(), failure(400, "Gone."), agent={"tries": 2, "max_steps": 4})
    with ModelServer(WRONG_FIX[1:]) as server:
        result = resume(
            solved.result.out, config=resumed_config(solved.trajectory, None, {"model": {"base_url": server.url}})
        )
    assert (result.status, result.tries, result.steps) == ("unproven", 2, 4)
