"""The token back end for a vLLM server. The server's own tokenizer is used, so none is needed here.

A prompt of ids cannot carry an image on vLLM's `/completions`. Training has the model's image processor, and sends
both to `/inference/v1/generate`. Everyone else sends messages by the chat route, which a server has without options.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from ctxagent.common.errors import ModelError
from ctxagent.common.events import Notify
from ctxagent.models.chat import (
    NO_IMAGES,
    AssistantMessage,
    ChatMessage,
    ChatTool,
    Content,
    UserMessage,
    given,
    has_images,
    without_blanks,
)
from ctxagent.models.endpoint import MALFORMED, Endpoint
from ctxagent.models.errors import ImagesRejected, Rejected
from ctxagent.models.listing import ServedModel
from ctxagent.models.openai_chat import OpenAIChat, content_parts
from ctxagent.models.prompts import Prompt, TemplateMessages, parts_of, shared_length
from ctxagent.models.streams import Json, assemble_choices
from ctxagent.models.tokens import NextToken, Sampling, TokenCompletion, TokenModel
from ctxagent.models.tool_calls import CALL_END, CALL_START, THINKING_END, THINKING_START, call_body
from ctxagent.models.usage import priced, reported_usage, token_usage
from ctxagent.store.config import ModelConfig
from ctxagent.store.images import data_url
from ctxagent.store.trajectory import Image

if TYPE_CHECKING:
    from ctxagent.models.local.image_tokens import ImageTokens

_CHAT_ONLY = ("chat_template_kwargs", "mm_processor_kwargs")
_TOO_MANY_IMAGES = "image(s) may be provided"  # Past the server's --limit-mm-per-prompt.
# Some tokenizers count the tags of calls and thinking as special tokens.
_WITH_ALL_TAGS = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
_WHITE_SQUARE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQAAAABbAUdZAAAAEUlEQVR42mP8z8DAwMQwaAkAswEBP25AfJYAAAAASUVORK5CYII="
)


class VllmModel(TokenModel):
    """`image_tokens` is needed only to `complete` a prompt that holds images."""

    kind = "vllm"

    def __init__(self, endpoint: Endpoint, served: ServedModel, image_tokens: "ImageTokens | None" = None) -> None:
        config, tokenizer = endpoint.config, ServerTokenizer(endpoint, served.name)
        super().__init__(config, served.name, served.window, tokenizer, config.prices or served.prices)
        self._endpoint = endpoint
        self._tokenizer = tokenizer
        self._served = served
        self._image_tokens = image_tokens
        self._takes_images = None if config.api == "auto" else False

    def with_settings(self, config: ModelConfig, listener: Notify) -> Self:
        return type(self)(self._endpoint.with_settings(config, listener), self._served, self._image_tokens)

    async def complete(self, prompt: Prompt, sampling: Sampling) -> TokenCompletion:
        if prompt.images and self._image_tokens:
            return await self._complete_with_images(prompt, sampling, self._image_tokens)
        extra = {name: value for name, value in self.config.extra.items() if name not in _CHAT_ONLY}
        body = {"model": self.name, "prompt": prompt.ids, "logprobs": 0, "return_token_ids": True, **_WITH_ALL_TAGS}
        body |= (OpenAIChat.streaming if extra.get("stream", True) else {}) | _fields(sampling) | extra
        answer = await self._endpoint.request("completions", body, assemble=assemble_choices)
        with _expecting("returned no token ids"):
            choice = answer["choices"][0]
            return self._completion(answer, prompt, choice["text"], choice["logprobs"]["token_logprobs"])

    async def _complete_with_images(self, prompt: Prompt, sampling: Sampling, tokens: "ImageTokens") -> TokenCompletion:
        """This route gives no text, so the caller decodes the ids."""
        body = {
            "model": self.name,
            "token_ids": tokens.collapsed(prompt.ids, prompt.images),
            "content_parts": [{"type": "image_url", "url": data_url(image)} for image in prompt.images],
            "sampling_params": _fields(sampling) | {"logprobs": 0, "logit_bias": tokens.never_sampled},
            "return_token_ids": True,
        }
        try:
            answer = await self._endpoint.request("../inference/v1/generate", body)
        except Rejected as error:
            if error.status != 404 or self.name in error.said:
                raise
            raise ModelError(
                f"{self._endpoint.name} cannot take images with token ids. Start vLLM with --enable-scale-out."
            ) from None
        with _expecting("returned no token ids", cure="Upgrade vLLM."):
            tokens.check_read(answer["prompt_token_ids"], prompt.ids)
            return self._completion(answer, prompt, "", _chat_logprobs(answer))

    async def takes_images(self) -> bool:
        """Ask the server to tokenise an image, which costs no completion. `--api vllm` keeps to token ids."""
        if self._takes_images is None:
            message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": _WHITE_SQUARE}}]}
            try:
                await self._endpoint.request("../tokenize", {"model": self.name, "messages": [message]}, retries=0)
                self._takes_images = True
            except ModelError:
                self._takes_images = False
        return self._takes_images

    async def reply(
        self, system: str, messages: Sequence[ChatMessage], sampling: Sampling, tools: Sequence[ChatTool] = ()
    ) -> TokenCompletion:
        """Answer a conversation. If it holds an image, the server renders the prompt and says which ids it read."""
        if not has_images(messages):
            return await super().reply(system, messages, sampling, tools)
        written: list[Json] = [{"role": "system", "content": system}]
        last: list[int] = []  # The previous turn's prompt and sample.
        for message in messages:
            if isinstance(message, UserMessage):
                written += await self._heard(message)
            else:
                written.append({"role": "assistant", "content": await self._said(message, tools) or "(nothing)"})
                tokens = message.tokens
                last = last[: tokens.offset] + tokens.context + tokens.sampled if tokens else []
        body: Json = {"model": self.name, "messages": written, "logprobs": True, "return_token_ids": True}
        if tools:  # They are only to be shown. The server may have no parser for calls.
            body |= {"tools": [tool.as_function for tool in tools], "tool_choice": "none"}
        drawing = given(temperature=sampling.temperature, top_p=sampling.top_p, seed=sampling.seed)
        try:
            answer = await self._endpoint.request(
                "chat/completions", body | _fields(sampling) | self.config.extra | drawing
            )
        except Rejected as error:
            if _TOO_MANY_IMAGES in error.said:
                raise ImagesRejected(str(error), error.status, error.said) from None
            raise
        with _expecting("returned no token ids"):
            read, choice = list(answer["prompt_token_ids"]), answer["choices"][0]
            # The server's parsers take tags and calls out of its text, so the ids are decoded instead.
            ids = choice["token_ids"][: None if choice.get("finish_reason") == "length" else -1]
            thinking = (await self.prompts()).thinking
            text = (THINKING_START if thinking and thinking.is_open else "") + await self._tokenizer.decode(ids)
            return self._completion(answer, Prompt(read, shared_length(last, read)), text, _chat_logprobs(answer))

    async def _said(self, message: AssistantMessage, tools: Sequence[ChatTool]) -> str:
        """Write an earlier answer as the text that it was sampled as."""
        prompts, native = await self.prompts(), await self.tool_prompts(tools) if tools else None
        thinking = await prompts.defused(message.thinking)
        text = f"{THINKING_START}\n{thinking}\n{THINKING_END}\n\n" if thinking else ""
        bodies = [await prompts.defused(call_body(call, native.form)) for call in message.calls or () if native]
        parts = [await prompts.defused(message.text), *(f"{CALL_START}{body}{CALL_END}" for body in bodies)]
        return text + "\n".join(filter(None, parts))

    async def _heard(self, message: UserMessage) -> list[Json]:
        """A tool's message takes no image, so the images follow in a user's."""
        prompts = await self.prompts()
        results = [
            {"role": "tool", "tool_call_id": result.call_id, "content": await prompts.defused(result.text)}
            for result in message.results
        ]
        parts = [*parts_of(message), *(result.image.image for result in message.results if result.image)]
        return [*results, await self._user_message(parts)] if parts else results

    async def next_token(self, content: Content, candidates: list[int]) -> NextToken:
        body = {
            "model": self.name,
            "max_tokens": 1,
            "temperature": 0,
            "logprob_token_ids": candidates,
            "return_tokens_as_token_ids": True,
        }
        with _expecting("ignored `logprob_token_ids`"):
            if isinstance(content, str):
                ids = await self._single(content)
                answer = await self._endpoint.request("completions", body | {"prompt": ids, "logprobs": 0})
                top, prompt_tokens = answer["choices"][0]["logprobs"]["top_logprobs"][0], len(ids)
            else:
                answer = await self._ask_about_images(content, body | {"logprobs": True})
                entries = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
                top = {entry["token"]: entry["logprob"] for entry in entries}
                prompt_tokens = reported_usage(answer).prompt_tokens
            return NextToken({token: float(top[f"token_id:{token}"]) for token in candidates}, prompt_tokens)

    async def classify(self, ids: list[int]) -> float:
        """Score ids with a scalar model. With the activation, the sigmoid would round large scores to a tie."""
        body = {"model": self.name, "input": ids, "use_activation": False}
        try:
            (value,) = (await self._endpoint.request("../classify", body))["data"][0]["probs"]
            return float(value)
        except Rejected as error:
            if error.status not in (404, 501):
                raise
        except MALFORMED:
            pass
        raise ModelError(
            f"{self._endpoint.name} does not serve {self.name} as a scalar model with one output. "
            "Start it with `vllm serve MODEL --runner pooling`, or choose another `judge.mode`."
        )

    async def _ask_about_images(self, parts: Sequence[str | Image], body: Json) -> Json:
        messages = [await self._user_message(without_blanks(parts))]
        try:
            return await self._endpoint.request("chat/completions", body | {"messages": messages} | self.config.extra)
        except Rejected as error:
            if NO_IMAGES.search(error.said):
                raise ImagesRejected(str(error), error.status, error.said) from None
            raise

    async def _user_message(self, parts: Sequence[str | Image]) -> Json:
        prompts = await self.prompts()
        defused = [await prompts.defused(part) if isinstance(part, str) else part for part in parts]
        return {"role": "user", "content": content_parts(defused)}

    def _completion(self, answer: Json, prompt: Prompt, text: str, logprobs: list[float]) -> TokenCompletion:
        choice = answer["choices"][0]
        ids, cut_short = list(choice["token_ids"]), choice.get("finish_reason") == "length"
        usage = priced(token_usage(answer, prompt.ids, ids), self.prices)
        return TokenCompletion(prompt, ids, list(map(float, logprobs)), text, cut_short, usage)


class ServerTokenizer:
    """The tokenizer of a vLLM server. It raises Rejected if a gateway hides its routes."""

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model

    async def encode(self, text: str) -> list[tuple[int, str]]:
        answer = await self._ask("tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
        return list(zip(answer["tokens"], answer["token_strs"], strict=True))

    async def render(self, messages: TemplateMessages, tools: Sequence[ChatTool] = (), **options: Any) -> str | None:
        options = self._endpoint.config.extra.get("chat_template_kwargs", {}) | options
        fields = given(tools=[tool.as_function for tool in tools] or None, chat_template_kwargs=options or None)
        try:
            answer = await self._ask("tokenize", messages=list(map(_for_the_api, messages)), **fields)
        except Rejected as error:
            if error.status != 400:
                raise
            return None
        return await self.decode(answer["tokens"])

    async def decode(self, ids: list[int]) -> str:
        return str((await self._ask("detokenize", tokens=ids))["prompt"])

    async def _ask(self, route: str, **body: Any) -> Json:
        return await self._endpoint.request(f"../{route}", {"model": self._model, **body})


def _for_the_api(message: Json) -> Json:
    """A template takes a call's arguments as a table, and the API takes them as text."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | given(tool_calls=calls or None)


def _fields(sampling: Sampling) -> Json:
    return given(
        max_tokens=sampling.limit,
        structured_outputs={"regex": sampling.pattern} if sampling.pattern else None,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        seed=sampling.seed,
        stop_token_ids=None if sampling.stop is None else [sampling.stop],
    )


def _chat_logprobs(answer: Json) -> list[float]:
    return [token["logprob"] for token in answer["choices"][0]["logprobs"]["content"]]


@contextlib.contextmanager
def _expecting(fault: str, cure: str = "Upgrade vLLM, or pass --api chat.") -> Iterator[None]:
    """Explain an answer that lacks a field, which older releases of vLLM do not send."""
    try:
        yield
    except MALFORMED:
        raise ModelError(f"The server {fault}. {cure}") from None
