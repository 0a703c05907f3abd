"""What an image becomes in a model's prompt. It takes the model's processor, and none of its weights."""

import inspect
import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import PIL.Image
import transformers
from transformers.utils.import_utils import is_torchvision_available

from ctxagent.common.errors import InputError, ModelError
from ctxagent.common.text import one_line, shortened
from ctxagent.store.images import picture_of
from ctxagent.store.trajectory import Image

# These take an image's features in place of its tokens, in any number of pieces, and read them causally.
SEEING = ("idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_BEFORE, _AFTER = "CTXBEFORE", "CTXAFTER"
_SIZES_CACHED = 1024


class Layout(NamedTuple):
    """An image's `ids`, with the marks around it and between its tiles. `grid` is for models that number its rows."""

    ids: list[int]
    grid: Any


def vision_class(config: Any) -> Any:
    """Return the class that loads a vision model, or None for one that is read here as a text model."""
    return transformers.AutoModelForImageTextToText if config.model_type in SEEING else None


def has_processor(source: str) -> bool:
    """Tell whether a folder has an image processor. A model on the Hub is taken to have one."""
    return not Path(source).is_dir() or any(Path(source).glob("*processor_config.json"))


class ImageTokens:
    """`token` is the id whose places are filled with features. `options` are vLLM's `mm_processor_kwargs`."""

    def __init__(self, sources: Sequence[str], config: Any, options: dict[str, Any]) -> None:
        """Of `sources`, the first folder that has a processor is used, and else the last."""
        source = next((each for each in sources if Path(each).is_dir() and has_processor(each)), sources[-1])
        self.processor = _load_processor(source, config, options)
        self.token: int = config.image_token_id
        self.options = options
        # As vLLM's `logit_bias`. No features would be there to fill the place of an image token that a model drew.
        self.never_sampled = {self.token: -100.0}
        self._marker = _marker(self.processor)
        self.layout = lru_cache(_SIZES_CACHED)(self._layout)

    def ids(self, image: Image) -> list[int]:
        return self.layout(image.width, image.height).ids

    def pixels(self, image: Image) -> dict[str, Any]:
        """Return the arguments of the model's vision tower."""
        return {name: value for name, value in self._process(picture_of(image)).items() if name not in _PER_TOKEN}

    def spans(self, ids: list[int], images: Sequence[Image]) -> Iterator[range]:
        """Find where each of `images` stands in a prompt."""
        end = 0
        for image in images:
            own = self.ids(image)
            start = ids.index(self.token, end) - own.index(self.token)
            end = start + len(own)
            yield range(start, end)

    def collapsed(self, ids: list[int], images: Sequence[Image]) -> list[int]:
        """Shrink each image to the chat template's marker, for an engine that runs the processor itself."""
        short, marker = list(ids), self.processor.tokenizer.encode(self._marker, add_special_tokens=False)
        for span in reversed(list(self.spans(ids, images))):
            short[span.start : span.stop] = marker
        return short

    def check_read(self, read: list[int], ids: list[int]) -> None:
        """Raise unless `read`, which such an engine made of the collapsed `ids`, is the same as `ids`."""
        if read != ids:
            raise ModelError(
                f"vLLM made {len(read)} tokens of a prompt with images, and this model's processor makes {len(ids)}, "
                f"or others. Give vLLM the same model, and --mm-processor-kwargs '{json.dumps(self.options)}'."
            )

    def _layout(self, width: int, height: int) -> Layout:
        """Work out an image's tokens, which follow from its size alone."""
        processed = self._process(PIL.Image.new("RGB", (width, height), "white"))
        return Layout(processed["input_ids"][0].tolist(), processed.get("image_grid_thw"))

    def _process(self, picture: PIL.Image.Image) -> Any:
        # The format is named, or a picture of three rows would be taken for one of three channels.
        # It goes as an array, since releases of transformers disagree on what the format means for a PIL image.
        form = {"add_special_tokens": False, "return_tensors": "pt", "input_data_format": "channels_last"}
        try:
            return self.processor(text=[self._marker], images=[[np.array(picture)]], **form)
        except ValueError as error:
            raise InputError(
                f"The model cannot take an image of {picture.width} by {picture.height} pixels "
                f"({shortened(str(error), 200)}). Crop it, or check `model.extra.mm_processor_kwargs`."
            ) from None


def _load_processor(source: str, config: Any, options: dict[str, Any]) -> Any:
    kind: Any = transformers.PROCESSOR_MAPPING[type(config)]
    if not is_torchvision_available():  # Only the video part needs it.
        parts = [name for name in kind.get_attributes() if name != "video_processor"]
        kind = type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
    try:
        processor = kind.from_pretrained(source, **options)
    except (OSError, ValueError, TypeError, ImportError) as error:
        said = one_line(error, 200)
        raise ModelError(f"Could not load the image processor of `{source}` ({said}).") from None
    known = {*inspect.signature(kind.__init__).parameters, *processor.image_processor.valid_kwargs.__annotations__}
    if unknown := sorted(set(options) - known):
        raise InputError(f"This model's processor has no `{unknown[0]}`. Check `model.extra.mm_processor_kwargs`.")
    processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor


def _marker(processor: Any) -> str:
    """Find what the chat template writes for an image."""
    parts = [{"type": "text", "text": _BEFORE}, {"type": "image"}, {"type": "text", "text": _AFTER}]
    try:
        text = str(processor.tokenizer.apply_chat_template([{"role": "user", "content": parts}], tokenize=False))
    except (ValueError, TypeError, jinja2.TemplateError):
        text = ""
    if processor.image_token not in (between := text.partition(_BEFORE)[2].partition(_AFTER)[0]):
        raise ModelError("The model's chat template has no place for an image. Choose an instruction-tuned model.")
    return between
