"""Sampling from a vLLM in the training process. TRL keeps one for whole weights, and `with_adapters` starts another."""

import asyncio
import itertools
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import vllm
from trl.trainer.utils import ensure_master_addr_port
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from ctxagent.models.adapters import servable_rank
from ctxagent.models.local.image_tokens import ImageTokens
from ctxagent.models.serving.managed import MOST_SEQUENCES
from ctxagent.models.tokens import Sample, Sampling
from ctxagent.store.images import picture_of
from ctxagent.store.trajectory import Image
from ctxagent.training.recipe import Recipe

_decoded = lru_cache(maxsize=8)(picture_of)  # A group's rollouts come one after another.
_TOKENS_AT_ONCE = 4096  # With vLLM's default, its profile of memory leaves too little for the cache.


def with_adapters(model: Any, recipe: Recipe, accelerator: Any) -> Any:
    """Start a vLLM on an adapted model's base, in this process and on its card."""
    places = {"RANK": accelerator.process_index, "LOCAL_RANK": accelerator.local_process_index}
    os.environ |= {name: str(value) for name, value in (places | {"WORLD_SIZE": accelerator.num_processes}).items()}
    ensure_master_addr_port()
    return vllm.LLM(
        model=model.name_or_path,
        distributed_executor_backend="external_launcher",
        gpu_memory_utilization=recipe.rollouts.gpu_share,
        max_model_len=recipe.train.max_tokens,
        max_num_seqs=MOST_SEQUENCES,
        max_num_batched_tokens=_TOKENS_AT_ONCE,
        enable_prefix_caching=True,
        enable_sleep_mode=torch.cuda.is_available(),
        enable_lora=True,
        max_lora_rank=servable_rank(model.peft_config["default"].r),
    )


class ColocatedEngine:
    """`LLM.generate` waits for a whole batch. Stepping the engine lets each rollout go on as soon as its turn ends."""

    def __init__(self, llm: Any, tokens: ImageTokens | None = None, adapter: LoRARequest | None = None) -> None:
        self._adapter = adapter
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
        self._engine.add_request(name, self._inputs(prompt, images), parameters, lora_request=self._adapter)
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
