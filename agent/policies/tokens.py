"""The policy for a model that is asked in token ids. Its turns record the ids, so they can be trained on."""

import zlib
from typing import Self

from ctxagent.agent.history import History
from ctxagent.agent.policies import text_form
from ctxagent.agent.policies.base import sampling_options
from ctxagent.models.errors import ImagesRejected
from ctxagent.models.tokens import DEFAULT_REPLY_TOKENS, Sampling, TokenModel
from ctxagent.store.trajectory import Turn


class TokenPolicy:
    """Actions go in the text form, and a grammar keeps the model to it."""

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
        return cls(backend, await backend.takes_images())

    async def act(self, history: History) -> Turn:
        system, messages = text_form.conversation(history, self.sees_images)
        try:
            completion = await self.backend.reply(system, messages, self._sampling(history))
        except ImagesRejected:
            self.sees_images = False
            return await self.act(history)
        return Turn(
            text=completion.text,
            calls=text_form.parse_calls(completion.text),
            form="text",
            tokens=completion.prompt.with_sample(completion.ids, completion.logprobs),
            cut_short=completion.cut_short,
            usage=completion.usage,
        )

    def _sampling(self, history: History) -> Sampling:
        config = self.backend.config
        options = sampling_options(config, history)
        return Sampling(
            limit=options.max_tokens or DEFAULT_REPLY_TOKENS,
            pattern=text_form.turn_grammar(history, self.sees_images),
            temperature=options.temperature,
            top_p=options.top_p,
            seed=_turn_seed(config.seed, history) if config.seed is not None and self.kind == "local" else options.seed,
        )


def _turn_seed(seed: int, history: History) -> int:
    """Give each turn its own stream, so that a seeded episode does not depend on what runs beside it."""
    return zlib.crc32(ascii((seed, history.draw, len(history.steps), history.task)).encode())
