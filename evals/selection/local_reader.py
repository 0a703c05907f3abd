"""Letter logits of a model in this process. The only module here that imports torch."""

import asyncio
import threading
from typing import Any, Self

import torch

from ctxagent.agent.policies.base import WindowExceeded
from ctxagent.agent.policies.local import LocalTokenizer, load_model
from ctxagent.agent.policies.token_prompt import PromptBuilder
from ctxagent.evals.selection.question import LETTERS, Letter, letter_tokens
from ctxagent.evals.selection.replies import answer_from_logits
from ctxagent.store.config import ModelConfig
from ctxagent.store.errors import ModelError
from ctxagent.store.probe import Answer, Method


class LocalReader:
    """Answers one question at a time."""

    method: Method = "logits"

    def __init__(
        self, model: Any, prompts: PromptBuilder, letters: dict[Letter, list[int]], window: int | None
    ) -> None:
        self._model = model.to("cuda") if torch.cuda.is_available() else model
        self._prompts = prompts
        self._letters = letters
        self._window = window or getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._cancelled = threading.Event()
        # A long prompt takes minutes on a CPU, and Ctrl-C cannot reach the thread that reads it.
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_pre_hook(self._stop_if_cancelled)

    @classmethod
    async def create(cls, config: ModelConfig) -> Self:
        model, loaded = load_model(config.name or "")
        tokenizer = LocalTokenizer(loaded, config.extra["chat_template_kwargs"])
        return cls(model, await PromptBuilder.create(tokenizer), await letter_tokens(tokenizer), config.window)

    async def answer(self, question: str) -> Answer:
        ids = await self._prompts.single(question)
        if self._window and len(ids) >= self._window:
            raise WindowExceeded
        try:
            logits = await asyncio.to_thread(self._last_logits, ids)
        except asyncio.CancelledError:
            self._cancelled.set()
            raise
        a, b = (float(logits[self._letters[letter]].max()) for letter in LETTERS)
        return answer_from_logits(a, b, len(ids))

    def _last_logits(self, ids: list[int]) -> torch.Tensor:
        try:
            with torch.inference_mode():
                output = self._model(torch.tensor([ids], device=self._model.device), use_cache=False, logits_to_keep=1)
        except torch.OutOfMemoryError:
            raise ModelError(
                f"A question of {len(ids)} tokens does not fit in memory. "
                "Serve the model with vLLM, or leave such questions out with `--set model.window=N`."
            ) from None
        logits: torch.Tensor = output.logits[0, -1].float()
        return logits

    def _stop_if_cancelled(self, *_: object) -> None:
        if self._cancelled.is_set():
            raise InterruptedError
