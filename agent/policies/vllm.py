"""vLLM, token in and token out. The server's own tokenizer is used, so none is needed here.

A prompt of ids cannot carry an image, so while the history holds one, turns go by the chat route.
"""

from typing import Any, Self

from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form, vllm_chat
from ctxagent.agent.policies.base import priced, sampling_fields
from ctxagent.agent.policies.endpoint import Endpoint, Rejected
from ctxagent.agent.policies.served import Served
from ctxagent.agent.policies.token_prompt import (
    DEFAULT_REPLY_TOKENS,
    Messages,
    Prompt,
    PromptBuilder,
    reply_room,
    shared_length,
)
from ctxagent.agent.policies.usage import token_usage
from ctxagent.agent.policies.vllm_chat import Completion
from ctxagent.store.errors import ModelError
from ctxagent.store.trajectory import Turn

_CHAT_ONLY = ("chat_template_kwargs", "mm_processor_kwargs")
_TOO_MANY_IMAGES = "image(s) may be provided"  # Past the server's --limit-mm-per-prompt.


class VllmPolicy:
    kind = "vllm"

    def __init__(self, endpoint: Endpoint, served: Served, prompts: PromptBuilder, sees_images: bool) -> None:
        self._endpoint = endpoint
        self._prompts = prompts
        self.model = served.name
        self.window = served.window
        self.prices = served.prices
        self.sees_images = sees_images

    @classmethod
    async def create(cls, endpoint: Endpoint, served: Served) -> Self:
        """Raises Rejected if the server does not expose its tokenizer. `--api vllm` keeps to token ids."""
        prompts = await PromptBuilder.create(ServerTokenizer(endpoint, served.name))
        sees_images = endpoint.config.api == "auto" and await vllm_chat.takes_images(endpoint, served.name)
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
        config, messages = self._endpoint.config, await vllm_chat.conversation(history, self._prompts)
        limit, pattern = config.max_reply_tokens or DEFAULT_REPLY_TOKENS, text_form.turn_grammar(history, True)
        sampling = sampling_fields(config, history)
        answer = await vllm_chat.chat(self._endpoint, self.model, messages, limit, pattern, sampling)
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
