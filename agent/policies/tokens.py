"""The policy for a model that is asked in token ids. Its turns record the ids, so they can be trained on."""

import zlib
from typing import Any, Self

from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form, tool_form
from ctxagent.agent.policies.base import sampling_options
from ctxagent.common.errors import InputError
from ctxagent.models.errors import ImagesRejected
from ctxagent.models.tokens import DEFAULT_REPLY_TOKENS, Sampling, TokenCompletion, TokenModel
from ctxagent.models.tool_calls import split_thinking
from ctxagent.store.trajectory import Turn

NO_TOOL_FORM = "has no chat template with tool calls in a known form. Use the text form, with --set model.actions=text."


class TokenPolicy:
    """Actions go as the model's own tool calls if it has them. Else they go as text, which a grammar keeps it to."""

    def __init__(self, backend: TokenModel, sees_images: bool) -> None:
        self.backend = backend
        self.kind = backend.kind
        self.model = backend.name
        self.window = backend.window
        self.prices = backend.prices
        self.sees_images = sees_images

    @classmethod
    async def create(cls, backend: TokenModel) -> Self:
        await backend.prompts()  # A model without a chat template is refused before the run starts.
        if backend.config.actions == "tools" and not await backend.has_tool_calls():
            raise InputError(f"{backend.name} {NO_TOOL_FORM}")
        return cls(backend, await backend.takes_images())

    async def act(self, history: History) -> Turn:
        try:
            return await (self._call_tools if await self._uses_tools(history) else self._write_action)(history)
        except ImagesRejected:
            self.sees_images = False
            return await self.act(history)

    async def _uses_tools(self, history: History) -> bool:
        """Left to itself, a run keeps the form that it began in, and a bare prompt means a policy of the text form."""
        actions = self.backend.config.actions
        began_as_text = any(step.turn.form == "text" and step.turn.tokens for step in history.steps)
        if actions == "text" or (actions == "auto" and (began_as_text or not history.examples)):
            return False
        return await self.backend.tool_prompts(tool_form.chat_tools(history.tools)) is not None

    async def _call_tools(self, history: History) -> Turn:
        messages, tools = tool_form.conversation(history, self.sees_images), tool_form.chat_tools(history.tools)
        completion = await self.backend.reply(history.system, messages, self._sampling(history), tools)
        thinking, answer = split_thinking(completion.text)
        prose, calls = tool_form.read_calls(answer)
        native = {"content": answer} | ({"reasoning_content": thinking} if thinking else {})
        return _turn(completion, text=prose, calls=tool_form.with_ids(calls, history), native=native)

    async def _write_action(self, history: History) -> Turn:
        sampling = self._sampling(history)._replace(pattern=text_form.turn_grammar(history, self.sees_images))
        completion = await self.backend.reply(*text_form.conversation(history, self.sees_images), sampling)
        calls = [] if text_form.is_still_thinking(completion.text) else text_form.parse_calls(completion.text)
        return _turn(completion, text=completion.text, calls=calls, form="text")

    def _sampling(self, history: History) -> Sampling:
        config = self.backend.config
        options = sampling_options(config, history)
        return Sampling(
            limit=options.max_tokens or DEFAULT_REPLY_TOKENS,
            temperature=options.temperature,
            top_p=options.top_p,
            seed=_turn_seed(config.seed, history) if config.seed is not None and self.kind == "local" else options.seed,
        )


def _turn(completion: TokenCompletion, **fields: Any) -> Turn:
    tokens = completion.prompt.with_sample(completion.ids, completion.logprobs)
    return Turn(tokens=tokens, cut_short=completion.cut_short, usage=completion.usage, **fields)


def _turn_seed(seed: int, history: History) -> int:
    """Give each turn its own stream, so that a seeded episode does not depend on what runs beside it."""
    return zlib.crc32(ascii((seed, history.draw, len(history.steps), history.task)).encode())
