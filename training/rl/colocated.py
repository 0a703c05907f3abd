"""Sampling from the vLLM that TRL keeps in the training process."""

import asyncio
import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import vllm
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from ctxagent.models.local.image_tokens import ImageTokens
from ctxagent.models.tokens import Sample, Sampling
from ctxagent.store.images import picture_of
from ctxagent.store.trajectory import Image

_decoded = lru_cache(maxsize=8)(picture_of)  # A group's rollouts come one after another.


class ColocatedEngine:
    """`LLM.generate` waits for a whole batch. Stepping the engine lets each rollout go on as soon as its turn ends."""

    def __init__(self, llm: Any, tokens: ImageTokens | None = None) -> None:
        self._tokens = tokens
        self._engine = llm.llm_engine
        self._numbers = itertools.count()
        self._waiting: dict[str, asyncio.Future[Any]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def sample(self, prompt: list[int], sampling: Sampling, images: Sequence[Image] = ()) -> Sample:
        parameters = vllm.SamplingParams(
            max_tokens=sampling.limit,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=sampling.seed,
            stop_token_ids=None if sampling.stop is None else [sampling.stop],
            logprobs=0,
            logit_bias=self._tokens.never_sampled if self._tokens else None,
            structured_outputs=StructuredOutputsParams(regex=sampling.pattern) if sampling.pattern else None,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        name = f"turn-{next(self._numbers)}"
        self._engine.add_request(name, self._inputs(prompt, images), parameters)
        self._waiting[name] = asyncio.get_running_loop().create_future()
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            output = await self._waiting[name]
        except asyncio.CancelledError:
            self._engine.abort_request([name])
            raise
        finally:
            del self._waiting[name]
        if self._tokens:
            self._tokens.check_read(output.prompt_token_ids, prompt)
        (answer,) = output.outputs
        logprobs = [scores[token].logprob for token, scores in zip(answer.token_ids, answer.logprobs, strict=True)]
        return Sample(list(answer.token_ids), logprobs, output.num_cached_tokens or 0)

    def _inputs(self, prompt: list[int], images: Sequence[Image]) -> dict[str, Any]:
        if not self._tokens or not images:
            return {"prompt_token_ids": prompt}
        return {
            "prompt_token_ids": self._tokens.collapsed(prompt, images),
            "multi_modal_data": {"image": list(map(_decoded, images))},
            "mm_processor_kwargs": self._tokens.options,
        }

    async def _drive(self) -> None:
        """It steps in the loop's own thread, because the current CUDA device is a thread's own."""
        try:
            while self._engine.has_unfinished_requests():
                for output in self._engine.step():
                    result = self._waiting.get(output.request_id)
                    if output.finished and result and not result.done():
                        result.set_result(output)
                await asyncio.sleep(0)
        except Exception as error:
            for result in self._waiting.values():
                if not result.done():
                    result.set_exception(error)
