"""A run survives the ordinary hiccups of real servers, and never repeats a request that cannot succeed."""

import itertools
import json

import httpx
import pytest

from ctxagent.models.failures import read_failure
from ctxagent.store.trajectory import Fold
from support.actions import WHOLE_FIX, bash, view
from support.servers import Http, failure
from support.stored_runs import verified

GROQ = Http(
    400, {"error": {"message": "Failed to call a function.", "code": "tool_use_failed", "failed_generation": "<"}}
)
LONG_REPLIES = [bash(f"seq {count}") for count in (900, 901, 902)]


def picky(script, refusal):
    """A server that refuses each request for which `refusal(body)` gives an answer, and else follows the script."""
    script = iter(script)
    return [lambda body: refusal(body) or next(script, WHOLE_FIX[-1])] * 40


def assert_no_request_repeats(solved):
    assert all(first != second for first, second in itertools.pairwise(solved.server.completions))


@pytest.mark.parametrize(
    ("answer", "tries"),
    [(GROQ, 1), (failure(500, "Failed to parse tool call arguments"), 1), (failure(500, "Unexpected end"), 3)],
)
def test_a_call_that_the_server_cannot_read_is_told_to_the_model(run, answer, tries):
    solved = run(*picky(WHOLE_FIX, lambda body: len(body["messages"]) == 4 and answer))
    assert (solved.result.status, len(solved.server.completions)) == ("proven", 4 + tries)
    assert "could not read your tool call" in solved.server.completions[-1]["messages"][5]["content"]
    assert verified(solved.result.out)


def test_a_server_that_only_fails_ends_the_run_in_its_own_words(run):
    result = run(*[failure(500, "CUDA error 700")] * 40, model={"retries": 1}).result
    assert result.status == "error" and "CUDA error 700" in result.error


def test_odd_replies_are_retried_or_read(run):
    call = {"id": 7, "function": {"name": "view", "arguments": {"path": "calc.py"}}}
    odd = {"role": "assistant", "content": float("nan"), "score": float("inf"), "tool_calls": [call]}
    solved = run(Http(200, {"choices": []}), odd, *WHOLE_FIX[1:])
    assert (solved.result.status, solved.result.steps) == ("proven", 4)
    assert solved.server.completions[-1]["messages"][3]["tool_call_id"] == "7"
    assert verified(solved.result.out)


@pytest.mark.parametrize("words", [{"detail": [{"loc": ["body", "messages", 2], "msg": "Extra inputs"}]}, "No."])
def test_reasoning_that_is_refused_is_left_out_from_then_on(run, words):
    thought = {"role": "assistant", "content": "Hm.", "reasoning_content": "Look first."}
    solved = run(*picky([thought, *WHOLE_FIX], lambda body: "reasoning_content" in str(body) and Http(422, words)))
    assert (solved.result.status, len(solved.server.completions)) == ("proven", 6)


@pytest.mark.parametrize("field", ["stream_options", "stream", "seed", "temperature"])
def test_a_refused_field_is_left_out(run, field):
    refusal = Http(400, {"error": {"message": "Unsupported value.", "param": field}})
    solved = run(*picky(WHOLE_FIX, lambda body: field in body and refusal), model={"seed": 1, "temperature": 0})
    assert (solved.result.status, len(solved.server.completions)) == ("proven", 5)
    assert f"`{field}` is left out" in solved.notices


def test_a_field_of_the_users_own_is_not_dropped(run):
    solved = run(
        *picky([], lambda body: "seed" in body and failure(400, "Unknown: seed")), model={"extra": {"seed": 1}}
    )
    assert "Unknown: seed" in solved.result.error and len(solved.server.completions) == 1


def test_a_template_without_a_system_role(run):
    refusal = failure(400, "Conversation roles must alternate user/assistant")
    solved = run(*picky(WHOLE_FIX, lambda body: body["messages"][0]["role"] == "system" and refusal))
    assert solved.result.status == "proven" and "# Evidence" in solved.server.completions[-1]["messages"][0]["content"]


def test_a_template_that_wants_the_assistant_after_a_tool(run, repo):
    from PIL import Image

    Image.new("RGB", (8, 8)).save(repo / "plot.png")

    def refusal(body):
        return ("tool", "user") in itertools.pairwise(m["role"] for m in body["messages"]) and failure(400, "No.")

    solved = run(*picky([*WHOLE_FIX[:3], view("plot.png")], refusal))
    assert solved.result.status == "proven" and "image_url" in str(solved.server.completions[-1])


EVIDENCE = [{"source": "o1", "quote": "return a - b"}]
EDIT = {"path": "calc.py", "old": "a - b", "new": "a + b"}
XML = (
    "<function=edit><parameter=path>calc.py</parameter><parameter=old>a - b</parameter><parameter=new>a + b</parameter>"
)


@pytest.mark.parametrize(
    "said",
    [
        f"I see it.\n{XML}<parameter=evidence>{EVIDENCE!r}</parameter></function>",
        f"<tool_call>\n{json.dumps({'name': 'edit', 'arguments': EDIT | {'evidence': EVIDENCE}})}\n</tool_call>",
        f"```json\n{json.dumps({'name': 'edit', 'parameters': EDIT | {'evidence': repr(EVIDENCE)}})}\n```",
    ],
)
def test_a_call_that_arrives_as_text_is_carried_out(run, said):
    solved = run(WHOLE_FIX[0], said, *WHOLE_FIX[2:])
    sent = solved.server.completions[-1]["messages"][4]
    assert (solved.result.status, len(sent["tool_calls"])) == ("proven", 1) and "calc.py" not in sent["content"]
    assert verified(solved.result.out)


@pytest.mark.parametrize("status", [400, 422, 500])
def test_an_overflow_in_a_servers_own_words_is_folded(run, status):
    def refusal(body):
        return len(json.dumps(body["messages"])) > 16_000 and failure(status, "Die Eingabe ist zu lang.")

    solved = run(*picky([*LONG_REPLIES, bash("ls")], refusal), model={"retries": 0})
    assert solved.result.stop_reason == "submitted" and any(isinstance(e, Fold) for e in solved.trajectory.events)
    assert_no_request_repeats(solved)


def test_a_refusal_that_outlasts_a_fold_is_shown(run):
    solved = run(*LONG_REPLIES, *[failure(400, "Blocked by policy 7.")] * 9)
    assert "Blocked by policy 7." in solved.result.error and len(solved.server.completions) == 5
    assert_no_request_repeats(solved)


@pytest.mark.parametrize(("tokens_read", "is_noticed"), [(4090, True), (30_000, False)])
def test_a_server_that_truncates_in_silence_is_noticed(run, tokens_read, is_noticed):
    script = [bash(f"seq {count}") for count in range(3000, 3005)]
    solved = run(*script, server={"usage": {"prompt_tokens": tokens_read, "completion_tokens": 10}})
    has_folded = any(isinstance(event, Fold) for event in solved.trajectory.events)
    assert ("OLLAMA_CONTEXT_LENGTH" in solved.notices, has_folded) == (is_noticed, is_noticed)


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        ({"message": "Quota exceeded.", "details": [{"retryDelay": "37s"}]}, 37),
        ({"message": "Limit 6000 per minute. Please try again in 1m2.5s."}, 62.5),
        ({"message": "Please try again in 350ms."}, 0.35),
        ({"message": "Please retry after 20 seconds."}, 20),
        ({"message": "Limit of 30 m tokens."}, 0),
    ],
)
def test_a_delay_in_the_body_is_read(error, seconds):
    response = httpx.Response(429, json={"error": error})
    assert read_failure(response, response.json()).delay == pytest.approx(seconds)


def test_a_rate_limit_is_waited_out_and_named(run, monkeypatch):
    waits = []

    class Clock:
        @staticmethod
        async def sleep(seconds):
            waits.append(seconds)

    monkeypatch.setattr("ctxagent.models.endpoint.asyncio", Clock)
    result = run(failure(429, "Try again in 41s."), *[failure(429, "Slow down.")] * 6).result
    assert waits[0] == 41 and sum(waits[1:]) > 60
    assert "Slow down." in result.error and "rate limit" in result.error and "--base-url" not in result.error


def test_a_gateways_error_shows_the_providers_words(run):
    error = {"message": "Provider returned error", "metadata": {"raw": "The account is suspended."}}
    assert "The account is suspended." in run(Http(400, {"error": error})).result.error


def test_reasoning_that_the_server_took_before_is_left_out_of_one_request_alone(run):
    thought = {"role": "assistant", "content": "Hm.", "reasoning_content": "Look first."}

    def too_long_once(body):
        return len(body["messages"]) == 6 and "reasoning_content" in str(body) and failure(400, "No.")

    solved = run(*picky([thought, *WHOLE_FIX], too_long_once))
    assert solved.result.status == "proven" and "Look first." in str(solved.server.completions[-1])


def test_llama_cpps_window_is_read_from_its_listing(run):
    listed = [{"id": "granite.gguf", "meta": {"n_ctx": 4096, "n_ctx_train": 32768}}]
    assert run(*WHOLE_FIX, server={"models": listed}).trajectory.briefing.output_limit == 2048


def test_a_malformed_xml_call_is_answered_and_no_later_one_runs(run):
    broken = '<tool_call><function=bash><parameter name="command">ls</parameter></function></tool_call>'
    later = "<tool_call><function=bash><parameter=command>echo later</parameter></function></tool_call>"
    (reply,) = run(broken + later, agent={"max_steps": 1}).replies.values()
    assert "<parameter=NAME>" in reply.text


def test_a_call_in_thinking_that_the_template_opened_does_not_run(run):
    call = '<tool_call>{"name": "bash", "arguments": {"command": "echo %s"}}</tool_call>'
    solved = run(f"I could do {call % 'no'}.</think>{call % 'yes'}", call % "'</think>'", agent={"max_steps": 2})
    assert [reply.command for reply in solved.replies.values()] == ["echo yes", "echo '</think>'"]


def test_an_overflow_at_the_first_step_quotes_the_server(run):
    said = "This model's maximum context length is 8192 tokens: 1000 in the messages, 32000 in the completion."
    error = run(failure(400, said)).result.error
    assert "32000 in the completion" in error and "`model.max_reply_tokens`" in error
