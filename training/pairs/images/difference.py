"""Where two images differ."""

from PIL import Image, ImageChops, ImageFilter, ImageStat

from ctxagent.store.pair import Box
from ctxagent.training.pairs.funnel import Filter

MOST_CHANGED = 0.25
VISIBLE = Filter("the change shows", "couples", "Both images came out alike each time.")
LOCAL = Filter("the change is local", "couples", "Each change spread over too much of its image.")

_COARSE_SIDE = 256
_NOISE = 24
_MARGIN = 3


def exact_region(first: Image.Image, second: Image.Image) -> Box | None:
    return ImageChops.difference(first, second).getbbox()


def edited_region(before: Image.Image, after: Image.Image) -> Box | None:
    """Find the changed box, with a small margin. An image model redraws every pixel, so grain is no change."""
    scale = min(1, _COARSE_SIDE / max(before.size))
    size = max(1, round(before.width * scale)), max(1, round(before.height * scale))
    coarse = [picture.resize(size, Image.Resampling.BOX).filter(ImageFilter.BoxBlur(1)) for picture in (before, after)]
    changed = largest_difference(*coarse).point(lambda level: 255 if level > _NOISE else 0)
    if not (box := changed.filter(ImageFilter.MinFilter(3)).getbbox()):
        return None
    left, top = (max(0, int((edge - _MARGIN) / scale)) for edge in box[:2])
    right, bottom = (int((edge + _MARGIN) / scale) for edge in box[2:])
    return left, top, min(right, before.width), min(bottom, before.height)


def without_tint(before: Image.Image, after: Image.Image) -> Image.Image:
    """`after`, less a slight shift of all its colours. A strong one stays, and counts as a change everywhere."""
    shifts = [level - 128 for level in ImageStat.Stat(ImageChops.subtract(after, before, offset=128)).median]
    if max(map(abs, shifts)) > _NOISE:
        return after
    return after.point([min(255, max(0, level - shift)) for shift in shifts for level in range(256)])


def largest_difference(first: Image.Image, second: Image.Image) -> Image.Image:
    """Take the largest difference among the three colours, at each pixel."""
    red, green, blue = ImageChops.difference(first, second).split()
    return ImageChops.lighter(red, ImageChops.lighter(green, blue))


def share_of(box: Box, picture: Image.Image) -> float:
    return (box[2] - box[0]) * (box[3] - box[1]) / (picture.width * picture.height)
