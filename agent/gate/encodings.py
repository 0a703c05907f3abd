"""Telling a file's encoding from its bytes. The answer is the same on every machine, and never a mere guess."""

import codecs
import re

from ctxagent.sandbox.line_diff import encoding_of

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_DECLARATIONS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rb"(?:[^\n]*\n)?[ \t]*(?:#|//|/\*|;|%|--)[^\n]*?coding[:=][ \t]*([-\w.]+)",  # Python, Ruby, Emacs and Vim.
        rb"""<\?xml[^>]*?encoding=["']([-\w.]+)""",
        rb"""@charset ["']([-\w.]+)""",
        rb"""\s*<(?s:.*?)\bmeta [^>]*?charset=["']?([-\w.]+)""",
    )
]
_ASCII = b"\t\n\r" + bytes(range(0x20, 0x7F)) + rb" \u0041"
_KANA = re.compile("[\u3041-\u3096\u30a1-\u30fc]{2}")
_SHIFT_TO_KANJI = b"\x1b$B"  # ISO-2022-JP, whose bytes are all ASCII.


def wide_encoding(data: bytes) -> str | None:
    """Return UTF-16 or UTF-32 in its byte order, if the file begins with that mark and is such text."""
    return next((name for mark, name in _MARKS.items() if data.startswith(mark) and _holds(data, name)), None)


def known_encoding(data: bytes) -> str | None:
    """Return the encoding that a byte-order mark, a declaration or the text itself shows. None if nothing does."""
    if wide := wide_encoding(data):
        return wide
    if _SHIFT_TO_KANJI in data:
        return None
    if not data.isascii() and encoding_of(data) == "utf-8":
        return "utf-8"
    if (declared := _declared(data)) and _holds(data, declared):
        return declared
    if data.isascii():
        return "utf-8"
    # Most bytes are valid in several East Asian encodings. Only Japanese has a sign of its own: runs of kana.
    return next((name for name in ("cp932", "euc_jp") if _holds(data, name) and _KANA.search(data.decode(name))), None)


def _declared(data: bytes) -> str | None:
    found = next(filter(None, (pattern.match(data[:1024]) for pattern in _DECLARATIONS)), None)
    try:
        name = codecs.lookup(found[1].decode()).name if found else None
        return name if name and _ASCII.decode(name) == _ASCII.decode() else None
    except (LookupError, ValueError):
        return None


def _holds(data: bytes, encoding: str) -> bool:
    """Whether the bytes are text in this encoding, and come out the same when that text is written again."""
    try:
        text = data.decode(encoding)
        return "\0" not in text[:8000] and text.encode(encoding) == data
    except ValueError:
        return False
