"""Test servers for the providers' three APIs. They stream, and hold all traffic to the types of the providers' SDKs."""

import functools
import json
from collections.abc import Iterator

import anthropic.types
import openai.types.chat
import openai.types.responses
from pydantic import TypeAdapter

from support.actions import submit
from support.servers import Http, JsonServer, failure

REQUESTS = {
    "chat/completions": openai.types.chat.completion_create_params.CompletionCreateParamsStreaming,
    "responses": openai.types.responses.response_create_params.ResponseCreateParamsStreaming,
    "messages": anthropic.types.message_create_params.MessageCreateParamsStreaming,
}
EVENTS = {
    "chat/completions": openai.types.chat.ChatCompletionChunk,
    "responses": openai.types.responses.ResponseStreamEvent,
    "messages": anthropic.types.RawMessageStreamEvent,
}
adapter = functools.cache(TypeAdapter)


def known_part(route, body):
    """What the SDK's type keeps of a request. It checks a list only as that is read, and drops unknown fields."""

    def read(value):
        if isinstance(value, dict):
            return {name: read(each) for name, each in value.items()}
        return list(map(read, value)) if isinstance(value, list | Iterator) else value

    return read(adapter(REQUESTS[route]).validate_python(body))


def stream(events):
    text = "".join(
        f": ping\r\n\r\ndata: {event if event == '[DONE]' else json.dumps(event)}\r\n\r\n" for event in events
    )
    return Http(200, text, {"Content_Type": "text/event-stream"})


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def chat_events(number, name, arguments):
    call = {"index": 0, "id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": ""}}
    deltas = [{"role": "assistant", "content": ""}, *({"content": text} for text in halves("Next é."))]
    deltas += [
        {"tool_calls": [call]},
        *({"tool_calls": [{"index": 0, "function": {"arguments": text}}]} for text in halves(arguments)),
    ]
    choices = [[{"index": 0, "delta": delta}] for delta in deltas]
    choices.append([{"index": 0, "delta": {}, "finish_reason": "tool_calls"}])
    head = {"id": "c", "created": 0, "model": "m", "object": "chat.completion.chunk"}
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 7,
        "total_tokens": 107,
        "prompt_tokens_details": {"cached_tokens": 90},
    }
    return [*(head | {"choices": each} for each in choices), head | {"choices": [], "usage": usage}]


def responses_events(number, name, arguments):
    text = {"type": "output_text", "text": "Next é.", "annotations": []}
    items = [
        {"type": "reasoning", "id": f"rs_{number}", "summary": [], "encrypted_content": f"sealed {number}"},
        {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": [text]},
        {
            "type": "function_call",
            "id": f"fc_{number}",
            "call_id": f"call_{number}",
            "name": name,
            "arguments": arguments,
        },
    ]
    usage = {
        "input_tokens": 100,
        "output_tokens": 7,
        "total_tokens": 107,
        "output_tokens_details": {"reasoning_tokens": 3},
    }
    usage["input_tokens_details"] = {"cached_tokens": 90, "cache_write_tokens": 0}
    response = {"id": "r", "created_at": 0, "model": "m", "object": "response", "output": items, "usage": usage}
    response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "error": None}
    events = [{"type": "response.output_item.done", "output_index": n, "item": item} for n, item in enumerate(items)]
    events.append({"type": "response.completed", "response": response})
    return [event | {"sequence_number": n} for n, event in enumerate(events)]


def messages_events(number, name, arguments):
    blocks = [
        (
            {"type": "thinking", "thinking": "", "signature": ""},
            [
                {"type": "thinking_delta", "thinking": "Hm."},
                {"type": "signature_delta", "signature": f"sealed {number}"},
            ],
        ),
        ({"type": "text", "text": ""}, [{"type": "text_delta", "text": text} for text in halves("Next é.")]),
        (
            {"type": "tool_use", "id": f"call_{number}", "name": name, "input": {}},
            [{"type": "input_json_delta", "partial_json": text} for text in halves(arguments)],
        ),
    ]
    usage = {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    events = [{"type": "message_start", "message": message}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 7}}
    return [*events, ending, {"type": "message_stop"}]


WRITERS = {"chat/completions": chat_events, "responses": responses_events, "messages": messages_events}


class Provider(JsonServer):
    """Each call of the script answers one request. `intercept(route, body)` may answer in its place."""

    def __init__(self, script, intercept=lambda route, body: None):
        self._script, self._intercept = iter(script), intercept
        super().__init__(self._answer)

    def bodies(self, route):
        return [request.body for request in self.requests if request.path == f"/v1/{route}"]

    def _answer(self, request):
        if (route := request.path.removeprefix("/v1/")) == "models":
            return {"data": [{"id": "m"}]}
        try:
            if (known := known_part(route, request.body)) != request.body:
                return failure(418, f"The SDK knows only this of the request: {known}")
        except ValueError as error:
            return failure(418, str(error))
        if intercepted := self._intercept(route, request.body):
            return intercepted
        name, arguments = next(self._script, submit())
        events = WRITERS[route](len(self.requests), name, json.dumps(arguments))
        return stream(filter(adapter(EVENTS[route]).validate_python, events))
