"""The chat back end for any OpenAI-compatible `/chat/completions`."""

import re
from collections.abc import Iterator, Sequence
from typing import ClassVar

from ctxagent.common.errors import ModelError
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
from ctxagent.models.endpoint import AZURE_HOSTS
from ctxagent.models.errors import ImagesRejected, Rejected, ToolsRejected
from ctxagent.models.streams import Json, assemble_choices
from ctxagent.models.usage import estimated_where_missing, reported_usage
from ctxagent.store.images import data_url
from ctxagent.store.trajectory import Image, ToolCall

_NO_TOOLS = re.compile(
    r"(not|n't) support(ed)?.{0,40}(tool|function)|(tool|function).{0,60}(not (supported|enabled|allowed)|unsupported)"
    r"|tool.choice.{0,20}requires|tools param requires|(unsupported|unknown|unrecognized).{0,40}tools|support tool use",
    re.IGNORECASE,
)
_NO_MODEL = re.compile(r"model.{0,120}(not exist|not found)|(unknown|invalid|no such|not a valid) model", re.IGNORECASE)
_UNKNOWN_LOGPROB = -9999  # What OpenAI and vLLM give in place of minus infinity.


def _with_new_limit_name(body: Json) -> Json:
    return {"max_completion_tokens" if name == "max_tokens" else name: value for name, value in body.items()}


def _without_own_fields(body: Json) -> Json:
    """Keep of each message only what every server knows."""

    def plain(message: Json) -> Json:
        kept = {name: message[name] for name in ("role", "content", "tool_call_id") if name in message}
        if message["role"] == "assistant" and isinstance(message["content"], list):
            kept["content"] = _text(message["content"])
        calls = [
            {"id": call["id"], "type": "function", "function": {k: call["function"][k] for k in ("name", "arguments")}}
            for call in message.get("tool_calls", ())
        ]
        return kept | given(tool_calls=calls or None)

    return body | {"messages": list(map(plain, body["messages"]))}


def _with_alternating_roles(body: Json) -> Json:
    """Some chat templates let only the assistant follow a tool."""
    messages: list[Json] = []
    for message in body["messages"]:
        if message["role"] == "user" and messages and messages[-1]["role"] == "tool":
            messages.append({"role": "assistant", "content": "(nothing)"})
        messages.append(message)
    return body | {"messages": messages}


def _without_system_role(body: Json) -> Json:
    if body["messages"][0]["role"] != "system":
        return body
    system, task, *rest = body["messages"]
    first, second = system["content"], task["content"]
    content = f"{first}\n\n{second}" if isinstance(second, str) else [*content_parts([first]), *second]
    return body | {"messages": [task | {"content": content}, *rest]}


def is_openai(host: str) -> bool:
    """Whether a host is OpenAI's own or Azure's."""
    return f".{host}".endswith((".api.openai.com", *AZURE_HOSTS))


class OpenAIChat(ChatModel):
    kind = "chat"
    route = "chat/completions"
    gives_logprobs = may_lack_tools = takes_foreign_calls = True
    streaming: ClassVar[Json] = {"stream": True, "stream_options": {"include_usage": True}}
    assemble = staticmethod(assemble_choices)
    concessions = (
        Concession("`max_tokens` goes by its new name", _with_new_limit_name, r"max_completion_tokens"),
        *map(without, ("stream_options", "prompt_cache_key", "seed", "temperature", "top_p")),
        without("stream", "stream_options", hint=r"\bstream(ing)?\b"),
        Concession("the system prompt goes with the task", _without_system_role, r"\b(system|developer)\b|alternate"),
        Concession("its own fields, such as reasoning, are not sent back", _without_own_fields),
        Concession("no user message follows a tool's directly", _with_alternating_roles),
    )

    def body(self, request: ChatRequest) -> Json:
        messages: list[Json] = [] if request.system is None else [{"role": "system", "content": request.system}]
        first = len(messages)
        for message in request.messages:
            messages += _from_user(message) if isinstance(message, UserMessage) else [_from_assistant(message)]
        # Through a gateway, Claude caches only up to a marked message.
        if request.cache_key and "claude" in self.name.lower():
            for index in {first, len(messages) - 1}:
                messages[index] = _marked_for_cache(messages[index])
        body: Json = {"model": self.name, "messages": messages}
        if request.tools:
            body["tools"] = [tool.as_function for tool in request.tools]
        options = request.options
        if is_openai(self.endpoint.url.host):
            body |= given(prompt_cache_key=request.cache_key, max_completion_tokens=options.max_tokens)
        else:
            body |= given(max_tokens=options.max_tokens)
        if options.top_logprobs:
            body |= {"logprobs": True, "top_logprobs": options.top_logprobs}
        return body | given(temperature=options.temperature, top_p=options.top_p, seed=options.seed) | self.config.extra

    def read(self, answer: Json, body: Json) -> Completion:
        choice, wants_logprobs = answer["choices"][0], body.get("top_logprobs")
        sent = (choice.get("message") or {}) if wants_logprobs else choice["message"]  # The logits need no message.
        message, reason = storable(sent), choice.get("finish_reason")
        has_refused = reason == "content_filter" or message.get("refusal")
        return Completion(
            text=_text(message.get("content") or message.get("refusal") or ""),
            calls=[_call(raw) for raw in message.get("tool_calls") or []],
            native=message,
            finish="length" if reason == "length" else "refusal" if has_refused else "stop",
            usage=estimated_where_missing(reported_usage(answer), body, message),
            top_logprobs=_top_logprobs(choice) if wants_logprobs else {},
        )

    def explain(self, error: Rejected, request: ChatRequest) -> ModelError:
        if isinstance(explained := super().explain(error, request), ImagesRejected):
            return explained
        if request.tools and _NO_TOOLS.search(error.said) and not re.search(r"\bstream", error.said, re.IGNORECASE):
            return ToolsRejected(str(error), error.status, error.said)
        if _NO_MODEL.search(error.said):
            return self.served.unknown_model(self.endpoint.name, error.said)
        return explained


def content_parts(parts: Sequence[str | Image | ToolImage]) -> list[Json]:
    """Write text and images as the parts of a user message."""
    written: list[Json] = []
    for part in parts:
        if isinstance(part, str):
            written.append({"type": "text", "text": part})
        elif isinstance(part, ToolImage):
            written += content_parts([f"The image of {part.source}:", part.image])
        else:
            written.append({"type": "image_url", "image_url": {"url": data_url(part)}})
    return written


def _from_user(message: UserMessage) -> Iterator[Json]:
    """A tool message cannot hold an image, so the images of the results follow in a user message."""
    for result in message.results:
        yield {"role": "tool", "tool_call_id": result.call_id, "content": result.text}
    parts: list[str | Image | ToolImage]
    parts = [message.content] if isinstance(message.content, str) else list(message.content)
    parts += [result.image for result in message.results if result.image]
    if len(parts) == 1 and isinstance(parts[0], str):  # Some servers take nothing but a string.
        yield {"role": "user", "content": parts[0]}
    elif parts:
        yield {"role": "user", "content": content_parts(parts)}


def _from_assistant(said: AssistantMessage) -> Json:
    """Return the provider's own message, mended only where a server would reject it."""
    own = {name: value for name, value in (said.native or {}).items() if name != "output"}  # That is the other API's.
    if said.calls is None:
        return {**own, "role": "assistant", "content": said.text or "(nothing)"}
    message: Json = {"role": "assistant", "content": said.text, **own}
    if not (raw_calls := message.pop("tool_calls", None)):  # If there are calls, they were written in the text.
        raw_calls, message["content"] = [{} for _ in said.calls], said.text
    if not said.calls:
        return message | {"content": message["content"] or "(nothing)"}
    message["tool_calls"] = []
    for raw, call in zip(raw_calls, said.calls, strict=True):
        arguments = call.arguments if arguments_of(call) else "{}"
        function = {**(raw.get("function") or {}), "name": call.name or "unnamed", "arguments": arguments}
        message["tool_calls"].append({"type": "function", **raw, "id": call.id, "function": function})
    return message


def _marked_for_cache(message: Json) -> Json:
    content = message["content"]
    *earlier, last = content_parts([content]) if isinstance(content, str) else content
    return message | {"content": [*earlier, last | {"cache_control": {"type": "ephemeral"}}]}


def _text(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content if part.get("type") not in ("thinking", "reasoning"))


def _call(raw: Json) -> ToolCall:
    function = raw.get("function") or {}
    return call_of(raw.get("id"), function.get("name"), function.get("arguments"))


def _top_logprobs(choice: Json) -> dict[str, float]:
    """Several tokens may have one spelling, and then the likeliest counts."""
    positions = (choice.get("logprobs") or {}).get("content") or [{}]
    top = sorted(positions[0].get("top_logprobs") or [], key=lambda entry: entry["logprob"])
    return {entry["token"]: entry["logprob"] for entry in top if entry["logprob"] > _UNKNOWN_LOGPROB}
