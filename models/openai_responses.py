"""The chat back end for OpenAI's Responses API. Nothing is stored there, so reasoning comes back encrypted."""

from collections.abc import Iterator
from typing import ClassVar

from ctxagent.models.chat import (
    AssistantMessage,
    ChatModel,
    ChatRequest,
    Completion,
    ToolImage,
    UserMessage,
    arguments_of,
    call_of,
    given,
    storable,
)
from ctxagent.models.concessions import Concession, without
from ctxagent.models.streams import Json
from ctxagent.models.usage import estimated_where_missing, reported_usage, table
from ctxagent.store.config_sources import merge_settings
from ctxagent.store.images import data_url
from ctxagent.store.trajectory import Image

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def _without_reasoning(body: Json) -> Json:
    """An item's id ties it to the reasoning before it, so that goes too."""
    items = [item for item in body["input"] if item.get("type") != "reasoning"]
    if items == body["input"]:
        return body
    plain = [{"role": "assistant", "content": _text([i])} if i.get("type") == "message" else i for i in items]
    return body | {"input": [{name: value for name, value in item.items() if name != "id"} for item in plain]}


class OpenAIResponses(ChatModel):
    kind = "responses"
    route = "responses"
    takes_foreign_calls = True
    streaming: ClassVar[Json] = {"stream": True}
    concessions = (
        without("include", hint=r"\binclude\b|encrypted content is not supported"),
        *map(without, ("stream", "prompt_cache_key", "temperature", "top_p")),
        Concession("earlier reasoning is not sent back", _without_reasoning),
    )

    def body(self, request: ChatRequest) -> Json:
        items: list[Json] = []
        for message in request.messages:
            items += _from_user(message) if isinstance(message, UserMessage) else _from_assistant(message)
        tools = [
            # A strict schema could have no optional arguments.
            {"type": "function", "name": t.name, "description": t.description, "parameters": t.schema, "strict": False}
            for t in request.tools
        ]
        body = given(
            model=self.name,
            instructions=request.system,
            input=items,
            tools=tools or None,
            store=False,
            include=["reasoning.encrypted_content"],
            prompt_cache_key=request.cache_key,
            max_output_tokens=request.options.max_tokens,
            temperature=request.options.temperature,
            top_p=request.options.top_p,
        )
        # These two have other names on `/chat/completions`, under which users know them.
        extra = dict(self.config.extra)
        renamed = {"reasoning": given(effort=extra.pop("reasoning_effort", None))}
        renamed["text"] = given(verbosity=extra.pop("verbosity", None))
        return body | merge_settings({name: value for name, value in renamed.items() if value}, extra)

    @staticmethod
    def assemble(events: list[Json]) -> Json | None:
        """The last event holds the whole response, though some gateways leave its output empty."""
        last = next((event for event in reversed(events) if event.get("type") in _LAST_EVENTS), None)
        if last is None:
            return None
        items = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
        return {**last["response"], "output": last["response"].get("output") or items}

    def read(self, answer: Json, body: Json) -> Completion:
        items = storable(answer["output"])
        calls = [item for item in items if item["type"] == "function_call"]
        reason, counts = table(answer, "incomplete_details").get("reason"), table(answer, "usage")
        usage = {
            "prompt_tokens": counts.get("input_tokens"),
            "completion_tokens": counts.get("output_tokens"),
            "prompt_tokens_details": counts.get("input_tokens_details"),
            "cost": counts.get("cost"),
        }
        has_refused = reason == "content_filter" or any(part["type"] == "refusal" for part in _parts(items))
        return Completion(
            text=_text(items),
            calls=[call_of(call.get("call_id"), call.get("name"), call.get("arguments")) for call in calls],
            native={"output": items},
            finish="refusal" if has_refused else "length" if reason == "max_output_tokens" else "stop",
            usage=estimated_where_missing(reported_usage({"usage": usage}), body, items),
        )


def _parts(items: list[Json]) -> list[Json]:
    return [part for item in items if item["type"] == "message" for part in item["content"]]


def _text(items: list[Json]) -> str:
    return "".join(part.get("text") or part.get("refusal") or "" for part in _parts(items))


def _from_user(message: UserMessage) -> Iterator[Json]:
    for result in message.results:
        output = [_part(result.text), _part(result.image)] if result.image else result.text
        yield {"type": "function_call_output", "call_id": result.call_id, "output": output}
    if parts := [message.content] if isinstance(message.content, str) else message.content:
        yield {"role": "user", "content": list(map(_part, parts))}


def _part(part: str | Image | ToolImage) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    image = part.image if isinstance(part, ToolImage) else part
    return {"type": "input_image", "image_url": data_url(image), "detail": "auto"}


def _from_assistant(said: AssistantMessage) -> list[Json]:
    """Return the model's own items, unless the turn was another API's or its calls were written as text."""
    own: list[Json] = list((said.native or {}).get("output") or [])
    while own and own[-1]["type"] == "reasoning":  # It was cut short, and is refused unless an answer follows it.
        own.pop()
    calls = said.calls or ()
    if own and [item.get("call_id") for item in own if item["type"] == "function_call"] == [call.id for call in calls]:
        return own
    items: list[Json] = [{"role": "assistant", "content": said.text or "(nothing)"}] if said.text or not calls else []
    for call in calls:
        name, arguments = call.name or "unnamed", call.arguments if arguments_of(call) else "{}"
        items.append({"type": "function_call", "call_id": call.id, "name": name, "arguments": arguments})
    return items
