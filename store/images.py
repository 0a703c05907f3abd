"""The one way in for images. Pillow is imported late, because it is slow to import and most runs have no image."""

import base64
import io
import math
import struct
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from ctxagent.common.digests import digest, digest_of_file
from ctxagent.common.errors import InputError
from ctxagent.common.files import write_atomically
from ctxagent.store.trajectory import Image, Region

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 50_000_000
# Larger images are scaled by some providers, after which the model's pixels would not be the record's.
LONGEST_SIDE_SHOWN = 1568
MOST_PIXELS_SHOWN = 1_150_000

_SIGNATURES = (b"\x89PNG\r\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
_ORIENTATION_TAG = 0x0112
_TO_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error)
_DARKEST_LOST_ON_WHITE = 225
_LIGHTEST_LOST_ON_DARK = 96

_SUFFIXES = {b"\x89PNG": ".png", b"\xff\xd8": ".jpg", b"RIFF": ".webp", b"GIF8": ".gif"}
_DIGITS = 24


def is_image(data: bytes) -> bool:
    return data.startswith(_SIGNATURES) or (data[:4], data[8:12]) == (b"RIFF", b"WEBP")


def read_picture(path: Path) -> "Picture":
    return open_picture(read_image_bytes(path), str(path))


def read_image_bytes(path: Path) -> bytes:
    """Read an image file up to one byte past the limit, which `open_picture` then refuses."""
    try:
        with path.expanduser().open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the image {path}: {error.strerror}. Check the path.") from None


def open_picture(data: bytes, name: str) -> "Picture":
    """Upright, opaque, 8-bit RGB at full size; of an animation, the first frame. Raises InputError, naming `name`."""
    from PIL import Image as Pillow

    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(f"{name} is over {MAX_IMAGE_BYTES >> 20} MB. Scale the image down, or crop it.")
    if not is_image(data):
        raise InputError(f"{name} is not a PNG, JPEG, WebP or GIF image. Save it as one of those.")
    formats = ["PNG", "JPEG", "WEBP", "GIF"]
    try:
        with warnings.catch_warnings(action="ignore"):  # Of sizes that are refused here, and of damaged metadata.
            with Pillow.open(io.BytesIO(data), formats=formats) as header:
                if header.width * header.height > MAX_IMAGE_PIXELS:
                    raise Pillow.DecompressionBombError
                header.verify()
            with Pillow.open(io.BytesIO(data), formats=formats) as opened:
                opened.load()
                turn = _upright_turn(opened)
                picture = _opaque(_eight_bit(opened))
    except Pillow.DecompressionBombError:
        raise InputError(f"{name} has over {MAX_IMAGE_PIXELS:,} pixels. Scale the image down, or crop it.") from None
    except _DAMAGE:
        raise InputError(f"{name} is a damaged or incomplete image, and cannot be decoded. Save it again.") from None
    picture.info.clear()  # A photo's metadata can hold its place and its owner.
    return picture.transpose(Pillow.Transpose[turn]) if turn else picture


def load_image(data: bytes, name: str) -> Image:
    """Decode an image into the form that a model is shown and a trajectory keeps."""
    return to_record(open_picture(data, name), name, photo=data.startswith(b"\xff\xd8"))


def to_record(picture: "Picture", name: str = "", *, photo: bool = False) -> Image:
    """Scaled down if need be. A `photo` is stored as JPEG, and anything else without loss."""
    from PIL import Image as Pillow

    width, height = size = picture.size
    scale = min(LONGEST_SIDE_SHOWN / max(size), math.sqrt(MOST_PIXELS_SHOWN / (width * height)))
    if scale < 1:
        shown = max(1, int(width * scale + 1e-6)), max(1, int(height * scale + 1e-6))
        picture = picture.resize(shown, Pillow.Resampling.LANCZOS, reducing_gap=3)
    kind, buffer = "jpeg" if photo else "png", io.BytesIO()
    picture.save(buffer, kind, quality=90)
    return Image(
        media_type=f"image/{kind}",
        base64=base64.b64encode(buffer.getvalue()).decode(),
        width=picture.width,
        height=picture.height,
        name=name,
        scaled_from=size if scale < 1 else None,
    )


def picture_of(image: Image) -> "Picture":
    return open_picture(base64.b64decode(image.base64), image.name or "A stored image")


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.base64}"


def crop(image: Image, region: Region) -> Image:
    """Cut out every pixel that the region touches."""
    x0, y0, x1, y1 = region
    box = math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)
    return to_record(picture_of(image).crop(box), image.name, photo=image.media_type == "image/jpeg")


def unscaled(image: Image, region: Region) -> Region:
    """The same region in the pixels of the upright file that the record was made from."""
    width, height = image.scaled_from or (image.width, image.height)
    across, down = width / image.width, height / image.height
    x0, y0, x1, y1 = region
    return round(x0 * across, 1), round(y0 * down, 1), round(x1 * across, 1), round(y1 * down, 1)


def _upright_turn(picture: "Picture") -> str | None:
    try:
        return _TO_UPRIGHT.get(picture.getexif().get(_ORIENTATION_TAG, 1))
    except _DAMAGE:
        return None


def _eight_bit(picture: "Picture") -> "Picture":
    """Pillow scales 16-bit colour itself, but clips 16-bit grey, which turns nearly all of it white."""
    if not picture.mode.startswith("I"):
        return picture
    deep = picture.convert("I")
    grey = deep.point([value >> 8 for value in range(1 << 16)], "L")
    if (clear := grey.info.pop("transparency", None)) is not None:
        grey.putalpha(deep.point([255 * (value != clear) for value in range(1 << 16)], "L"))
    return grey


def _opaque(picture: "Picture") -> "Picture":
    """On white, unless something would vanish there and nothing would on dark grey."""
    from PIL import Image as Pillow

    if not picture.has_transparency_data:
        return picture.convert("RGB")
    layer = picture.convert("RGBA")
    shades = layer.convert("L").histogram(mask=layer.getchannel("A"))
    light = any(shades[_DARKEST_LOST_ON_WHITE:]) and not any(shades[:_LIGHTEST_LOST_ON_DARK])
    ground = Pillow.new("RGB", layer.size, (32, 32, 32) if light else "white")
    ground.paste(layer, mask=layer)
    return ground


def file_digest(path: Path | str) -> str:
    return digest_of_file(path, _DIGITS)


def keep_image(data: bytes, folder: Path) -> Path:
    """The bytes are not decoded, and so not checked."""
    suffix = next((suffix for start, suffix in _SUFFIXES.items() if data.startswith(start)), "")
    path = folder / (digest(data, _DIGITS) + suffix)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    return path


def kept_beside(records: Path, image: Path) -> str:
    """The image's name from the folder of `records`. It is copied there first, so that the folder can move."""
    records = records.resolve()
    own = records.with_name(f"{records.stem}.images")
    return (image if image.parent == own else keep_image(image.read_bytes(), own)).relative_to(own.parent).as_posix()
