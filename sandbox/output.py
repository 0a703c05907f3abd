"""Keeping the head and the tail of output of any length."""


class BoundedOutput:
    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()
        self._total = 0

    def add(self, chunk: bytes) -> None:
        self._total += len(chunk)
        room = self._half - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        del self._tail[: -self._half]

    def text(self) -> str:
        head, tail = bytes(self._head), bytes(self._tail)
        if len(head) + len(tail) == self._total:
            return _decode(head + tail)
        # Cut at line ends, so that half a line is not taken for a whole one.
        head = head[: head.rfind(b"\n", self._half // 2) + 1] or head
        tail = tail[tail.find(b"\n", 0, self._half // 2) + 1 :]
        left_out = self._total - len(head) - len(tail)
        return f"{_decode(head).removesuffix(chr(10))}\n[... {left_out:,} bytes left out ...]\n{_decode(tail)}"


def _decode(data: bytes) -> str:
    return data.decode(errors="replace").replace("\0", "\ufffd")
