"""Showing a file to the model."""

import base64
import io

from ctxagent.agent.line_diff import encoding_of, split_lines
from ctxagent.agent.tools.arguments import ToolError
from ctxagent.store.trajectory import Image

MAX_FILE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 50_000_000
LONGEST_SIDE_SHOWN = 1568
LONGEST_LINE_SHOWN = 1000

_IMAGE_SIGNATURES = (b"\x89PNG\r\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")


def numbered_lines(data: bytes, start: int | None, end: int | None, max_chars: int) -> tuple[str, str]:
    """A heading, and as many of the lines as fit."""
    if b"\0" in data[:8000]:
        raise ToolError("This is a binary file. Inspect it with `bash`.")
    lines = split_lines(data.decode(encoding_of(data)).removeprefix("\ufeff"))
    first = max(start or 1, 1)
    last = min(end if end and end > 0 else len(lines), len(lines))
    if not lines:
        return "empty", ""
    if first > last:
        raise ToolError(f"No lines lie in that range. The file has {len(lines)}, and `start` counts from 1.")
    shown: list[str] = []
    for number in range(first, last + 1):
        text = lines[number - 1].rstrip("\r\n")
        if len(text) > LONGEST_LINE_SHOWN:
            text = f"{text[:LONGEST_LINE_SHOWN]} [... {len(text) - LONGEST_LINE_SHOWN:,} characters left out ...]"
        max_chars -= len(text) + 6
        if shown and max_chars < 0:
            break
        shown.append(f"{number}\t{text}")
    reached = first + len(shown) - 1
    more = f" (go on with start={reached + 1})" if reached < last else ""
    return f"lines {first}-{reached} of {len(lines)}{more}", "\n".join(shown)


def is_image(data: bytes) -> bool:
    return data.startswith(_IMAGE_SIGNATURES) or (data[:4], data[8:12]) == (b"RIFF", b"WEBP")


def load_image(data: bytes) -> Image:
    """Upright, and no larger than providers accept unscaled, so that a cited region means the pixels that were sent."""
    from PIL import Image as Pillow  # Slow to import, and seldom needed.
    from PIL import ImageOps

    try:
        with Pillow.open(io.BytesIO(data), formats=["PNG", "JPEG", "GIF", "WEBP"]) as opened:
            if opened.width * opened.height > MAX_IMAGE_PIXELS:
                raise ToolError(f"The image has over {MAX_IMAGE_PIXELS:,} pixels. Scale it down with `bash` first.")
            picture = ImageOps.exif_transpose(opened).convert("RGBA" if opened.has_transparency_data else "RGB")
    except (OSError, ValueError, SyntaxError, Pillow.DecompressionBombError) as error:
        raise ToolError(f"The image cannot be decoded ({type(error).__name__}).") from None
    picture.thumbnail((LONGEST_SIDE_SHOWN, LONGEST_SIDE_SHOWN))
    kind = "jpeg" if data.startswith(b"\xff\xd8") else "png"
    buffer = io.BytesIO()
    picture.save(buffer, kind)
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return Image(media_type=f"image/{kind}", base64=encoded, width=picture.width, height=picture.height)
