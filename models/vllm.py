"""vLLM's chat route, for prompts with images. A server started without options takes them by no other route."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form
from ctxagent.agent.policies.base import priced, sampling_fields
from ctxagent.common.errors import ModelError
from ctxagent.models.endpoint import Endpoint, Rejected
from ctxagent.models.listing import ServedModel
from ctxagent.models.prompts import (
    DEFAULT_REPLY_TOKENS,
    Messages,
    Prompt,
    PromptBuilder,
    reply_room,
    shared_length,
)
from ctxagent.models.tokens import Sample, Sampling
from ctxagent.models.usage import token_usage
from ctxagent.store.images import data_url
from ctxagent.store.trajectory import Image, Turn, Usage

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


# vLLM, token in and token out. The server's own tokenizer is used, so none is needed here.
#
# A prompt of ids cannot carry an image, so while the history holds one, turns go by the chat route.


_CHAT_ONLY = ("chat_template_kwargs", "mm_processor_kwargs")
_TOO_MANY_IMAGES = "image(s) may be provided"  # Past the server's --limit-mm-per-prompt.


class VllmPolicy:
    kind = "vllm"

    def __init__(self, endpoint: Endpoint, served: ServedModel, prompts: PromptBuilder, sees_images: bool) -> None:
        self._endpoint = endpoint
        self._prompts = prompts
        self.model = served.name
        self.window = served.window
        self.prices = served.prices
        self.sees_images = sees_images

    @classmethod
    async def create(cls, endpoint: Endpoint, served: ServedModel) -> Self:
        """Raises Rejected if the server does not expose its tokenizer. `--api vllm` keeps to token ids."""
        prompts = await PromptBuilder.create(ServerTokenizer(endpoint, served.name))
        sees_images = endpoint.config.api == "auto" and await takes_images(endpoint, served.name)
        return cls(endpoint, served, prompts, sees_images)

    async def act(self, history: History) -> Turn:
        if self.sees_images and history.has_images:
            try:
                return await self._act_on_images(history)
            except Rejected as error:
                if _TOO_MANY_IMAGES not in error.said:
                    raise
                self.sees_images = False
        config = self._endpoint.config
        prompt = await self._prompts.build(history)
        limit, pattern = reply_room(prompt, self.window, config.max_reply_tokens), text_form.turn_grammar(history)
        sampling = sampling_fields(config, history)
        return self._turn(prompt, await complete(self._endpoint, self.model, prompt.ids, limit, pattern, sampling))

    async def _act_on_images(self, history: History) -> Turn:
        """The server renders the prompt, and says which ids it read."""
        config, messages = self._endpoint.config, await conversation(history, self._prompts)
        limit, pattern = config.max_reply_tokens or DEFAULT_REPLY_TOKENS, text_form.turn_grammar(history, True)
        sampling = sampling_fields(config, history)
        answer = await chat(self._endpoint, self.model, messages, limit, pattern, sampling)
        last: list[int] = []
        for tokens in (step.turn.tokens for step in history.steps):
            last = last[: tokens.offset] + tokens.context + tokens.sampled if tokens else []
        return self._turn(Prompt(answer.prompt, shared_length(last, answer.prompt)), answer)

    def _turn(self, prompt: Prompt, answer: Completion) -> Turn:
        return Turn(
            text=answer.text,
            calls=text_form.parse_calls(answer.text),
            form="text",
            tokens=prompt.with_sample(answer.ids, answer.logprobs),
            cut_short=answer.finish_reason == "length",
            usage=priced(answer.usage, self.prices),
        )


async def complete(
    endpoint: Endpoint, model: str, prompt: list[int], limit: int, pattern: str | None, sampling: dict[str, Any]
) -> Completion:
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": limit,
        "logprobs": 0,
        "return_token_ids": True,
        **({"structured_outputs": {"regex": pattern}} if pattern else {}),
        **sampling,
        **{name: value for name, value in endpoint.config.extra.items() if name not in _CHAT_ONLY},
    }
    answer = await endpoint.request("completions", body)
    try:
        choice = answer["choices"][0]
        ids, logprobs = list(choice["token_ids"]), list(map(float, choice["logprobs"]["token_logprobs"]))
        return Completion(
            prompt, choice["text"], ids, logprobs, choice["finish_reason"], token_usage(answer, prompt, ids)
        )
    except (LookupError, TypeError, ValueError):
        raise ModelError("The server returned no token ids. Upgrade vLLM, or pass --api chat.") from None


class ServerTokenizer:
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model

    async def encode(self, text: str) -> list[tuple[int, str]]:
        answer = await self._ask("tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
        return list(zip(answer["tokens"], answer["token_strs"], strict=True))

    async def render(self, messages: Messages) -> str | None:
        options = self._endpoint.config.extra.get("chat_template_kwargs")
        try:
            answer = await self._ask("tokenize", messages=messages, chat_template_kwargs=options)
        except Rejected as error:
            if error.status != 400:
                raise
            return None
        return str((await self._ask("detokenize", tokens=answer["tokens"]))["prompt"])

    async def _ask(self, route: str, **body: Any) -> dict[str, Any]:
        return await self._endpoint.request(f"../{route}", {"model": self._model, **body})


if TYPE_CHECKING:
    from ctxagent.models.local.image_tokens import ImageTokens


class VllmModel:
    def __init__(self, endpoint: Endpoint, model: str, tokens: "ImageTokens | None" = None) -> None:
        self._endpoint = endpoint
        self._model = model
        self._tokens = tokens

    async def sample(self, prompt: list[int], sampling: Sampling, images: Sequence[Image] = ()) -> Sample:
        fields = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": sampling.seed}
        if images and self._tokens:
            return await self._generate(prompt, sampling, fields, images, self._tokens)
        answer = await complete(self._endpoint, self._model, prompt, sampling.limit, sampling.pattern, fields)
        return Sample(answer.ids, answer.logprobs)

    async def _generate(
        self,
        prompt: list[int],
        sampling: Sampling,
        fields: dict[str, Any],
        images: Sequence[Image],
        tokens: "ImageTokens",
    ) -> Sample:
        """The one route that takes token ids and images together."""
        limits = {"max_tokens": sampling.limit, "logprobs": 0, "logit_bias": tokens.never_sampled}
        grammar = {"structured_outputs": {"regex": sampling.pattern}} if sampling.pattern else {}
        body = {
            "model": self._model,
            "token_ids": tokens.collapsed(prompt, images),
            "content_parts": [{"type": "image_url", "url": data_url(image)} for image in images],
            "sampling_params": fields | limits | grammar,
            "return_token_ids": True,
        }
        try:
            answer = await self._endpoint.request("../inference/v1/generate", body)
            read, choice = answer["prompt_token_ids"], answer["choices"][0]
            sample = Sample(choice["token_ids"], [token["logprob"] for token in choice["logprobs"]["content"]])
        except Rejected as error:
            if error.status != 404 or self._model in error.said:
                raise
            raise ModelError(
                f"{self._endpoint.name} cannot take images with token ids. Start vLLM with --enable-scale-out."
            ) from None
        except (LookupError, TypeError):
            raise ModelError("The server returned no token ids. Upgrade vLLM.") from None
        tokens.check_read(read, prompt)
        return sample
