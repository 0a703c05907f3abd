"""The three streamed APIs, with all traffic held to the providers' own SDK types."""

import io
import json

import pytest
from PIL import Image

from ctxagent.common.events import ignore
from ctxagent.models.endpoint import Endpoint
from ctxagent.models.openai_chat import is_openai
from ctxagent.models.streams import assemble_choices
from ctxagent.store.config import ModelConfig
from support.actions import WHOLE_FIX, bash, view
from support.providers import WRITERS, Provider, known_part, stream
from support.repos import write_files
from support.servers import Http, failure
from support.stored_runs import verified

ROUTES = {"chat": "chat/completions", "responses": "responses", "anthropic": "messages"}
USE_RESPONSES = "Function tools are not supported for m in /v1/chat/completions. Please use /v1/responses instead."


@pytest.fixture
def solve_at(run):
    return lambda server, **model: run(model={"base_url": server.root, **model})


@pytest.mark.parametrize("api", ROUTES)
def test_a_whole_run_with_an_image(solve_at, repo, api):
    Image.new("RGB", (8, 8)).save(png := io.BytesIO(), "png")
    write_files(repo, {"plot.png": png.getvalue()})
    with Provider([*WHOLE_FIX[:3], view("plot.png"), WHOLE_FIX[3]]) as server:
        solved = solve_at(server, api=api, max_reply_tokens=500)
    result, last = solved.result, json.dumps(server.bodies(ROUTES[api])[-1])
    assert (result.error, result.status, solved.trajectory.briefing.policy) == (None, "proven", api)
    assert (result.usage.prompt_tokens, result.usage.cached_tokens, result.usage.completion_tokens) == (500, 450, 35)
    assert {step.turn.text for step in solved.trajectory.steps} == {"Next é."} and "iVBOR" in last
    assert last.count("sealed") == (0 if api == "chat" else 4)
    assert verified(result.out)


def test_the_check_of_requests_can_fail():
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "?"}]}
    assert known_part("chat/completions", body | {"unknown": 1}) == body
    with pytest.raises(ValueError, match="role"):
        known_part("chat/completions", body | {"messages": [{"role": "nobody"}]})


@pytest.mark.parametrize("api", ROUTES)
def test_a_stream_that_breaks_off_or_fails_is_asked_for_again(solve_at, api):
    half = WRITERS[ROUTES[api]](0, "bash", '{"command": "rm calc.py"}')[:-2]
    failures = [stream(half), stream([*half, {"type": "error", "error": {"message": "Overloaded"}}])]
    with Provider(WHOLE_FIX, lambda *_: failures and failures.pop()) as server:
        result = solve_at(server, api=api).result
    assert (result.status, result.steps) == ("proven", 4)


@pytest.mark.parametrize("status", [400, 404])
def test_a_model_that_needs_the_responses_api_gets_it(solve_at, status):
    def refuse(route, _):
        return route != "responses" and failure(status, USE_RESPONSES)

    with Provider(WHOLE_FIX, refuse) as server:
        assert solve_at(server, extra={"reasoning_effort": "high"}).result.status == "proven"
    assert len(server.bodies("chat/completions")) == 1
    assert {(body["store"], body["reasoning"]["effort"]) for body in server.bodies("responses")} == {(False, "high")}


@pytest.mark.parametrize("has_route", [True, False])
def test_openais_hosts_begin_with_the_responses_api(solve_at, monkeypatch, has_route):
    monkeypatch.setattr("ctxagent.models.openai_auto.is_openai", lambda host: True)
    with Provider(WHOLE_FIX, lambda route, _: route == "responses" and not has_route and failure(404, "No")) as server:
        assert solve_at(server).result.status == "proven"
    assert [len(server.bodies(route)) for route in ("responses", "chat/completions")] == (
        [4, 0] if has_route else [1, 4]
    )


def test_which_hosts_are_openais():
    hosts = ["api.openai.com", "eu.api.openai.com", "a.openai.azure.com", "a.services.ai.azure.com"]
    assert all(map(is_openai, hosts)) and not any(map(is_openai, ["notapi.openai.com", "api.openai.com.example"]))
    assert Endpoint(ModelConfig(base_url="https://a.openai.azure.com"), ignore).url.path == "/openai/v1"


def test_anthropics_refusal_is_named(solve_at):
    with Provider([], lambda *_: Http(200, {"content": [], "stop_reason": "refusal"})) as server:
        result = solve_at(server, api="anthropic").result
    assert "refused to go on" in result.error and len(server.bodies("messages")) == 1


def test_thinking_from_before_a_fold_is_not_sent_back(solve_at):
    def overflow_once(*_):
        return len(server.bodies("messages")) == 3 and failure(400, "prompt is too long")

    with Provider([bash("seq 900"), bash("seq 901"), bash("ls")], overflow_once) as server:
        solve_at(server, api="anthropic")
    assert [json.dumps(body).count("sealed") for body in server.bodies("messages")][:5] == [0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    ("deltas", "message"),
    [
        (
            [{"tool_calls": [{"index": 0, "id": id, "function": {"name": "a", "arguments": "{}"}}]} for id in "12"],
            {"tool_calls": [{"id": id, "function": {"name": "a", "arguments": "{}"}} for id in "12"]},
        ),
        (
            [{"role": "assistant", "reasoning": text, "channel": "analysis", "content": None} for text in "ab"],
            {"role": "assistant", "reasoning": "ab", "channel": "analysis", "content": None},
        ),
        (
            [{"content": ""}, {"content": [{"type": "thinking"}]}, {"content": "a"}],
            {"content": [{"type": "thinking"}, {"type": "text", "text": "a"}]},
        ),
    ],
    ids=["calls that share an index", "fields that come with every piece", "parts and then text"],
)
def test_other_servers_streams(deltas, message):
    events = [{"choices": [{"delta": delta, "finish_reason": "stop"}]} for delta in deltas]
    assert assemble_choices(events)["choices"][0]["message"] == message
