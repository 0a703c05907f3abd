"""Letter logits of a model in this process."""

import asyncio
from typing import Any, Self

import torch

from ctxagent.agent.policies.base import WindowExceeded
from ctxagent.common.errors import ModelError
from ctxagent.evals.probe.question import LETTERS, Letter, Message, letter_tokens
from ctxagent.evals.probe.readers import loaded_parts
from ctxagent.evals.probe.replies import answer_from_logits
from ctxagent.models.local.decoding import CachedSequence, Feed, decoder_for
from ctxagent.models.local.loading import frozen_dtype, load_model, load_vision
from ctxagent.models.local.vision import Vision
from ctxagent.models.prompts import PromptBuilder
from ctxagent.models.tokens import LocalTokenizer
from ctxagent.store.config import ModelConfig
from ctxagent.store.probe import Answer, Method

_TOKENS_AT_ONCE = 512  # A long prompt takes minutes on a CPU, and Ctrl-C is only noticed between its parts.


class LocalReader:
    """Answers one question at a time."""

    method: Method = "logits"

    def __init__(
        self,
        model: Any,
        prompts: PromptBuilder,
        letters: dict[Letter, list[int]],
        window: int | None,
        vision: Vision | None,
    ) -> None:
        self._decoder = decoder_for(model.to("cuda") if torch.cuda.is_available() else model)
        self._prompts = prompts
        self._letters = letters
        self._vision = vision
        self._window = window or getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._last: list[CachedSequence] = []

    @classmethod
    async def create(cls, config: ModelConfig) -> Self:
        model, loaded = load_model(config.name or "", frozen_dtype())
        vision = load_vision(config.name or "", model, loaded, config)
        tokenizer = LocalTokenizer(loaded, config.extra["chat_template_kwargs"])
        prompts = await PromptBuilder.create(tokenizer, vision.tokens.ids if vision else None)
        return cls(model, prompts, await letter_tokens(tokenizer), config.window, vision)

    async def answer(self, question: Message) -> Answer:
        parts = loaded_parts(question)
        ids = await self._prompts.single(question if isinstance(question, str) else parts)
        if self._window and len(ids) >= self._window:
            raise WindowExceeded
        images = [part for part in parts if not isinstance(part, str)]
        sight = self._vision.sight(ids, images) if self._vision else None
        ids = sight.keys if sight else ids
        # The two orders of a pair begin alike, and that part is read once.
        sequence = self._decoder.branch(ids, self._last, [])
        self._last = [sequence]
        while unread := ids[len(sequence.ids) :]:
            logits = await asyncio.to_thread(self._read, Feed(sequence, unread[:_TOKENS_AT_ONCE], 1, sight))
        a, b = (float(logits[self._letters[letter]].max()) for letter in LETTERS)
        return answer_from_logits(a, b, len(ids))

    @torch.inference_mode()
    def _read(self, feed: Feed) -> torch.Tensor:
        try:
            return self._decoder.extend([feed])[0][0]
        except torch.OutOfMemoryError:
            raise ModelError(
                f"A question of over {len(feed.sequence.ids)} tokens does not fit in memory. "
                "Serve the model with vLLM, or leave such questions out with `--set model.window=N`."
            ) from None
