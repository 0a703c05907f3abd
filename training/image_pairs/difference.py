"""Where two images of one size differ."""

import io

from PIL import Image, ImageChops

from ctxagent.store.pair import Box


def exact_region(first: bytes, second: bytes) -> Box | None:
    """For PNGs that were drawn here. None if they are alike."""
    images = [Image.open(io.BytesIO(png)).convert("RGB") for png in (first, second)]
    return ImageChops.difference(*images).getbbox()
