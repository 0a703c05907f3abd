"""Keeping the head and the tail of a command's output, as it reads on a terminal."""

import codecs
import re
from typing import NamedTuple

from ctxagent.common.terminal import Terminal

CUT_MARK = re.compile(r"\[\.\.\. ([\d,]+) bytes left out \.\.\.\]")


class Shortened(NamedTuple):
    """`missing` holds the 1-based numbers of the lines that are not in `text`, or not whole."""

    text: str
    missing: range


class BoundedOutput:
    """Keeps `limit` bytes of an output of any length. Unless it is `raw`, escapes and redrawn text do not count."""

    def __init__(self, limit: int, *, raw: bool = False) -> None:
        self._half = limit // 2
        self._terminal = None if raw else Terminal()
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._head = bytearray()
        self._tail = bytearray()
        self._total = 0

    def add(self, chunk: bytes) -> None:
        if self._terminal:
            chunk = self._terminal.write(self._decoder.decode(chunk)).encode(errors="surrogateescape")
        self._total += len(chunk)
        room = self._half - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        del self._tail[: -self._half]

    def text(self) -> str:
        screen = self._terminal.screen() if self._terminal else ""
        rest = screen.encode(errors="surrogateescape") + self._decoder.getstate()[0]
        kept = bytes(self._head + self._tail) + rest
        return _shortened(kept, self._half, self._total + len(rest) - len(kept)).text


def shorten(text: str, limit: int) -> Shortened:
    """Cut the middle out of a text of over `limit` bytes. If it was cut there before, the new mark counts that too."""
    data, half = text.encode(), limit // 2
    earlier = CUT_MARK.search(text, half, max(0, len(text) - half))
    lost = int(earlier[1][:20].replace(",", "") or 0) - len(earlier[0]) - 1 if earlier else 0
    return _shortened(data, half, max(0, lost))


def _shortened(data: bytes, half: int, lost: int) -> Shortened:
    """`lost` bytes are gone from the middle of `data` already."""
    if len(data) + lost <= 2 * half:
        return Shortened(_decode(data), range(0))
    # Cut at line ends, so that half a line is not taken for a whole one.
    head, tail = data[:half], data[-half:]
    head = head[: head.rfind(b"\n", half // 2) + 1] or head
    tail = tail[tail.find(b"\n", 0, half // 2) + 1 :]
    mark = f"[... {len(data) + lost - len(head) - len(tail):,} bytes left out ...]"
    missing = range(head.count(b"\n") + 1, data.count(b"\n", 0, len(data) - len(tail) - 1) + 2)
    return Shortened("\n".join([_decode(head).removesuffix("\n"), mark, _decode(tail)]), missing)


def _decode(data: bytes) -> str:
    return data.decode(errors="replace").replace("\0", "\ufffd")
