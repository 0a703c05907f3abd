"""Loading a model's weights, tokenizer and vision tower into this process."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.peft_utils import find_adapter_config_file

from ctxagent.common.errors import ModelError
from ctxagent.common.text import shortened
from ctxagent.models.adapters import read_adapter
from ctxagent.models.gpus import gpus, why_torch_has_no_gpu
from ctxagent.models.local.image_tokens import ImageTokens, has_processor, vision_class
from ctxagent.models.local.vision import Vision
from ctxagent.store.config import ModelConfig


def has_gpu() -> bool:
    """Whether work goes to a GPU. A card that torch cannot use is an error, since a CPU would take weeks."""
    if not (is_available := torch.cuda.is_available()) and gpus():
        raise ModelError(why_torch_has_no_gpu(torch.version.cuda))
    return is_available


def cpu_dtype() -> torch.dtype:
    """Return the number format of frozen weights on a CPU.

    bf16 must be asked for: it is many times slower on a CPU that lacks it, and results would differ between machines.
    """
    return torch.bfloat16 if os.environ.get("CTXAGENT_BF16") == "1" else torch.float32


def frozen_dtype() -> torch.dtype:
    """Return the number format of frozen weights that go to the GPU if there is one."""
    return torch.bfloat16 if has_gpu() else cpu_dtype()


def load_model(name: str, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
    """Load a model and its tokenizer from the Hub or a folder. A PEFT adapter is loaded on its base."""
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
    """Set up images for what `load_model(name)` gave. Returns None for a text model."""
    if not vision_class(model.config) or not any(map(has_processor, places := _places(name))):
        return None
    tokens = ImageTokens(places, model.config, config.extra.get("mm_processor_kwargs", {}))
    tokenizer.chat_template = tokens.processor.tokenizer.chat_template
    return Vision(model, tokens)


def _places(name: str) -> tuple[str, str]:
    """Return where a model is and where its base model is. They differ only for an adapter."""
    place = str(Path(name).expanduser()) if name.startswith("~") else name
    file = find_adapter_config_file(place)
    adapter = read_adapter(str(Path(file).parent)) if file else None
    return place, adapter.base if adapter else place
