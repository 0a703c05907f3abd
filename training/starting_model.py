"""The model that a run starts from: what can be known of it without loading its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctxagent.common.errors import InputError
from ctxagent.common.extras import optional
from ctxagent.common.text import shortened
from ctxagent.models.adapters import Adapter, read_adapter
from ctxagent.training.recipe import Recipe

if TYPE_CHECKING:
    from ctxagent.models.local.image_tokens import ImageTokens


@dataclass(frozen=True)
class StartingModel:
    """With an `adapter`, `name` is its folder, and training goes on with it. `images` are for visual questions."""

    name: str
    adapter: Adapter | None
    config: Any
    tokenizer: Any
    images: "ImageTokens | None" = None

    @property
    def base(self) -> str:
        return self.adapter.base if self.adapter else self.name


def starting_model(recipe: Recipe) -> StartingModel:
    transformers = optional("transformers", "train")
    transformers.logging.set_verbosity_error()
    name = recipe.model.name or ""
    name = str(place.resolve()) if (place := Path(name).expanduser()).is_dir() else name
    adapter = read_adapter(name)
    base = adapter.base if adapter else name
    try:
        config = transformers.AutoConfig.from_pretrained(base)
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    except (OSError, ValueError) as error:
        said = shortened(str(error).splitlines()[0], 200)
        raise InputError(f"Could not load the model `{base}` ({said}). Give a Hugging Face name or a folder.") from None
    window = config.get_text_config().max_position_embeddings
    if window < recipe.train.max_tokens:
        raise InputError(f"{base} reads at most {window} tokens. Pass --set train.max_tokens={window}, or less.")
    if adapter and not recipe.lora.rank:
        raise InputError(f"{name} is an adapter, and this is a full fine-tune. Start from {base}, or set `lora.rank`.")
    if not recipe.is_visual:
        return StartingModel(name, adapter, config, tokenizer)
    vision = optional("ctxagent.models.local.image_tokens", "train")
    if not vision.vision_class(config):
        raise InputError(
            f"Visual questions need a vision-language model of the type {', '.join(vision.SEEING)}. "
            f"{base} is of the type {config.model_type}."
        )
    images = vision.ImageTokens([name, base], config, recipe.model.extra.get("mm_processor_kwargs", {}))
    return StartingModel(name, adapter, config, images.processor.tokenizer, images)
