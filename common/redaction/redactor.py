"""Hiding secrets from the model, and from everything that is published."""

import base64
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from ctxagent.common.diffs import FileDiff, read_patch
from ctxagent.common.redaction import shapes
from ctxagent.common.redaction.shapes import Span
from ctxagent.common.redaction.values import is_secret
from ctxagent.common.text import REDACTED, SHORTEST_SECRET

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,40}[mK]")
_LEFT_OUT = re.compile(r"\[\.\.\. [^\[\]\n]{1,200} \.\.\.\]")
_BEFORE_A_CUT = re.compile(r"\s?\[\.\.\. |\.\.\.|…")
_AFTER_A_CUT = (" ...]\n", " ...] ", " ...]", "...", "…")
_TOKEN_CHARACTERS = re.compile(r"[A-Za-z0-9_+/-]{0,300}")
# Output is cut at a line's end, unless that line is at least this long.
_LONG_LINE = 100
_SHORTEST_FRAGMENT = 6
_MAX_KEY_LINES = 120
_MAX_BINARY_BYTES = 16 << 20
_BINARY_HUNK = re.compile(r"(?m)^(?:literal|delta) \d+\n((?:.+\n)+)")


class Redactor:
    """Hides secrets that it knows by value, and others by their shape.

    Give it whole texts, and shorten them afterwards: half of a token has no shape to know it by.
    """

    def __init__(self, values: Iterable[str] = (), *, hides_all_from_model: bool = False) -> None:
        lines = (line.strip() for value in values for line in value.splitlines())
        self.values = sorted({line for line in lines if is_secret(line) and not _is_framing(line)})
        self._spellings = {spelling for value in self.values for spelling in _spellings(value)}
        self._hides_all_from_model = hides_all_from_model

    def for_model(self, text: str) -> str:
        """Hide known values and vendors' tokens. A fixture's keys and passwords stay, unless `agent.redact` is set."""
        return self.for_publishing(text) if self._hides_all_from_model else _hidden(text, self._certain_secrets)

    def for_publishing(self, text: str) -> str:
        """Hide all that is or looks like a secret. Never give it a patch that is to be applied."""
        return _hidden(text, self._possible_secrets)

    def lines_for_publishing(self, lines: Iterable[str]) -> Iterator[str]:
        """`for_publishing` for a log as it is written. A key is held back until it ends."""
        held: list[str] = []
        for line in lines:
            held.append(line.rstrip("\n"))
            is_in_key = "-----BEGIN" in held[0] and "-----END" not in line and len(held) < _MAX_KEY_LINES
            if not is_in_key:
                yield self._log_entry(held)
                held = []
        if held:
            yield self._log_entry(held)

    def json_for_publishing(self, value: Any) -> Any:
        """Apply `for_publishing` to every string in a JSON value, before escapes can disguise a secret."""
        if isinstance(value, Mapping):
            return {self.json_for_publishing(key): self.field_for_publishing(key, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            # A file's lines may be a list's items, and no line of a private key looks like one by itself.
            key_lines = set(shapes.private_key_lines("\n".join(item for item in value if isinstance(item, str))))
            return [REDACTED if _is_key_line(item, key_lines) else self.json_for_publishing(item) for item in value]
        return self.for_publishing(value) if isinstance(value, str) else value

    def field_for_publishing(self, key: object, value: Any) -> Any:
        """`json_for_publishing` for the value of a field, whose name may show that it is a secret."""
        if isinstance(value, str) and SHORTEST_SECRET <= len(value) < 200:
            assignment = f'{key}: "{value}"'
            if (len(assignment) - len(value) - 1, len(assignment) - 1) in shapes.labelled_values(assignment):
                return REDACTED
        return self.json_for_publishing(value)

    def leak_in_patch(self, patch: bytes) -> str | None:
        """The first file to which a patch adds a known value, a vendor's token or a private key.

        One that its removed or context lines hold is the repository's already, and does not count.
        """
        sides = [(file.path, *_sides(file)) for file in read_patch(patch)]
        old = {secret for _, before, _ in sides for secret in self._secrets_in_file(before)}
        return next((path for path, _, after in sides if not old.issuperset(self._secrets_in_file(after))), None)

    def secret_in_patch(self, patch: bytes) -> str | None:
        """The first file in whose part of a patch `for_publishing` would hide something, even in a context line."""
        for file in read_patch(patch):
            texts = (*_sides(file), *(hunk.heading for hunk in file.hunks))
            if any(self.for_publishing(text) != text for text in texts):
                return file.path
        text = patch.decode(errors="replace")  # There may be text outside any file's part, as in a mailed patch.
        return "(no file)" if self.for_publishing(text) != text else None

    def _log_entry(self, lines: list[str]) -> str:
        """A progress display cuts long lines without a mark, so the end is taken for a cut."""
        return self.for_publishing("\n".join(lines) + "…").removesuffix("…") + "\n"

    def _certain_secrets(self, text: str) -> Iterator[Span]:
        yield from self._known_values(text)
        yield from self._halves_of_known_values(text)
        yield from _words_that_were_cut(text)
        yield from shapes.vendor_tokens(text)
        yield from shapes.elided_tokens(text)

    def _possible_secrets(self, text: str) -> Iterator[Span]:
        yield from self._certain_secrets(text)
        yield from shapes.likely_credentials(text)

    def _secrets_in_file(self, text: str) -> Iterator[str]:
        """A key counts line by line, so that it is the same key however it is indented or quoted."""
        yield from (text[start:end] for start, end in self._known_values(text))
        tokens = (text[start:end] for start, end in shapes.vendor_tokens(text))
        yield from (token for token in tokens if not shapes.is_masked(token))
        yield from shapes.private_key_lines(text)

    def _known_values(self, text: str) -> Iterator[Span]:
        for spelling in self._spellings:
            yield from ((start, start + len(spelling)) for start in _places(spelling, text))

    def _halves_of_known_values(self, text: str) -> Iterator[Span]:
        """The start of a value before an ellipsis, and the end of one after it."""
        if "..." not in text and "…" not in text:
            return
        for value in self.values:
            for start in _places(value[:_SHORTEST_FRAGMENT], text):
                end = start + _common_length(value, text[start : start + len(value)])
                if _BEFORE_A_CUT.match(text, end):
                    yield start, end
            for place in _places(value[-_SHORTEST_FRAGMENT:], text):
                end = place + _SHORTEST_FRAGMENT
                start = end - _common_length(value[::-1], text[max(end - len(value), 0) : end][::-1])
                if text.endswith(_AFTER_A_CUT, 0, start):
                    yield start, end


def redact_secrets(text: str) -> str:
    """Hide secrets by their shape alone, so that the result is the same on every machine."""
    return Redactor().for_publishing(text)


def redact_values(value: Any) -> Any:
    """Apply `redact_secrets` to every string in a JSON value."""
    return Redactor().json_for_publishing(value)


def _hidden(text: str, find: Callable[[str], Iterator[Span]]) -> str:
    if len(text) < SHORTEST_SECRET:
        return text
    # `grep --color` puts escapes into the middle of a token.
    if "\x1b" in text and any(find(plain := _COLOUR.sub("", text))):
        text = plain
    parts, done = [], 0
    for start, end in sorted(find(text)):
        if start >= done:
            parts += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join(parts) + text[done:]


def _words_that_were_cut(text: str) -> Iterator[Span]:
    """Where a limit on output fell inside a line, the word on either side may be half of a token."""
    for cut in _LEFT_OUT.finditer(text):
        before, after = max(cut.start() - 1, 0), cut.end() + 1
        if length := _length_of_cut_word(text[max(before - 300, 0) : before][::-1]):
            yield before - length, before
        if length := _length_of_cut_word(text[after : after + 300]):
            yield after, after + length


def _length_of_cut_word(outwards: str) -> int:
    """`outwards` is the text that leads away from the cut."""
    word = found[0] if (found := _TOKEN_CHARACTERS.match(outwards)) else ""
    is_long_line = len(outwards.partition("\n")[0]) >= _LONG_LINE
    is_mixed = sum(any(map(kind, word)) for kind in (str.isdigit, str.islower, str.isupper)) > 1
    return len(word) if is_long_line and is_mixed and len(word) >= _SHORTEST_FRAGMENT else 0


def _is_key_line(item: object, key_lines: set[str]) -> bool:
    """Whether it is a line of a key and little else. A text that holds a whole key is redacted as a text."""
    return isinstance(item, str) and len(item) < 200 and not key_lines.isdisjoint(shapes.KEY_LINE.findall(item))


def _common_length(one: str, other: str) -> int:
    differences = (at for at, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, min(len(one), len(other)))


def _places(part: str, text: str) -> Iterator[int]:
    start = text.find(part)
    while start >= 0:
        yield start
        start = text.find(part, start + len(part))


def _spellings(value: str) -> Iterator[str]:
    """A value as it is, in JSON, in a URL, and in base64 at each of the three offsets that it can have there."""
    data = value.encode(errors="replace")
    yield from (value, json.dumps(value)[1:-1], quote(data, safe=""))
    for offset in range(3):
        yield base64.b64encode(bytes(offset) + data).decode()[(offset * 4 + 2) // 3 : (offset + len(data)) * 4 // 3]


def _is_framing(line: str) -> bool:
    """Whether a line of a value, such as a key's heading or a field of a JSON file, is common to all of its kind."""
    return line.startswith("-----") or (
        line.startswith('"') and '": ' in line and not any(shapes.likely_credentials(line))
    )


def _sides(file: FileDiff) -> tuple[str, str]:
    """What a patch shows of a file before it and after it, with the file's name."""
    lines = [line for hunk in file.hunks for line in hunk.lines]
    before = [file.old_path or "", *(line[1:] for line in lines if line[0] != "+")]
    after = [file.new_path or "", *(line[1:] for line in lines if line[0] != "-")]
    if file.is_binary:
        for side, hunk in zip((after, before), _BINARY_HUNK.findall(file.text), strict=False):
            side.append(_inflated(hunk))
    return "\n".join(before), "\n".join(after)


def _inflated(hunk: str) -> str:
    """The bytes of a binary hunk, without the NULs that UTF-16 puts between letters."""
    try:
        packed = base64.b85decode("".join(line[1:] for line in hunk.splitlines()))
        return zlib.decompressobj().decompress(packed, _MAX_BINARY_BYTES).replace(b"\0", b"").decode(errors="replace")
    except (ValueError, zlib.error):  # Git could not apply it either.
        return ""
