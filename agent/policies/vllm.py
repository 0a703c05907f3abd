"""vLLM, token in and token out. The server's own tokenizer is used, so none is needed here."""

from typing import Any, Self

from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form
from ctxagent.agent.policies.base import priced, sampling_fields
from ctxagent.agent.policies.chat import read_usage
from ctxagent.agent.policies.endpoint import Endpoint, Rejected
from ctxagent.agent.policies.served import Served
from ctxagent.agent.policies.token_prompt import Messages, PromptBuilder, reply_room
from ctxagent.store.errors import ModelError
from ctxagent.store.trajectory import Record, Turn, Usage


class VllmPolicy:
    kind = "vllm"
    sees_images = False  # A prompt of token ids cannot carry one.

    def __init__(self, endpoint: Endpoint, served: Served, prompts: PromptBuilder) -> None:
        self._endpoint = endpoint
        self._prompts = prompts
        self.model = served.name
        self.window = served.window
        self.prices = served.prices

    @classmethod
    async def create(cls, endpoint: Endpoint, served: Served) -> Self:
        """Raises Rejected if the server does not expose its tokenizer."""
        return cls(endpoint, served, await PromptBuilder.create(ServerTokenizer(endpoint, served.name)))

    async def act(self, history: History) -> Turn:
        config = self._endpoint.config
        prompt = await self._prompts.build(history)
        limit, pattern = reply_room(prompt, self.window, config.max_reply_tokens), text_form.turn_grammar(history)
        answer = await complete(
            self._endpoint, self.model, prompt.ids, limit, pattern, sampling_fields(config, history)
        )
        return Turn(
            text=answer.text,
            calls=text_form.parse_calls(answer.text),
            form="text",
            tokens=prompt.with_sample(answer.ids, answer.logprobs),
            cut_short=answer.finish_reason == "length",
            usage=priced(answer.usage, self.prices),
        )


class Completion(Record):
    text: str
    ids: list[int]
    logprobs: list[float]
    finish_reason: str | None
    usage: Usage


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
        **{name: value for name, value in endpoint.config.extra.items() if name != "chat_template_kwargs"},
    }
    answer = await endpoint.request("completions", body)
    try:
        choice = answer["choices"][0]
        return Completion(
            text=choice["text"],
            ids=choice["token_ids"],
            logprobs=choice["logprobs"]["token_logprobs"],
            finish_reason=choice["finish_reason"],
            usage=read_usage(answer),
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
