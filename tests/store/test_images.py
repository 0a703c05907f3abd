import io
import random
import struct
import zlib

import pytest
from PIL import Image, ImageFile

from ctxagent.common.errors import InputError
from ctxagent.store import images

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def saved(picture, kind="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def marked(size=(64, 32), box=(0, 0, 16, 16)):
    picture = Image.new("RGB", size, BLUE)
    picture.paste(RED, box)
    return picture


def near(pixel, colour):
    return all(abs(a - b) < 30 for a, b in zip(pixel, colour, strict=True))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_each_format_gives_the_same_picture(kind):
    picture = images.open_picture(saved(marked(), kind), "shot")
    assert (picture.mode, picture.size) == ("RGB", (64, 32))
    assert near(picture.getpixel((4, 4)), RED) and near(picture.getpixel((50, 20)), BLUE)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_as_a_viewer_turns_it_and_loses_its_metadata(kind, orientation):
    from PIL import ImageOps

    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = orientation, "the owner"
    data = saved(marked(), kind, exif=exif)
    picture = images.open_picture(data, "photo")
    assert picture.tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB").tobytes()
    assert not images.picture_of(images.load_image(data, "photo")).getexif() and not picture.getexif()


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
@pytest.mark.parametrize("ink", [(0, 0, 0), WHITE])
def test_what_is_drawn_on_a_clear_ground_stays_visible(kind, ink):
    drawing = Image.new("RGBA", (32, 32), (*ink, 0))
    drawing.paste((*ink, 255), (0, 0, 16, 16))
    picture = images.open_picture(saved(drawing, kind), "plot")
    assert near(picture.getpixel((4, 4)), ink) and not near(picture.getpixel((28, 28)), ink)


def test_a_dark_themes_plot_keeps_its_white_labels():
    drawing = Image.new("RGBA", (32, 32))
    drawing.paste("white", (0, 0, 4, 4))
    drawing.paste("cyan", (8, 8, 24, 24))
    assert not near(images.open_picture(saved(drawing), "plot").getpixel((28, 28)), WHITE)


def test_sixteen_bits_are_scaled_and_not_clipped():
    deep = Image.frombytes("I;16", (4, 1), struct.pack("<4H", 0, 0x4000, 0x8000, 0xFFFF))
    greys = [images.open_picture(saved(deep, **options), "scan").convert("L") for options in ({}, {"transparency": 0})]
    assert [list(grey.tobytes()) for grey in greys] == [[0, 64, 128, 255], [255, 64, 128, 255]]


def test_a_region_of_a_scaled_image_finds_its_place_in_the_file():
    image = images.load_image(saved(marked((4000, 2000), (1000, 500, 2000, 1000))), "wide.png")
    assert image.scaled_from == (4000, 2000) and image.width * image.height <= images.MOST_PIXELS_SHOWN
    region = (image.width / 4, image.height / 4, image.width / 2, image.height / 2)
    assert images.unscaled(image, region) == (1000, 500, 2000, 1000)
    assert near(images.picture_of(images.crop(image, region)).resize((1, 1)).getpixel((0, 0)), RED)


def claiming(width, height):
    data = saved(marked())
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (claiming(8000, 8000), "over 50,000,000 pixels"),
        (claiming(100_000, 100_000), "over 50,000,000 pixels"),
        (saved(marked()) + bytes(images.MAX_IMAGE_BYTES), "over 20 MB"),
        (saved(marked())[:-30], "damaged or incomplete"),
        (saved(marked(), "BMP"), "not a PNG, JPEG, WebP or GIF"),
        (b"", "not a PNG, JPEG, WebP or GIF"),
    ],
    ids=["large", "bomb", "heavy", "cut", "bmp", "empty"],
)
def test_a_bad_image_is_refused_by_name_before_it_is_decoded(data, said, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("It was decoded."))
    with pytest.raises(InputError, match=f"shot.png .*{said}"):
        images.open_picture(data, "shot.png")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_random_damage_gives_a_picture_or_a_refusal(kind):
    rng, whole, refused = random.Random(0), saved(marked(), kind), 0
    for _ in range(60):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(16, len(whole))])])
        data[rng.randrange(12, len(data))] = rng.randrange(256)
        try:
            assert images.open_picture(bytes(data), "shot").mode == "RGB"
        except InputError:
            refused += 1
    assert refused
