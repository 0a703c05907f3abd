"""vLLM's chat route, for prompts with images. A server started without options takes them by no other route."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form
from ctxagent.agent.policies.endpoint import Endpoint
from ctxagent.agent.policies.token_prompt import PromptBuilder
from ctxagent.agent.policies.usage import token_usage
from ctxagent.store.errors import ModelError
from ctxagent.store.images import data_url
from ctxagent.store.trajectory import Image, Usage

Json = dict[str, Any]

_WHITE_SQUARE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQAAAABbAUdZAAAAEUlEQVR42mP8z8DAwMQwaAkAswEBP25AfJYAAAAASUVORK5CYII="
)
_THINKING = ("<think>", "</think>")


class Completion(NamedTuple):
    """`prompt` holds the ids that the model read."""

    prompt: list[int]
    text: str
    ids: list[int]
    logprobs: list[float]
    finish_reason: str | None
    usage: Usage


async def takes_images(endpoint: Endpoint, model: str) -> bool:
    """The server is asked to tokenise one, which costs no completion."""
    message = {"role": "user", "content": [_image_part(_WHITE_SQUARE)]}
    try:
        await endpoint.request("../tokenize", {"model": model, "messages": [message]}, retries=0)
    except ModelError:
        return False
    return True


async def conversation(history: History, prompts: PromptBuilder) -> list[Json]:
    system = {"role": "system", "content": text_form.system_prompt(history)}
    messages = [system, await user_message(history.task_parts(sees_images=True), prompts)]
    for step in history.steps:
        said = await prompts.defused(text_form.turn_text(step.turn), kept=_THINKING)
        messages.append({"role": "assistant", "content": said or "(nothing)"})
        messages.append(await user_message(text_form.replies_parts(step, sees_images=True), prompts))
    return messages


async def user_message(parts: Sequence[str | Image], prompts: PromptBuilder) -> Json:
    content = [
        {"type": "text", "text": await prompts.defused(part)} if isinstance(part, str) else _image_part(data_url(part))
        for part in parts
    ]
    return {"role": "user", "content": content}


async def chat(
    endpoint: Endpoint, model: str, messages: list[Json], limit: int, pattern: str | None, sampling: Json
) -> Completion:
    body = {
        "model": model,
        "messages": messages,
        "max_tokens": limit,
        "logprobs": True,
        "return_token_ids": True,
        **({"structured_outputs": {"regex": pattern}} if pattern else {}),
        **endpoint.config.extra,
        **sampling,
    }
    answer = await endpoint.request("chat/completions", body)
    try:
        choice = answer["choices"][0]
        # A reasoning parser takes the tag out, and actions are only looked for after it.
        text = _THINKING[1].join(filter(None, map(choice["message"].get, ("reasoning", "content"))))
        logprobs = [float(token["logprob"]) for token in choice["logprobs"]["content"]]
        prompt, ids = list(answer["prompt_token_ids"]), list(choice["token_ids"])
        return Completion(prompt, text, ids, logprobs, choice["finish_reason"], token_usage(answer, prompt, ids))
    except (LookupError, TypeError, ValueError):
        raise ModelError("The server returned no token ids. Upgrade vLLM, or pass --api chat.") from None


def _image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}
