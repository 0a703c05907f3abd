"""An image encoder of `transformers`: DINOv2, SigLIP, CLIP and their like."""

import os

import torch
import transformers
from PIL.Image import Image

from ctxagent.common.errors import InputError
from ctxagent.common.text import shortened
from ctxagent.models.local.loading import has_gpu
from ctxagent.training.pairs.images.embeddings import Vectors


class Embedder:
    def __init__(self, name: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._name, place = name, os.path.expanduser(name)
        # On a CPU, fp32 is far faster than half precision.
        device, dtype = ("cuda", torch.float16) if has_gpu() else ("cpu", torch.float32)
        try:
            self._processor = transformers.AutoImageProcessor.from_pretrained(place)
            self._model = transformers.AutoModel.from_pretrained(place, dtype=dtype).to(device).eval()
        except (OSError, ValueError) as error:
            raise self._unusable(str(error).partition("\n")[0]) from None
        # A crop would cut off a chart's title and axes, so the whole image is squeezed to the crop's size.
        crops = getattr(self._processor, "do_center_crop", False)
        self._options = {"do_center_crop": False, "size": dict(self._processor.crop_size)} if crops else {}

    @torch.inference_mode()
    def embed(self, pictures: list[Image]) -> Vectors:
        model = self._model
        inputs = self._processor(images=pictures, return_tensors="pt", **self._options).to(model.device, model.dtype)
        pooled = getattr(getattr(model, "get_image_features", model)(**inputs), "pooler_output", None)
        if not isinstance(pooled, torch.Tensor) or len(pooled) != len(pictures) or pooled[0].squeeze().dim() != 1:
            raise self._unusable("it does not give one vector for an image")
        return torch.nn.functional.normalize(pooled.flatten(1).float()).half().cpu().numpy()

    def _unusable(self, reason: str) -> InputError:
        return InputError(
            f"Could not embed images with `{self._name}` ({shortened(reason, 200)}). "
            "Give --embedder the Hugging Face name or folder of an image encoder, such as facebook/dinov2-small."
        )
