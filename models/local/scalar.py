"""A scalar model in this process: a sequence classifier with one output."""

import asyncio
from pathlib import Path
from typing import Any

import torch
import transformers

from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.text import shortened
from ctxagent.models.local.loading import frozen_dtype
from ctxagent.models.prompts import LocalTokenizer, PromptBuilder


class LocalScalarModel:
    """Scores one sequence at a time, on the GPU if there is one."""

    def __init__(self, name: str, template_options: dict[str, Any]) -> None:
        self._weights, tokenizer = _load(name)
        self._tokenizer = LocalTokenizer(tokenizer, template_options)
        self._in_use = asyncio.Lock()
        self.name = name
        self.window: int | None = self._weights.config.get_text_config().max_position_embeddings

    async def prompts(self) -> PromptBuilder:
        return await PromptBuilder.create(self._tokenizer)

    async def classify(self, ids: list[int]) -> float:
        async with self._in_use:
            return await asyncio.to_thread(self._score, ids)

    @torch.inference_mode()
    def _score(self, ids: list[int]) -> float:
        try:
            row = torch.tensor([ids], device=self._weights.device)
            return float(self._weights(input_ids=row, use_cache=False).logits)
        except torch.OutOfMemoryError:
            raise ModelError(f"{len(ids)} tokens do not fit in memory. Lower `judge.window`.") from None


def _load(name: str) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    place = str(Path(name).expanduser()) if name.startswith("~") else name
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", frozen_dtype()
    try:
        config = transformers.AutoConfig.from_pretrained(place)
        if config.num_labels != 1 or "ForSequenceClassification" not in "".join(config.architectures or []):
            raise InputError(
                f"{name} has no trained head with one output, so it is no scalar judge. Train one with "
                "`ctxagent judge train --method scalar`, or choose another `judge.mode`."
            )
        model = transformers.AutoModelForSequenceClassification.from_pretrained(place, dtype=dtype).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        said = shortened(str(error).splitlines()[0], 200)
        raise ModelError(f"Could not load the judge `{name}` ({said}). Give a Hugging Face name or a folder.") from None
    # Otherwise it reads the last token that is no padding, whereas vLLM and training read the very last.
    model.config.get_text_config().pad_token_id = None
    return model.eval(), tokenizer
