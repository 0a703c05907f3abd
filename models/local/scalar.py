"""A scalar judge in this process: a sequence classifier with one output."""

from pathlib import Path
from typing import Any

import torch
import transformers

from ctxagent.agent.judge.readers import NO_THINKING, Encoder, ScalarReader, limits, one_at_a_time
from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.text import shortened
from ctxagent.models.local.loading import frozen_dtype
from ctxagent.models.tokens import LocalTokenizer
from ctxagent.store.config import JudgeConfig


async def local_scalar_reader(name: str, settings: JudgeConfig) -> ScalarReader:
    model, tokenizer = _load(name)

    @torch.inference_mode()
    def score(ids: list[int]) -> float:
        try:
            return float(model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits)
        except torch.OutOfMemoryError:
            raise ModelError(f"{len(ids)} tokens do not fit in memory. Lower `judge.window`.") from None

    options = NO_THINKING | settings.extra.get("chat_template_kwargs", {})
    room, _ = limits(settings, model.config.get_text_config().max_position_embeddings, replies=False)
    return ScalarReader(name, room, await Encoder.create(LocalTokenizer(tokenizer, options)), one_at_a_time(score))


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
