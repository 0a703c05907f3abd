"""The token back end for a model in this process."""

import asyncio
from functools import cached_property
from typing import Any, Self

import torch

from ctxagent.common.errors import ModelError
from ctxagent.common.events import Notify
from ctxagent.models.chat import Content
from ctxagent.models.local.cpu_layers import speed_up
from ctxagent.models.local.decoding import CachedSequence, Decoder, Feed, decoder_for
from ctxagent.models.local.loading import frozen_dtype, load_model, load_vision
from ctxagent.models.local.sampler import Sampler
from ctxagent.models.local.vision import Vision
from ctxagent.models.prompts import LocalTokenizer, Prompt
from ctxagent.models.tokens import Engine, NextToken, Sampling, TokenCompletion, TokenModel
from ctxagent.store.config import ModelConfig
from ctxagent.store.trajectory import Image, Usage

DEFAULT_TEMPERATURE = 0.3
_TOKENS_AT_ONCE = 512  # A long prompt takes minutes on a CPU, and Ctrl-C is only noticed between its parts.


class LocalModel(TokenModel):
    """A transformers model and its tokenizer. Unless an `engine` is given, a `Sampler` samples from `weights`."""

    kind = "local"

    def __init__(
        self,
        config: ModelConfig,
        window: int | None,
        weights: Any,
        tokenizer: Any,
        vision: Vision | None = None,
        engine: Engine | None = None,
    ) -> None:
        plain = LocalTokenizer(tokenizer, config.extra.get("chat_template_kwargs", {}))
        image_ids = vision.tokens.ids if vision else None
        super().__init__(config, config.name or "", window, plain, image_ids=image_ids)
        self._weights = weights
        self._tokenizer = tokenizer
        self._vision = vision
        self._given_engine = engine
        self._last_scored: list[CachedSequence] = []

    @classmethod
    def load(cls, source: str, config: ModelConfig, *, use_gpu: bool = False) -> Self:
        """Load a model from the Hub or a folder. It stays on the CPU unless `use_gpu` is set and there is one."""
        weights, tokenizer = load_model(source, frozen_dtype() if use_gpu else None)
        vision = load_vision(source, weights, tokenizer, config)
        if use_gpu and torch.cuda.is_available():
            weights.to("cuda")
        speed_up(weights)
        window = config.window or getattr(weights.config.get_text_config(), "max_position_embeddings", None)
        return cls(config, window, weights, tokenizer, vision)

    def with_settings(self, config: ModelConfig, listener: Notify) -> Self:
        return type(self)(config, self.window, self._weights, self._tokenizer, self._vision, self._engine)

    async def complete(self, prompt: Prompt, sampling: Sampling) -> TokenCompletion:
        temperature = DEFAULT_TEMPERATURE if sampling.temperature is None else sampling.temperature
        sampling = sampling._replace(temperature=temperature, top_p=sampling.top_p or 1)
        ids, logprobs, reused = await self._engine.sample(prompt.ids, sampling, prompt.images)
        # Some tokenizers count the tags of calls and thinking as special tokens, so those are kept.
        text = str(self._tokenizer.decode(ids[:-1] if ids[-1:] == [self._tokenizer.eos_token_id] else ids))
        usage = Usage(prompt_tokens=len(prompt.ids), cached_tokens=reused, completion_tokens=len(ids))
        return TokenCompletion(prompt, ids, logprobs, text, len(ids) >= sampling.limit, usage)

    async def next_token(self, content: Content, candidates: list[int]) -> NextToken:
        """Score candidates by their logits. Nothing else may use the model meanwhile."""
        ids = await self._single(content)
        images = [] if isinstance(content, str) else [part for part in content if isinstance(part, Image)]
        sight = self._vision.sight(ids, images) if self._vision else None
        ids = sight.keys if sight else ids
        # What a message shares with the last one is read once. The two orders of a pair begin alike.
        sequence = self._decoder.branch(ids, self._last_scored, [])
        self._last_scored = [sequence]
        while unread := ids[len(sequence.ids) :]:
            logits = await asyncio.to_thread(self._read, Feed(sequence, unread[:_TOKENS_AT_ONCE], 1, sight))
        return NextToken(dict(zip(candidates, logits[candidates].tolist(), strict=True)), len(ids))

    @cached_property
    def _engine(self) -> Engine:
        """Make the sampler on first use, because that takes seconds and scoring does without it."""
        return self._given_engine or Sampler(self._weights, self._tokenizer, self._vision)

    @cached_property
    def _decoder(self) -> Decoder:
        return decoder_for(self._weights)

    @torch.inference_mode()
    def _read(self, feed: Feed) -> torch.Tensor:
        try:
            return self._decoder.extend([feed])[0][0]
        except torch.OutOfMemoryError:
            raise ModelError(
                f"A question of over {len(feed.sequence.ids)} tokens does not fit in memory. "
                "Serve the model with vLLM, or leave such questions out with `--set model.window=N`."
            ) from None
