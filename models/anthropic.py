"""Anthropic's Messages API. Its OpenAI-compatible layer offers neither prompt caching nor thinking blocks."""

import json
from typing import Any

from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form
from ctxagent.agent.policies.base import WindowExceeded, priced, sampling_fields
from ctxagent.common.errors import ModelError
from ctxagent.models.endpoint import Endpoint, Rejected
from ctxagent.models.listing import ServedModel
from ctxagent.models.usage import anthropic_usage
from ctxagent.store.config import ModelConfig
from ctxagent.store.trajectory import Image, Reply, Step, ToolCall, Turn

Json = dict[str, Any]

DEFAULT_REPLY_TOKENS = 16_000


def headers(config: ModelConfig) -> dict[str, str]:
    return {"x-api-key": config.key, "anthropic-version": "2023-06-01"}


class AnthropicPolicy:
    kind = "anthropic"
    sees_images = True

    def __init__(self, endpoint: Endpoint, served: ServedModel) -> None:
        self._endpoint = endpoint
        self._served = served
        self.model = served.name
        self.window = served.window
        self.prices = served.prices

    async def act(self, history: History) -> Turn:
        request = self._request(history)
        try:
            answer = await self._endpoint.request("messages", request)
        except Rejected as error:
            raise self._served.unknown_model(self._endpoint.name) if error.status == 404 else error from None
        if answer.get("stop_reason") == "model_context_window_exceeded":
            raise WindowExceeded
        try:
            return self._turn(request, answer)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise ModelError(f"{self._endpoint.name} did not answer with a message. Check --base-url.") from None

    def _request(self, history: History) -> Json:
        config = self._endpoint.config
        messages: list[Json] = [{"role": "user", "content": list(map(_block, history.task_parts(self.sees_images)))}]
        for step in history.steps:
            messages += _exchange(step)
        # The first mark survives a fold; the last one extends the cache by this step.
        for message in (messages[0], messages[-1]):
            message["content"][-1]["cache_control"] = {"type": "ephemeral"}
        return {
            "model": self.model,
            "max_tokens": config.max_reply_tokens or DEFAULT_REPLY_TOKENS,
            "system": history.system,
            "messages": messages,
            "tools": [{"name": t.name, "description": t.description, "input_schema": t.schema} for t in history.tools],
            **{name: value for name, value in sampling_fields(config, history).items() if name != "seed"},
            **config.extra,
        }

    def _turn(self, request: Json, answer: Json) -> Turn:
        blocks = answer["content"]
        uses = [block for block in blocks if block["type"] == "tool_use"]
        return Turn(
            text="".join(block["text"] for block in blocks if block["type"] == "text"),
            calls=[ToolCall(id=use["id"], name=use["name"], arguments=json.dumps(use["input"])) for use in uses],
            native={"content_blocks": blocks},
            cut_short=answer.get("stop_reason") == "max_tokens",
            usage=priced(anthropic_usage(answer, request), self.prices),
        )


def _exchange(step: Step) -> list[Json]:
    turn = step.turn
    if turn.native and "content_blocks" in turn.native:
        said = turn.native["content_blocks"] or [_block("(nothing)")]
        heard = [_result(reply) for reply in step.replies] or [_block(step.note or "")]
    else:  # From another policy, before the run was resumed.
        said, heard = [_block(text_form.turn_text(turn) or "(nothing)")], [_block(text_form.replies_text(step))]
        heard += [_block(reply.image) for reply in step.replies if reply.image]
    return [{"role": "assistant", "content": said}, {"role": "user", "content": heard}]


def _result(reply: Reply) -> Json:
    content = [_block(reply.text), *([_block(reply.image)] if reply.image else [])]
    return {"type": "tool_result", "tool_use_id": reply.call_id, "content": content}


def _block(content: str | Image) -> Json:
    if isinstance(content, str):
        return {"type": "text", "text": content}
    return {"type": "image", "source": {"type": "base64", "media_type": content.media_type, "data": content.base64}}
