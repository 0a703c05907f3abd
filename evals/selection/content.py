"""A message with its images loaded, and as the chat APIs take it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ctxagent.evals.selection.question import Message, parts_of
from ctxagent.store.images import data_url, load_image, read_image_bytes
from ctxagent.store.trajectory import Image

Content = str | list[dict[str, Any]]


def loaded_parts(message: Message) -> list[str | Image]:
    return [
        load_image(read_image_bytes(part), str(part)) if isinstance(part, Path) else part for part in parts_of(message)
    ]


def chat_content(message: Message) -> Content:
    return _content(message, lambda image: {"type": "image_url", "image_url": {"url": data_url(image)}})


def anthropic_content(message: Message) -> Content:
    def block(image: Image) -> dict[str, Any]:
        return {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.base64}}

    return _content(message, block)


def _content(message: Message, block: Callable[[Image], dict[str, Any]]) -> Content:
    if isinstance(message, str):
        return message
    # Anthropic refuses a block of blank text.
    parts = [part for part in loaded_parts(message) if not isinstance(part, str) or part.strip()]
    return [{"type": "text", "text": part} if isinstance(part, str) else block(part) for part in parts]
