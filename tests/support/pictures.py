"""Simple scenes whose answer can be read back from their pixels."""

import base64
import io
import json

from PIL import Image, ImageDraw, ImageStat


def scene(colour, ground=(90, 140, 90), size=(300, 200)):
    """A ball of that colour, whose middle is at a quarter of the width and half the height."""
    picture, (width, height) = Image.new("RGB", size, ground), size
    pen = ImageDraw.Draw(picture)
    pen.rectangle((0.6 * width, 0.2 * height, 0.9 * width, 0.8 * height), "black")
    pen.circle((width / 4, height / 2), height / 8, colour)
    return picture


def colour_of(picture):
    x, y = picture.width // 4, picture.height // 2
    levels = ImageStat.Stat(picture.convert("RGB").crop((x - 2, y - 2, x + 2, y + 2))).mean
    return ("red", "green", "blue")[levels.index(max(levels))]


def encoded(picture, kind="png", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def pictures_in(content):
    """Of a message in OpenAI's form or Anthropic's."""
    texts = [part.get("source", {}).get("data") or part.get("image_url", {}).get("url") for part in content]
    return [Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2]))) for text in texts if text]


def save_pool(folder, *rows):
    """Each row's `image` is a picture or bytes, and is saved beside the file."""
    folder.mkdir(exist_ok=True)
    with (folder / "pool.jsonl").open("w") as file:
        for number, row in enumerate(rows):
            image = row["image"]
            (folder / f"{number}.png").write_bytes(image if isinstance(image, bytes) else encoded(image))
            print(json.dumps({"question": "What colour is the ball?", **row, "image": f"{number}.png"}), file=file)
    return folder / "pool.jsonl"
