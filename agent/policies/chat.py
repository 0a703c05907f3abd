"""Any OpenAI-compatible `/chat/completions`."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from ctxagent.agent.events import Listener
from ctxagent.agent.history import History, image_left_out
from ctxagent.agent.policies import text_form
from ctxagent.agent.policies.base import priced, sampling_fields
from ctxagent.common.errors import ModelError
from ctxagent.common.events import Notice
from ctxagent.common.text import encodable
from ctxagent.models.endpoint import Endpoint, Rejected
from ctxagent.models.listing import ServedModel
from ctxagent.models.usage import chat_usage
from ctxagent.store.images import data_url
from ctxagent.store.trajectory import Image, Step, ToolCall, Turn

Json = dict[str, Any]

_NO_TOOLS = re.compile(
    r"(not|n't) support(ed)?.{0,40}(tool|function)|(tool|function).{0,60}(not (supported|enabled|allowed)|unsupported)"
    r"|tool.choice.{0,20}requires|tools param requires|(unsupported|unknown|unrecognized).{0,40}tools|support tool use",
    re.IGNORECASE,
)
_NO_IMAGES = re.compile(r"image|vision|multi-?modal|content must be a string", re.IGNORECASE)
_NO_MODEL = re.compile(r"model.{0,120}(not exist|not found)|(unknown|invalid|no such|not a valid) model", re.IGNORECASE)
_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}


class ChatPolicy:
    kind = "chat"

    def __init__(self, endpoint: Endpoint, served: ServedModel, listener: Listener) -> None:
        self._endpoint = endpoint
        self._config = endpoint.config
        self._served = served
        self._listener = listener
        self._uses_tools = self._config.actions != "text"
        self.model = served.name
        self.window = served.window
        self.prices = served.prices
        self.sees_images = True

    async def act(self, history: History) -> Turn:
        """Tools and images are assumed to work until the server refuses them."""
        while True:
            had_tools = self._uses_tools
            had_images = self.sees_images and history.has_images
            request = self._request(history)
            try:
                answer = await self._endpoint.request("chat/completions", request)
            except Rejected as error:
                if had_images and _NO_IMAGES.search(error.said):
                    self.sees_images = False
                    self._listener(Notice(f"Warning: the model takes no images, so they are left out ({error.said})"))
                elif had_tools and self._config.actions == "auto" and _NO_TOOLS.search(error.said):
                    self._uses_tools = False
                    self._listener(Notice(f"The server takes no tool calls, so actions go as text ({error.said})"))
                elif error.status == 404 or _NO_MODEL.search(error.said):
                    raise self._served.unknown_model(self._endpoint.name) from None
                else:
                    raise
                continue
            try:
                return self._turn(request, answer, had_tools, history)
            except (LookupError, TypeError, AttributeError, ValueError):
                raise ModelError(
                    f"{self._endpoint.name} did not answer with a chat completion. Check --base-url."
                ) from None

    def _request(self, history: History) -> Json:
        system = history.system if self._uses_tools else text_form.system_prompt(history)
        parts = history.task_parts(self.sees_images)
        task = list(map(_part, parts)) if len(parts) > 1 else parts[0]
        messages: list[Json] = [{"role": "system", "content": system}, {"role": "user", "content": task}]
        for step in history.steps:
            messages += self._messages(step)
        if "claude" in self.model.lower():  # Through a gateway, Claude caches only up to a marked message.
            for index in {1, len(messages) - 1}:
                messages[index] = _marked_for_cache(messages[index])
        body: Json = {"model": self.model, "messages": messages}
        if self._uses_tools:
            functions = [{"name": t.name, "description": t.description, "parameters": t.schema} for t in history.tools]
            body["tools"] = [{"type": "function", "function": function} for function in functions]
        is_openai = self._endpoint.url.host.endswith(("api.openai.com", ".openai.azure.com"))
        if is_openai:
            body["prompt_cache_key"] = hashlib.sha256(history.task.encode()).hexdigest()[:32]
        if self._config.max_reply_tokens:
            body["max_completion_tokens" if is_openai else "max_tokens"] = self._config.max_reply_tokens
        return body | sampling_fields(self._config, history) | self._config.extra

    def _messages(self, step: Step) -> Iterator[Json]:
        turn = step.turn
        native = turn.native if turn.native and "content_blocks" not in turn.native else None
        if self._uses_tools and turn.form == "tools":
            yield _assistant_message(turn, native or {})
            yield from ({"role": "tool", "tool_call_id": r.call_id, "content": r.text} for r in step.replies)
            text = step.note or ""
        else:
            as_given = native if native and turn.form == "text" else {}
            yield {**as_given, "role": "assistant", "content": text_form.turn_text(turn) or "(nothing)"}
            text = text_form.replies_text(step)
        # A tool message cannot hold an image, so a user message follows it.
        parts: list[Json] = []
        for reply in step.replies:
            if reply.image and self.sees_images:
                parts += [_part(f"The image of {reply.id}:"), _part(reply.image)]
            elif reply.image:
                text = f"{text}\n\n{image_left_out(reply.id)}".strip()
        if parts or text:
            yield {"role": "user", "content": [_part(text)] * bool(text) + parts if parts else text}

    def _turn(self, request: Json, answer: Json, had_tools: bool, history: History) -> Turn:
        choice = answer["choices"][0]
        message = json.loads(encodable(json.dumps(choice["message"], ensure_ascii=False)))
        content = message.get("content") or ""
        text = content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
        number = history.steps[-1].number + 1 if history.steps else 1
        calls = [_call(raw, f"c{number:04}{index:04}") for index, raw in enumerate(message.get("tool_calls") or [])]
        return Turn(
            text=text,
            calls=calls if had_tools else text_form.parse_calls(text),
            form="tools" if had_tools else "text",
            native=message,
            cut_short=choice.get("finish_reason") == "length",
            usage=priced(chat_usage(answer, request), self.prices),
        )


def _call(raw: Json, fallback_id: str) -> ToolCall:
    function = raw.get("function") or {}
    arguments = function.get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(id=raw.get("id") or fallback_id, name=function.get("name") or "", arguments=text)


def _assistant_message(turn: Turn, native: Json) -> Json:
    """The provider's own message, with its reasoning and signatures, mended only where a server would reject it."""
    message = {"role": "assistant", "content": turn.text, **native}
    raw_calls = message.pop("tool_calls", None) or [{}] * len(turn.calls)
    if not turn.calls:
        return message | {"content": message["content"] or "(nothing)"}
    message["tool_calls"] = []
    for raw, call in zip(raw_calls, turn.calls, strict=True):
        arguments = call.arguments if text_form.arguments_of(call) else "{}"
        function = {**(raw.get("function") or {}), "name": call.name or "unnamed", "arguments": arguments}
        message["tool_calls"].append({"type": "function", **raw, "id": call.id, "function": function})
    return message


def _part(content: str | Image) -> Json:
    if isinstance(content, str):
        return {"type": "text", "text": content}
    return {"type": "image_url", "image_url": {"url": data_url(content)}}


def _marked_for_cache(message: Json) -> Json:
    content = message["content"]
    *earlier, last = [_part(content)] if isinstance(content, str) else content
    return message | {"content": [*earlier, last | _CACHE_MARK]}
