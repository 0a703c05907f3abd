"""Showing a file's lines to the model, and replacing text while every other byte stays as it is."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ctxagent.agent.gate.encodings import known_encoding, wide_encoding
from ctxagent.agent.gate.look_alikes import same_words, unseen_differences
from ctxagent.agent.tools.arguments import ToolError
from ctxagent.sandbox.line_diff import nearest_text, split_lines

MAX_FILE_BYTES = 20 << 20
LONGEST_LINE_SHOWN = 1000

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
# In these, the second byte of a character may look like ASCII.
_DOUBLE_BYTE = ("cp932", "gb18030", "big5hkscs", "cp949", "iso2022_jp")


class _Decoded(NamedTuple):
    """A file whose encoding is not known is read as Latin-1, which turns every byte into a character and back."""

    text: str
    encoding: str
    is_known: bool


def is_text(data: bytes) -> bool:
    return b"\0" not in data[:8000] or wide_encoding(data) is not None


def _decode(data: bytes) -> _Decoded:
    if not is_text(data):
        raise ToolError("This is a binary file. Inspect it with `bash`.")
    encoding = known_encoding(data)
    return _Decoded(data.decode(encoding or "latin-1"), encoding or "latin-1", encoding is not None)


def numbered_lines(
    data: bytes, start: int | None, end: int | None, max_chars: int, place: tuple[int, int] | None = None
) -> tuple[str, str]:
    """Show as many of a file's lines as fit, with their numbers. Returns a heading and the lines.

    Only the start of a long line is shown, unless it is the only one asked for. `place` is the 1-based number of one
    line, and the column from which to show it.
    """
    lines = split_lines(_decode(data).text.removeprefix("\ufeff"))
    width = max(max_chars - 200, max_chars // 2)  # The marks need room too.
    width = width if start and start == end else min(width, LONGEST_LINE_SHOWN)
    columns = dict([place] if place else [])
    return listing(
        lines, start, end, max_chars, lambda line, number: _part_of(line, number, max(columns.get(number, 1), 1), width)
    )


def listing(
    lines: list[str], start: int | None, end: int | None, max_chars: int, show: Callable[[str, int], str]
) -> tuple[str, str]:
    """Number the lines from `start` to `end`, for as long as they fit. `show` is given each line and its number."""
    first = max(start or 1, 1)
    last = min(end if end and end > 0 else len(lines), len(lines))
    if not lines:
        return "empty", ""
    if first > last:
        raise ToolError(f"No lines lie in that range. The file has {len(lines)}, and `start` counts from 1.")
    shown: list[str] = []
    for number in range(first, last + 1):
        text = show(lines[number - 1].rstrip("\r\n"), number)
        max_chars -= len(text) + 6
        if shown and max_chars < 0:
            break
        shown.append(f"{number}\t{text}")
    reached = first + len(shown) - 1
    more = f" (go on with start={reached + 1})" if reached < last else ""
    return f"lines {first}-{reached} of {len(lines)}{more}", "\n".join(shown)


def _part_of(line: str, number: int, column: int, width: int) -> str:
    if column > max(len(line), 1):
        raise ToolError(f"Line {number} has only {len(line):,} characters, and `column` counts from 1.")
    stop = column - 1 + width
    before = f"[... {column - 1:,} characters left out ...] " if column > 1 else ""
    how = f"go on with start={number}, column={stop + 1}"
    after = f" [... {len(line) - stop:,} characters left out: {how} ...]" if stop < len(line) else ""
    return before + line[column - 1 : stop] + after


class Replaced(NamedTuple):
    """`old_lines` span all matches. `new_lines` and `column` are those of the first. All three are 0-based."""

    data: bytes
    old_lines: range
    new_lines: range
    column: int = 0
    matches: int = 1


def replace(data: bytes, old: str, new: str, *, everywhere: bool = False) -> Replaced:
    """Replace the one place that holds `old`, or each such place.

    The line ends of `old` match either kind, and those of `new` take the file's.
    """
    decoded = _decode(data)
    text, pattern = decoded.text, pattern_of(old)
    if not (matches := list(pattern.finditer(text))):
        raise ToolError(f"`old` is not in the file. It must match exactly, indentation included.{_hint(old, text)}")
    found = matches[0]
    if not everywhere and (again := next_match(pattern, found)):
        first, second = (text.count("\n", 0, match.start()) + 1 for match in (found, again))
        more = f", and at {len(matches) - 2:,} more places" if len(matches) > 2 else ""
        raise ToolError(
            f"`old` occurs more than once, at lines {first} and {second}{more}. Include more of the text around it, "
            "or set `replace_all`."
        )
    if not decoded.is_known:
        _check_blind_edit(data, matches, old, new)
    try:
        edited = pattern.sub(lambda match: with_line_ends_at(match, new), text).encode(decoded.encoding)
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        message = f"The file is in {decoded.encoding}, which cannot hold {character!r}. Write it as an escape."
        raise ToolError(message) from None
    if edited == data:
        raise ToolError("`new` is the same as `old`, so nothing would change.")
    start, column = text.count("\n", 0, found.start()), found.start() - text.rfind("\n", 0, found.start()) - 1
    last = lines_from(text.count("\n", 0, matches[-1].start()), old)
    return Replaced(edited, range(start, last.stop), lines_from(start, new), column, len(matches))


def new_file(text: str) -> bytes:
    """Encode a new file as UTF-8, or in the encoding that its first lines declare."""
    encoding = known_encoding(text.encode("ascii", errors="ignore")) or "utf-8"
    try:
        return text.encode(encoding)
    except UnicodeEncodeError as error:
        raise ToolError(f"The text declares {encoding}, which cannot hold {error.object[error.start]!r}.") from None


def pattern_of(old: str) -> re.Pattern[str]:
    return re.compile(r"\r?\n".join(map(re.escape, re.split(r"\r?\n", old))))


def next_match(pattern: re.Pattern[str], found: re.Match[str]) -> re.Match[str] | None:
    """Find a second match, which may overlap the first. It would be the same one if it began between CR and LF."""
    return pattern.search(found.string, found.start() + (2 if found[0].startswith("\r\n") else 1))


def with_line_ends_at(found: re.Match[str], new: str) -> str:
    if "\n" not in new:
        return new
    line_end = re.compile(r"\r?\n")
    nearest = line_end.search(found.string, found.start()) or line_end.search(found.string)
    return line_end.sub("\r\n", new) if nearest and nearest[0] == "\r\n" else new


def lines_from(start: int, text: str) -> range:
    return range(start, start + text.removesuffix("\n").count("\n") + 1)


def _hint(old: str, text: str) -> str:
    alike = same_words(old, text)
    differences = unseen_differences(old, alike) if alike else ""
    nearest = None if differences else nearest_text(old, text.replace("\r\n", "\n").split("\n"))
    # The nearest lines are cut short, and what was meant may lie past the cut.
    if alike and not (nearest and same_words(old, nearest)):
        nearest = alike.replace("\r\n", "\n")
    elif nearest:
        differences = unseen_differences(old.strip(), nearest.strip())
    if differences:
        differences += " In JSON, U+00A0 for example is written \\u00a0."
    return f"{differences} The nearest text is:\n{nearest}" if nearest else " `view` the file first."


def _check_blind_edit(data: bytes, matches: list[re.Match[str]], old: str, new: str) -> None:
    """Refuse an edit that could corrupt a file whose encoding is not known. Bytes that `old` matched may be copied."""
    unknown = "The file is not UTF-8, and nothing in it says which encoding it has"
    if foreign := [run for run in _NOT_ASCII.findall(new) if run not in _NOT_ASCII.findall(old)]:
        raise ToolError(
            f"{unknown}, so it cannot hold {foreign[0][0]!r} safely. Write it as an escape, or change the "
            "file with a script that names the encoding."
        )
    for encoding in (encoding for encoding in _DOUBLE_BYTE if _decodes(data, encoding)):
        for offset in (offset for match in matches for offset in match.span()):
            before = data[data.rfind(b"\n", 0, offset) + 1 : offset]
            is_shifted = before.rfind(b"\x1b$") > before.rfind(b"\x1b(")
            if is_shifted or not _decodes(before, encoding):
                raise ToolError(f"{unknown}, and `old` may begin or end inside a character. Give whole lines.")


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True
