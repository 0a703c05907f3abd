"""Image files named by their content, so that each is kept once and a name never changes its meaning."""

import hashlib
from pathlib import Path

from ctxagent.store.home import write_atomically

_SUFFIXES = {b"\x89PNG": ".png", b"\xff\xd8": ".jpg", b"RIFF": ".webp", b"GIF8": ".gif"}
_DIGITS = 24


def file_digest(path: Path | str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # hashlib's own reader sets up a large buffer for each file.
        while block := file.read(1 << 16):
            digest.update(block)
    return digest.hexdigest()[:_DIGITS]


def keep_image(data: bytes, folder: Path) -> Path:
    """The bytes are not decoded, and so not checked."""
    suffix = next((suffix for start, suffix in _SUFFIXES.items() if data.startswith(start)), "")
    path = folder / (hashlib.sha256(data).hexdigest()[:_DIGITS] + suffix)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    return path


def kept_beside(records: Path, image: Path) -> str:
    """The image's name from the folder of `records`. It is copied there first, so that the folder can move."""
    records = records.resolve()
    own = records.with_name(f"{records.stem}.images")
    return (image if image.parent == own else keep_image(image.read_bytes(), own)).relative_to(own.parent).as_posix()
