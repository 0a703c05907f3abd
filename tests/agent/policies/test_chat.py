import io
import json
import time
from email.utils import formatdate

import httpx
import pytest
from PIL import Image

from ctxagent.agent.policies.text_form import format_action
from ctxagent.models.failures import read_failure
from support.actions import WHOLE_FIX, bash, fix, view
from support.repos import write_files
from support.servers import Http, JsonServer, failure

KEY = "sk-live-0123456789abcdef"
NO_TOOLS = failure(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')


@pytest.fixture
def picture(repo):
    png = io.BytesIO()
    Image.new("RGB", (3000, 1500)).save(png, "png")
    write_files(repo, {"plot.png": png.getvalue()})
    return view("plot.png")


def test_models_and_chat_completions_are_all_that_is_needed(run):
    solved = run(*WHOLE_FIX, model={"api_key": KEY})
    assert [request.path for request in solved.server.requests] == ["/v1/models"] + ["/v1/chat/completions"] * 4
    assert {request.headers["authorization"] for request in solved.server.requests} == {f"Bearer {KEY}"}
    assert set(solved.server.completions[0]) == {"model", "messages", "tools", "stream", "stream_options"}


def test_a_providers_own_fields_go_back_unchanged_and_extra_parameters_go_along(run):
    call = {"id": "a", "type": "function", "function": {"name": "view", "arguments": '{"path":"calc.py"}'}}
    message = {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Look first.",
        "reasoning_details": [{"type": "reasoning.encrypted", "data": "c2ln"}],
        "tool_calls": [call | {"extra_content": {"google": {"thought_signature": "c2ln"}}}],
    }
    request = run(message, model={"extra": {"reasoning_effort": "high"}, "temperature": 0}).server.completions[1]
    assert request["messages"][2] == message
    assert (request["reasoning_effort"], request["temperature"]) == ("high", 0)


def test_a_malformed_call_is_not_sent_back_to_choke_the_server(run):
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "bash", "arguments": '{"command": "l'}}]}
    _, _, sent, reply = run(message).server.completions[1]["messages"]
    assert sent["tool_calls"][0]["function"]["arguments"] == "{}"
    assert sent["tool_calls"][0]["id"] == reply["tool_call_id"] != ""


def test_claude_behind_a_gateway_gets_cache_marks(run):
    messages = run(view(), bash("ls"), model={"name": "anthropic/claude-x"}).server.completions[2]["messages"]
    assert ["cache_control" in json.dumps(message) for message in messages] == [False, True, False, False, False, True]


def test_cached_and_thinking_tokens_are_priced(run):
    usage = {"prompt_tokens": 1000, "completion_tokens": 10, "total_tokens": 1100}
    usage["prompt_tokens_details"] = {"cached_tokens": 900}
    result = run(model={"prices": {"input": 10, "cached_input": 1, "output": 100}}, server={"usage": usage}).result
    assert result.usage.cost == pytest.approx((100 * 10 + 900 * 1 + 100 * 100) / 1e6)


def test_passing_failures_are_retried_no_sooner_than_asked(run):
    times = []

    def stamped(item):
        return lambda request: times.append(time.monotonic()) or item

    solved = run(stamped(failure(429, "Slow down", Retry_After=2)), stamped(Http(502, "<html>")), *WHOLE_FIX)
    assert solved.result.status == "proven"
    assert times[1] - times[0] >= 2
    date = httpx.Response(429, headers={"Retry-After": formatdate(time.time() + 1000, usegmt=True)})
    assert 900 < read_failure(date, {}).delay <= 1000


def test_a_server_without_tool_calls_gets_the_text_form(run):
    solved = run(NO_TOOLS, *(f"Next.\n{format_action(*call)}" for call in WHOLE_FIX))
    assert solved.result.status == "proven"
    last = solved.server.completions[-1]
    assert "tools" not in last and "<action>" in last["messages"][0]["content"]
    assert [message["role"] for message in last["messages"]] == ["system", "user"] + ["assistant", "user"] * 3


def test_an_image_is_shown_as_an_image_until_the_server_refuses(run, picture):
    solved = run(picture, bash("ls"), failure(400, "scripted is not a multimodal model"), picture)
    shown, _, without, last = (json.dumps(request) for request in solved.server.completions[1:5])
    assert "data:image/png;base64," in shown and "1516 by 758 pixels" in shown
    assert "image_url" not in without + last
    assert "The image of o1 was left out" in without and "left out" in solved.replies["o3"].text


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (failure(401, f"Incorrect API key provided: {KEY}"), "refused the API key"),
        (
            failure(404, "The model `wanted` does not exist"),
            "no model `wanted`. Name one with --model. It lists: scripted",
        ),
        (Http(429, {"error": {"message": "Pay up", "code": "insufficient_quota"}}), "Pay up"),
        (Http(400, [{"error": {"message": "Unknown name seed"}}]), "Unknown name seed"),
        (Http(200, {"object": "list"}), "did not answer with a chat completion"),
    ],
)
def test_a_lasting_failure_is_one_message_and_keeps_the_work(run, answer, message):
    solved = run(view(), fix(), answer, model={"name": "wanted", "api_key": KEY})
    assert (solved.result.status, solved.result.exit_code, len(solved.server.completions)) == ("error", 3, 3)
    assert message in solved.result.error and KEY not in solved.result.error
    assert (len(solved.trajectory.steps), solved.patched_files) == (2, ["calc.py"])


def test_choosing_the_model(run):
    error = run(server={"models": [{"id": "a"}, {"id": "b"}]}).result.error
    assert "--model" in error and "a, b" in error
    assert run(model={"name": "m"}, server={"models": failure(404, "No list")}).result.status == "no_patch"
    behind_gateway = run(*WHOLE_FIX, server={"models": [{"id": "m", "owned_by": "vllm"}]})
    assert (behind_gateway.result.status, behind_gateway.trajectory.briefing.policy) == ("proven", "chat")


def test_anthropics_own_api(run, picture):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
    script = iter([*WHOLE_FIX[:3], picture, WHOLE_FIX[3]])
    usage = {"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 5, "output_tokens": 7}

    def answer(request):
        if request.path == "/v1/models":
            return {"data": [{"id": "claude-x", "max_input_tokens": 200_000}]}
        name, arguments = next(script)
        use = {"type": "tool_use", "id": f"toolu_{len(request.body['messages'])}", "name": name, "input": arguments}
        return {"content": [thinking, use], "stop_reason": "tool_use", "usage": usage}

    with JsonServer(answer) as server:
        result = run(model={"base_url": server.root, "api": "anthropic", "api_key": KEY}).result
    last = server.requests[-1]
    assert (result.status, result.usage.prompt_tokens, result.usage.cached_tokens) == ("proven", 500, 450)
    assert (last.path, last.headers["x-api-key"], "authorization" in last.headers) == ("/v1/messages", KEY, False)
    messages = last.body["messages"]
    assert messages[1]["content"][0] == thinking
    assert messages[2]["content"][0]["tool_use_id"] == messages[1]["content"][1]["id"]
    assert messages[-1]["content"][0]["content"][1]["type"] == "image"
    assert [index for index, message in enumerate(messages) if "cache_control" in json.dumps(message)] == [0, 8]
