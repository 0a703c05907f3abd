"""Constrained sampling in this process. Requests join and leave one running batch.

A pass of the model only adds rows of logits to a store, from which each request draws its own tokens. So requests that
have said the same so far share one row, and a pass can compute the rows of a guessed continuation ahead of need.
Neither changes what is sampled.
"""

import asyncio
from collections import abc
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import llguidance
import llguidance.hf
import torch
import transformers

from ctxagent.common.digests import digest_of_value
from ctxagent.common.errors import ModelError
from ctxagent.models.local.decoding import CachedSequence, Feed, decoder_for
from ctxagent.models.local.vision import Sight, Vision
from ctxagent.models.prompts import shared_length
from ctxagent.models.tokens import Sample, Sampling
from ctxagent.store.trajectory import Image

_TOKENS_PER_STEP = 256  # Few enough to notice Ctrl-C, and new requests, between steps.
_IDLE_BYTES_KEPT = 4 << 30
_LOGIT_BYTES_KEPT = 512 << 20
# If the last this many tokens have occurred before, that many of their followers are guessed. Edits copy a lot.
_GUESSES = {4: 8, 2: 2}
_WORTH_WAITING_FOR = 32  # Tokens that another request is about to compute.


RowKey = tuple[str, tuple[int, ...]]
"""A prompt's digest, and the tokens after it."""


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

    @cached_property
    def digest(self) -> str:
        return digest_of_value(self.prompt)

    @cached_property
    def _prompt_as_text(self) -> str:
        return "".join(map(chr, self.prompt))

    @property
    def drawn(self) -> list[int]:
        """All tokens but those that the grammar has forced since the last draw."""
        return self.prompt + self.sampled[: len(self.logprobs)]

    def rows_needed(self, guess: abc.Sequence[int] = ()) -> list[RowKey]:
        """Name the rows that score the forced tokens and give the next one, and then those that follow `guess`."""
        tokens = (*self.sampled, *guess)
        return [(self.digest, tokens[:length]) for length in range(len(self.logprobs), len(tokens) + 1)]

    def guess(self) -> list[int]:
        text = self._prompt_as_text + "".join(map(chr, self.sampled))
        for length, count in _GUESSES.items():
            if (place := text.rfind(text[-length:], 0, -1)) >= 0:
                followers = text[place + length :][: min(count, self.sampling.limit - len(self.sampled) - 1)]
                return list(map(ord, followers))
        return []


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
        self._rows: dict[RowKey, torch.Tensor] = {}
        self._rows_kept = _LOGIT_BYTES_KEPT // (4 * model.config.get_text_config().vocab_size)
        self._driver: asyncio.Task[None] | None = None

    async def sample(self, prompt: list[int], sampling: Sampling, images: abc.Sequence[Image] = ()) -> Sample:
        sight = self._vision.sight(prompt, images) if self._vision else None
        grammar = sampling.pattern and llguidance.LLMatcher.grammar_from_regex(sampling.pattern)
        random = torch.Generator()
        random.manual_seed(random.seed() if sampling.seed is None else sampling.seed)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar) if grammar else None
        result = asyncio.get_running_loop().create_future()
        request = _Request(
            sight.keys if sight else prompt, sampling, matcher, random, result, sight, reused=len(prompt) - 1
        )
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
        for request in batch:
            self._catch_up(request)
        fed = list(self._plan([request for request in batch if not request.has_ended]))
        all_logits = self._decoder.extend([feed for _, feed, _ in fed]) if fed else []
        for (request, feed, keys), logits in zip(fed, all_logits, strict=True):
            self._rows.update(zip(keys, logits, strict=True))
            self._catch_up(request)
            if feed.wanted:  # Take back what was guessed wrongly.
                start = len(feed.sequence.ids) - len(feed.ids)
                del feed.sequence.ids[start + shared_length(feed.ids, request.drawn[start:-1]) :]
        for request in batch:
            self._catch_up(request)
        for key in list(self._rows)[: -self._rows_kept]:
            del self._rows[key]

    def _plan(self, batch: list[_Request]) -> abc.Iterator[tuple[_Request, Feed, list[RowKey]]]:
        """Choose what goes through the model in this step, and name the rows that will come of it."""
        room, awaited = _TOKENS_PER_STEP, set[RowKey]()
        for request in sorted(batch, key=lambda request: (not request.sampled, not request.sequence)):
            if room <= 0 or (row := request.rows_needed()[-1]) in awaited:
                continue
            if not (sequence := request.sequence or self._admit(request, batch)):
                continue
            awaited.add(row)
            ids = [*request.prompt, *request.sampled][len(sequence.ids) :]
            unread = len(request.drawn) - len(sequence.ids)
            if unread > room:
                yield request, Feed(sequence, ids[:room], 0, request.sight), []
            else:
                guess = request.guess() if self._decoder.can_rewind and not request.sight else []
                keys = request.rows_needed(guess)
                yield request, Feed(sequence, ids + guess, len(keys), request.sight), keys
            room -= unread - 1

    def _admit(self, request: _Request, batch: list[_Request]) -> CachedSequence | None:
        """Give a request its sequence, or None if it should wait to copy a prefix that another is computing."""
        busy = {other.sequence: other.prompt for other in batch if other.sequence}
        for sequence, prompt in busy.items():
            is_reading = len(sequence.ids) < len(prompt)
            if is_reading and shared_length(prompt, request.prompt) - len(sequence.ids) >= _WORTH_WAITING_FOR:
                return None
        request.sequence = self._decoder.branch(request.drawn, self._idle, list(busy))
        request.reused = min(request.reused, len(request.sequence.ids))
        return request.sequence

    def _catch_up(self, request: _Request) -> None:
        """Draw tokens for as long as their rows are known."""
        while not request.has_ended and all(key in self._rows for key in request.rows_needed()):
            self._advance(request, torch.stack([self._rows[key] for key in request.rows_needed()]))
            if request.has_ended and request.sequence:
                self._keep(request.sequence)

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
        # `multinomial` would draw a random number for each token of the vocabulary.
        totals = scores.softmax(-1).cumsum(0, dtype=torch.float64)
        point = torch.rand((), dtype=torch.float64, generator=request.random) * totals[-1]
        return int(torch.searchsorted(totals, point, right=True))

    def _keep(self, sequence: CachedSequence) -> None:
        self._idle.append(sequence)
        while len(self._idle) > 1 and sum(len(each.ids) for each in self._idle) > self._idle_tokens_kept:
            del self._idle[0]
