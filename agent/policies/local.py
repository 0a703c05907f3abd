"""A model loaded into this process."""

from pathlib import Path
from typing import Any

import torch
import transformers

from ctxagent.agent.policies.sampler import Sampler
from ctxagent.agent.policies.token_policy import TokenPolicy
from ctxagent.store.config import ModelConfig
from ctxagent.store.errors import ModelError
from ctxagent.store.text import shortened


async def local_policy(source: str, config: ModelConfig) -> TokenPolicy:
    model, tokenizer = load_model(source)
    window = config.window or model.config.get_text_config().max_position_embeddings
    return await TokenPolicy.create(config.model_copy(update={"window": window}), Sampler(model, tokenizer), tokenizer)


def load_model(name: str) -> tuple[Any, Any]:
    """A model from the Hub or a folder, or a PEFT adapter on its base. On a CPU, fp32 is far faster than bf16."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    place = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(place, dtype=torch.float32)
        adapter = next(iter(getattr(model, "peft_config", {}).values()), None)
        has_own_tokenizer = adapter is None or Path(place, "tokenizer_config.json").exists()
        source = place if has_own_tokenizer or adapter is None else adapter.base_model_name_or_path
        return model.eval(), transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Could not load the model `{name}` ({shortened(str(error).splitlines()[0], 200)}). "
            "Give a Hugging Face name or a folder; for a model on a server, pass --base-url too."
        ) from None
