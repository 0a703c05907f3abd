"""The chat back end for Anthropic's Messages API, whose OpenAI-compatible layer lacks caching and thinking blocks."""

import json
from typing import ClassVar

from ctxagent.models.chat import (
    AssistantMessage,
    ChatModel,
    ChatRequest,
    Completion,
    ToolImage,
    ToolResult,
    UserMessage,
    arguments_of,
    given,
    storable,
)
from ctxagent.models.concessions import Concession, without
from ctxagent.models.errors import WindowExceeded
from ctxagent.models.streams import Json, add_delta
from ctxagent.models.usage import count, estimated_where_missing, table
from ctxagent.store.config import ModelConfig
from ctxagent.store.trajectory import Image, ToolCall, Usage

_DEFAULT_REPLY_TOKENS = 16_000  # The API demands a limit.


def _without_thinking(message: Json) -> Json:
    if isinstance(message["content"], str):
        return message
    kept = [block for block in message["content"] if block["type"] not in ("thinking", "redacted_thinking")]
    return message | {"content": kept or [_block("(nothing)")]}


class AnthropicChat(ChatModel):
    kind = "anthropic"
    route = "messages"
    streaming: ClassVar[Json] = {"stream": True}
    concessions = (
        *map(without, ("stream", "top_p", "temperature")),
        Concession(
            "earlier thinking is not sent back",
            lambda body: body | {"messages": list(map(_without_thinking, body["messages"]))},
        ),
    )

    @staticmethod
    def headers(config: ModelConfig) -> dict[str, str]:
        return {"x-api-key": config.key, "anthropic-version": "2023-06-01"}

    def body(self, request: ChatRequest) -> Json:
        messages = [_from_user(m) if isinstance(m, UserMessage) else _from_assistant(m) for m in request.messages]
        if request.cache_key:
            # The first mark survives a fold of the history, and the last one extends the cache by the newest turn.
            for index in (0, -1):
                messages[index] = _marked_for_cache(messages[index])
        tools = [{"name": t.name, "description": t.description, "input_schema": t.schema} for t in request.tools]
        body = given(
            model=self.name,
            max_tokens=request.options.max_tokens or _DEFAULT_REPLY_TOKENS,
            system=request.system,
            messages=messages,
            tools=tools or None,
            temperature=request.options.temperature,
            top_p=request.options.top_p,
        )
        return body | self.config.extra

    @staticmethod
    def assemble(events: list[Json]) -> Json | None:
        answer: Json = {}
        blocks: dict[int, Json] = {}
        for event in events:
            match event.get("type"):
                case "message_start":
                    answer = event["message"]
                case "content_block_start":
                    blocks[event["index"]] = event["content_block"]
                case "content_block_delta":
                    add_delta(blocks[event["index"]], event["delta"] | {"type": None})
                case "message_delta":
                    add_delta(answer, event["delta"] | {"usage": event.get("usage")})
        for block in blocks.values():
            if written := block.pop("partial_json", None):
                block["input"] = arguments_of(ToolCall(id="", name="", arguments=written))
        return answer | {"content": list(blocks.values())} if answer.get("stop_reason") else None

    def read(self, answer: Json, body: Json) -> Completion:
        if (reason := answer.get("stop_reason")) == "model_context_window_exceeded":
            raise WindowExceeded
        blocks = storable(answer["content"])
        uses = [block for block in blocks if block["type"] == "tool_use"]
        return Completion(
            text="".join(block["text"] for block in blocks if block["type"] == "text"),
            calls=[ToolCall(id=use["id"], name=use["name"], arguments=json.dumps(use["input"])) for use in uses],
            native={"content_blocks": blocks},
            finish="length" if reason == "max_tokens" else "refusal" if reason == "refusal" else "stop",
            usage=estimated_where_missing(_usage(table(answer, "usage")), body, blocks),
        )


def _from_user(message: UserMessage) -> Json:
    if isinstance(message.content, str) and not message.results:
        return {"role": "user", "content": message.content}
    parts = [message.content] if isinstance(message.content, str) else message.content
    return {"role": "user", "content": [*map(_result, message.results), *map(_block, parts)]}


def _from_assistant(message: AssistantMessage) -> Json:
    """A thinking block's signature covers the conversation before it, so a stale one would be refused."""
    own = (message.native or {}).get("content_blocks")
    written = {"role": "assistant", "content": own or [_block(message.text or "(nothing)")]}
    return _without_thinking(written) if message.stale else written


def _result(result: ToolResult) -> Json:
    content = [_block(result.text), _block(result.image)] if result.image else [_block(result.text)]
    return {"type": "tool_result", "tool_use_id": result.call_id, "content": content}


def _block(part: str | Image | ToolImage) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    image = part.image if isinstance(part, ToolImage) else part
    return {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.base64}}


def _marked_for_cache(message: Json) -> Json:
    content = message["content"]
    *earlier, last = [_block(content)] if isinstance(content, str) else content
    return message | {"content": [*earlier, last | {"cache_control": {"type": "ephemeral"}}]}


def _usage(counts: Json) -> Usage:
    read, written = count(counts, "cache_read_input_tokens"), count(counts, "cache_creation_input_tokens")
    return Usage(
        prompt_tokens=count(counts, "input_tokens") + read + written,
        cached_tokens=read,
        cache_write_tokens=written,
        completion_tokens=count(counts, "output_tokens"),
    )
