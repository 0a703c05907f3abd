"""Image pairs side by side, to look at."""

import io
import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ctxagent.common.text import printable
from ctxagent.store.images import read_picture
from ctxagent.store.pair import ImagePair

_SIDE, _GAP, _CAPTION, _LETTERS = 480, 12, 76, 62
_COLUMNS = 2
_CLEAR = 6  # The outline must not cover what it marks.


def contact_sheet(couples: Sequence[Sequence[ImagePair]]) -> bytes:
    """Draw a PNG with each image under the question and answer that it supports, and its change outlined."""
    width, height = 2 * (_SIDE + _GAP) + _GAP, _SIDE + _CAPTION + _GAP
    size = width * min(len(couples), _COLUMNS), height * -(-len(couples) // _COLUMNS)
    sheet, file = Image.new("RGB", size, "#d8d8d8"), io.BytesIO()
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for number, (pair, *mirror) in enumerate(couples):
        captions = _caption(pair), _caption(mirror[0]) if mirror else "The near miss"
        for side, (image, caption) in enumerate(zip((pair.supporting, pair.near_miss), captions, strict=True)):
            left, top = number % _COLUMNS * width + _GAP + side * (_SIDE + _GAP // 2), number // _COLUMNS * height
            pen.text((left, top + 4), caption, "black", font, spacing=3)
            sheet.paste(_outlined(Path(image), pair), (left, top + _CAPTION))
    sheet.save(file, "png")
    return file.getvalue()


def _caption(pair: ImagePair) -> str:
    about = ", ".join(map(str, filter(None, (pair.kind, pair.split, pair.similarity))))
    parts = (about, 1), (pair.query, 2), (f"Answer: {pair.answer}", 1)
    return "\n".join(textwrap.fill(printable(text[:1000]), _LETTERS, max_lines=lines) for text, lines in parts)


def _outlined(image: Path, pair: ImagePair) -> Image.Image:
    picture = read_picture(image)
    scale = _SIDE / max(picture.size)
    small = picture.resize((max(1, round(picture.width * scale)), max(1, round(picture.height * scale))))
    if pair.region:
        left, top, right, bottom = (edge * scale for edge in pair.region)
        corners = left - _CLEAR, top - _CLEAR, max(left, right) + _CLEAR, max(top, bottom) + _CLEAR
        ImageDraw.Draw(small).rectangle(corners, outline="red")
    return small
