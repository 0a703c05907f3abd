"""A message with its images loaded, and as the chat APIs take it."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from ctxagent.agent.policies.base import WindowExceeded
from ctxagent.common.errors import ModelError
from ctxagent.common.text import encodable, redact
from ctxagent.evals.probe.items import estimated_tokens
from ctxagent.evals.probe.question import LETTERS, Letter, Message, ask, letter_tokens, parts_of
from ctxagent.evals.probe.replies import answer_from_logits, chosen_letter
from ctxagent.models.anthropic import DEFAULT_REPLY_TOKENS
from ctxagent.models.endpoint import Endpoint, Rejected
from ctxagent.models.listing import ServedModel
from ctxagent.models.prompts import PromptBuilder
from ctxagent.models.usage import reported_anthropic_usage, reported_usage
from ctxagent.models.vllm import ServerTokenizer
from ctxagent.store.images import data_url, load_image, read_image_bytes
from ctxagent.store.pair import Pair
from ctxagent.store.probe import Answer, Method
from ctxagent.store.trajectory import Image

Content = str | list[dict[str, Any]]


def loaded_parts(message: Message) -> list[str | Image]:
    return [
        load_image(read_image_bytes(part), str(part)) if isinstance(part, Path) else part for part in parts_of(message)
    ]


def chat_content(message: Message) -> Content:
    return _content(message, lambda image: {"type": "image_url", "image_url": {"url": data_url(image)}})


def anthropic_content(message: Message) -> Content:
    def block(image: Image) -> dict[str, Any]:
        return {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.base64}}

    return _content(message, block)


def _content(message: Message, block: Callable[[Image], dict[str, Any]]) -> Content:
    if isinstance(message, str):
        return message
    # Anthropic refuses a block of blank text.
    parts = [part for part in loaded_parts(message) if not isinstance(part, str) or part.strip()]
    return [{"type": "text", "text": part} if isinstance(part, str) else block(part) for part in parts]


Json = dict[str, Any]

_MOST_TOP_LOGPROBS = 20
_UNKNOWN_LOGPROB = -9999  # What OpenAI and vLLM give in place of minus infinity.
_REPLY_KEPT = 400
_ABOUT_IMAGES = re.compile(r"image|vision|multi-?modal", re.IGNORECASE)
_TRIAL = Pair(query="What is x?", answer="1", supporting="x = 1", near_miss="x = 2")


class VllmReader:
    method: Method = "logits"

    def __init__(
        self, endpoint: Endpoint, served: ServedModel, prompts: PromptBuilder, letters: dict[Letter, list[int]]
    ) -> None:
        self._endpoint = endpoint
        self._served = served
        self._prompts = prompts
        self._letters = letters
        self._options = {
            "max_tokens": 1,
            "temperature": 0,
            "logprob_token_ids": [*letters["A"], *letters["B"]],
            "return_tokens_as_token_ids": True,
        }

    @classmethod
    async def create(cls, endpoint: Endpoint, served: ServedModel) -> Self:
        """Raises Rejected if the server does not expose its tokenizer."""
        tokenizer = ServerTokenizer(endpoint, served.name)
        return cls(endpoint, served, await PromptBuilder.create(tokenizer), await letter_tokens(tokenizer))

    async def answer(self, question: Message) -> Answer:
        read = self._by_ids(question) if isinstance(question, str) else self._by_chat(question)
        try:
            top, prompt_tokens = await read
            a, b = (max(float(top[f"token_id:{token}"]) for token in self._letters[letter]) for letter in LETTERS)
        except (LookupError, TypeError, ValueError):
            raise ModelError("The server ignored `logprob_token_ids`. Upgrade vLLM, or pass --api chat.") from None
        return answer_from_logits(a, b, prompt_tokens)

    async def _by_ids(self, question: str) -> tuple[Json, int]:
        ids = await self._prompts.single(question)
        if self._served.window and len(ids) >= self._served.window:
            raise WindowExceeded
        body = {"model": self._served.name, "prompt": ids, "logprobs": 0, **self._options}
        reply = await self._endpoint.request("completions", body)
        return reply["choices"][0]["logprobs"]["top_logprobs"][0], len(ids)

    async def _by_chat(self, question: Message) -> tuple[Json, int]:
        """A prompt of token ids cannot carry an image."""
        parts = [await self._prompts.defused(part) if isinstance(part, str) else part for part in question]
        options = {"logprobs": True, **self._options}
        reply = await _send(self._endpoint, self._served, "chat/completions", tuple(parts), options)
        top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return {entry["token"]: entry["logprob"] for entry in top}, reported_usage(reply).prompt_tokens


class ChatLogitsReader:
    method: Method = "logits"

    def __init__(self, endpoint: Endpoint, served: ServedModel) -> None:
        self._endpoint = endpoint
        self._served = served

    async def works(self) -> bool:
        """Settled once, on a trial question, so that one score is never a blend of two methods."""
        try:
            return (await self.answer(ask(_TRIAL, "A").message)).choice != "unparsed"
        except Rejected:  # If that was for another reason, the first real question says so.
            return False

    async def answer(self, question: Message) -> Answer:
        options = {"logprobs": True, "top_logprobs": _MOST_TOP_LOGPROBS, _limit_name(self._endpoint): 1}
        reply = await _send(self._endpoint, self._served, "chat/completions", question, options)
        with _readable(self._endpoint):
            positions = (reply["choices"][0].get("logprobs") or {}).get("content") or [{}]
            top = [entry for entry in positions[0].get("top_logprobs") or [] if entry["logprob"] > _UNKNOWN_LOGPROB]
            a, b = (
                max((entry["logprob"] for entry in top if entry["token"] in (letter, f" {letter}")), default=None)
                for letter in LETTERS
            )
            return answer_from_logits(a, b, reported_usage(reply).prompt_tokens or None)


class GeneratingReader:
    method: Method = "generate"

    def __init__(self, endpoint: Endpoint, served: ServedModel) -> None:
        self._endpoint = endpoint
        self._served = served

    async def answer(self, question: Message) -> Answer:
        config = self._endpoint.config
        options = config.model_dump(include={"temperature", "top_p", "seed"}, exclude_none=True)
        if config.max_reply_tokens:
            options[_limit_name(self._endpoint)] = config.max_reply_tokens
        reply = await _send(self._endpoint, self._served, "chat/completions", question, options)
        with _readable(self._endpoint):
            choice = reply["choices"][0]
            cut_short = choice.get("finish_reason") == "length"
            return _written(
                self._endpoint, choice["message"].get("content"), cut_short, reported_usage(reply).prompt_tokens
            )


class AnthropicReader:
    method: Method = "generate"

    def __init__(self, endpoint: Endpoint, served: ServedModel) -> None:
        self._endpoint = endpoint
        self._served = served

    async def answer(self, question: Message) -> Answer:
        config = self._endpoint.config
        options = config.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        options["max_tokens"] = config.max_reply_tokens or DEFAULT_REPLY_TOKENS
        reply = await _send(self._endpoint, self._served, "messages", question, options)
        if reply.get("stop_reason") == "model_context_window_exceeded":
            raise WindowExceeded
        with _readable(self._endpoint):
            cut_short = reply.get("stop_reason") == "max_tokens"
            return _written(self._endpoint, reply["content"], cut_short, reported_anthropic_usage(reply).prompt_tokens)


async def _send(endpoint: Endpoint, served: ServedModel, route: str, question: Message, options: Json) -> Json:
    # Some servers cut a long prompt in silence, so a window that the user has set is kept here.
    if endpoint.config.window and estimated_tokens(question) >= endpoint.config.window:
        raise WindowExceeded
    content = anthropic_content(question) if route == "messages" else chat_content(question)
    body = {"model": served.name, "messages": [{"role": "user", "content": content}], **options}
    try:
        return await endpoint.request(route, body | endpoint.config.extra)
    except Rejected as error:
        if not isinstance(question, str) and _ABOUT_IMAGES.search(error.said):
            raise ModelError(f"{error} Image pairs need a model that takes two images in one message.") from None
        raise served.unknown_model(endpoint.name) if error.status == 404 else error from None


def _written(endpoint: Endpoint, content: str | list[Json] | None, cut_short: bool, prompt_tokens: int) -> Answer:
    text = content if isinstance(content, str) else "".join(p["text"] for p in content or [] if p["type"] == "text")
    return Answer(
        choice=chosen_letter(text, cut_short=cut_short),
        method="generate",
        prompt_tokens=prompt_tokens or None,
        reply=redact(encodable(text), endpoint.config.secrets)[-_REPLY_KEPT:],
    )


def _limit_name(endpoint: Endpoint) -> str:
    is_openai = endpoint.url.host.endswith(("api.openai.com", ".openai.azure.com"))
    return "max_completion_tokens" if is_openai else "max_tokens"


@contextlib.contextmanager
def _readable(endpoint: Endpoint) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError):
        raise ModelError(f"{endpoint.name} did not answer with a completion. Check the URL and --api.") from None
