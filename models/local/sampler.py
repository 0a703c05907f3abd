"""Constrained sampling in this process. Requests join and leave one running batch."""

import asyncio
from collections import abc
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import llguidance
import llguidance.hf
import torch
import transformers

from ctxagent.common.errors import ModelError
from ctxagent.models.local.decoding import CachedSequence, Feed, decoder_for
from ctxagent.models.local.vision import Sight, Vision
from ctxagent.models.prompts import shared_length
from ctxagent.models.tokens import Sample, Sampling
from ctxagent.store.trajectory import Image

_TOKENS_PER_STEP = 256  # Few enough to notice Ctrl-C, and new requests, between steps.
_IDLE_BYTES_KEPT = 4 << 30
_WORTH_WAITING_FOR = 32  # Tokens that another request is about to compute.


@dataclass(eq=False)
class _Request:
    prompt: list[int]
    sampling: Sampling
    matcher: llguidance.LLMatcher | None
    random: torch.Generator
    result: asyncio.Future[Sample]
    sight: Sight | None
    sequence: CachedSequence | None = None
    reused: int = 0
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    has_ended: bool = False


@lru_cache(maxsize=1)
def _vocabulary(tokenizer: Any) -> llguidance.LLTokenizer:
    """Build the grammar's vocabulary once, because it takes seconds and training makes a sampler for each batch."""
    return llguidance.hf.from_tokenizer(tokenizer)


def _cached_bytes_per_token(model: Any) -> int:
    text = model.config.get_text_config()
    shared = getattr(text, "num_key_value_heads", text.num_attention_heads) / text.num_attention_heads
    return int(2 * text.num_hidden_layers * text.hidden_size * shared * model.dtype.itemsize)


class Sampler:
    def __init__(self, model: Any, tokenizer: Any, vision: Vision | None = None) -> None:
        self._vision = vision
        self._decoder = decoder_for(model)
        self._vocabulary = _vocabulary(tokenizer)
        self._idle_tokens_kept = _IDLE_BYTES_KEPT // _cached_bytes_per_token(model)
        self._requests: list[_Request] = []
        self._idle: list[CachedSequence] = []
        self._driver: asyncio.Task[None] | None = None

    async def sample(self, prompt: list[int], sampling: Sampling, images: abc.Sequence[Image] = ()) -> Sample:
        sight = self._vision.sight(prompt, images) if self._vision else None
        grammar = sampling.pattern and llguidance.LLMatcher.grammar_from_regex(sampling.pattern)
        random = torch.Generator()
        random.manual_seed(random.seed() if sampling.seed is None else sampling.seed)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar) if grammar else None
        result = asyncio.get_running_loop().create_future()
        request = _Request(sight.keys if sight else prompt, sampling, matcher, random, result, sight)
        self._requests.append(request)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return await request.result

    async def _drive(self) -> None:
        while batch := [request for request in self._requests if not request.result.done()]:
            self._requests = list(batch)
            try:
                await asyncio.to_thread(self._step, batch)
            except Exception as error:
                for request in batch:
                    if not request.result.done():
                        request.result.set_exception(error)
            for request in batch:
                if request.has_ended and not request.result.done():
                    request.result.set_result(Sample(request.sampled, request.logprobs, request.reused))
        self._requests = []

    @torch.inference_mode()
    def _step(self, batch: list[_Request]) -> None:
        fed: dict[_Request, Feed] = {}
        room = _TOKENS_PER_STEP
        for request in sorted(batch, key=lambda request: not request.sampled):
            if room > 0 and (sequence := request.sequence or self._admit(request, batch)):
                ids = [*request.prompt, *request.sampled][len(sequence.ids) :]
                unread = len(request.prompt) - len(sequence.ids)
                ids = ids[:room] if unread > 0 else ids
                fed[request] = Feed(sequence, ids, min(len(ids), max(0, len(ids) - unread + 1)), request.sight)
                room -= len(ids) if unread > 0 else 0
        for (request, feed), logits in zip(fed.items(), self._decoder.extend(list(fed.values())), strict=True):
            if feed.wanted:
                self._advance(request, logits)
            if request.has_ended:
                self._keep(feed.sequence)

    def _admit(self, request: _Request, batch: list[_Request]) -> CachedSequence | None:
        """Give a request its sequence, or None if it should wait to copy a prefix that another is computing."""
        busy = {other.sequence: other.prompt for other in batch if other.sequence}
        for sequence, prompt in busy.items():
            if shared_length(prompt, request.prompt) - len(sequence.ids) >= _WORTH_WAITING_FOR:
                return None
        request.sequence = self._decoder.branch(request.prompt, self._idle, list(busy))
        request.reused = len(request.sequence.ids)
        return request.sequence

    def _advance(self, request: _Request, logits: torch.Tensor) -> None:
        """Draw the next token. All rows of `logits` but the last predict tokens that the grammar forced."""
        sampled, matcher, limit = request.sampled, request.matcher, request.sampling.limit
        sampled.append(self._draw(logits[-1], request))
        unscored = sampled[len(request.logprobs) :]
        request.logprobs += logits.log_softmax(-1)[range(len(unscored)), unscored].tolist()
        request.has_ended = sampled[-1] in (self._vocabulary.eos_token, request.sampling.stop) or len(sampled) >= limit
        if matcher and not request.has_ended:
            matcher.consume_token(sampled[-1])
            forced = matcher.compute_ff_tokens()[: limit - len(sampled) - 1]
            matcher.consume_tokens(forced)
            sampled += forced

    def _draw(self, logits: torch.Tensor, request: _Request) -> int:
        sampling, scores = request.sampling, logits
        if self._vision:  # No features would be there to fill its place.
            scores = logits = logits.index_fill(0, torch.tensor(self._vision.tokens.token), -torch.inf)
        if matcher := request.matcher:
            if matcher.is_error():
                raise ModelError(f"Constrained decoding failed with this model's tokenizer: {matcher.get_error()}")
            allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8) > 0
            size = min(len(allowed), len(logits))
            scores = logits[:size].masked_fill(~allowed[:size], -torch.inf)
        if scores.isnan().any():
            raise ModelError("The model's output is NaN, so its weights are damaged. Use an earlier checkpoint.")
        if not sampling.temperature:
            return int(scores.argmax())
        scores = scores / sampling.temperature
        if sampling.top_p and sampling.top_p < 1:
            scores = transformers.TopPLogitsWarper(sampling.top_p)(None, scores[None])[0]
        return int(torch.multinomial(scores.softmax(-1), 1, generator=request.random))

    def _keep(self, sequence: CachedSequence) -> None:
        self._idle.append(sequence)
        while len(self._idle) > 1 and sum(len(each.ids) for each in self._idle) > self._idle_tokens_kept:
            del self._idle[0]
