"""SHA-256 digests in hexadecimal. Stored ids, splits and cache keys are made of these, so they must not change."""

import hashlib
import os


def digest(data: bytes | str, digits: int = 64) -> str:
    """The digest of bytes, or of text in UTF-8."""
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:digits]


def digest_of_value(value: object, digits: int = 64) -> str:
    """The digest of strings, numbers and containers of those, as `ascii` writes them."""
    return digest(ascii(value), digits)


def digest_of_file(path: str | os.PathLike[str], digits: int = 64) -> str:
    hashed = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # hashlib's own reader sets up a large buffer for each small file.
        while block := file.read(1 << 16):
            hashed.update(block)
    return hashed.hexdigest()[:digits]
