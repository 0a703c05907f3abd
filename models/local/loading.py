"""The number format of weights that are not being trained."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.peft_utils import find_adapter_config_file

from ctxagent.common.errors import ModelError
from ctxagent.common.records import updated
from ctxagent.common.text import shortened
from ctxagent.models.adapters import read_adapter
from ctxagent.models.local.image_tokens import ImageTokens, has_processor, vision_class
from ctxagent.models.local.sampler import Sampler
from ctxagent.models.local.vision import Vision
from ctxagent.models.tokens import TokenPolicy
from ctxagent.store.config import ModelConfig


def cpu_dtype() -> torch.dtype:
    """bf16 is a choice: it is many times slower on a CPU that lacks it, and results would differ between machines."""
    return torch.bfloat16 if os.environ.get("CTXAGENT_BF16") == "1" else torch.float32


def frozen_dtype() -> torch.dtype:
    """For a model that goes to the GPU if there is one."""
    return torch.bfloat16 if torch.cuda.is_available() else cpu_dtype()


async def local_policy(source: str, config: ModelConfig) -> TokenPolicy:
    model, tokenizer = load_model(source)
    window = config.window or model.config.get_text_config().max_position_embeddings
    vision = load_vision(source, model, tokenizer, config)
    sampler, image_ids = Sampler(model, tokenizer, vision), vision.tokens.ids if vision else None
    return await TokenPolicy.create(updated(config, window=window), sampler, tokenizer, image_ids)


def load_model(name: str, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
    """A model from the Hub or a folder, or a PEFT adapter on its base."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        place, base = _places(name)
        can_see = vision_class(transformers.AutoConfig.from_pretrained(base))
        model = (can_see or transformers.AutoModelForCausalLM).from_pretrained(place, dtype=dtype or cpu_dtype())
        source = place if Path(place, "tokenizer_config.json").exists() else base
        return model.eval(), transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Could not load the model `{name}` ({shortened(str(error).splitlines()[0], 200)}). "
            "Give a Hugging Face name or a folder; for a model on a server, pass --base-url too."
        ) from None


def load_vision(name: str, model: Any, tokenizer: Any, config: ModelConfig) -> Vision | None:
    """For what `load_model(name)` gave. None if it is a text model."""
    if not vision_class(model.config) or not any(map(has_processor, places := _places(name))):
        return None
    tokens = ImageTokens(places, model.config, config.extra.get("mm_processor_kwargs", {}))
    tokenizer.chat_template = tokens.processor.tokenizer.chat_template
    return Vision(model, tokens)


def _places(name: str) -> tuple[str, str]:
    """Its own, and that of its base model, which is the same unless it is an adapter."""
    place = str(Path(name).expanduser()) if name.startswith("~") else name
    file = find_adapter_config_file(place)
    adapter = read_adapter(str(Path(file).parent)) if file else None
    return place, adapter.base if adapter else place
