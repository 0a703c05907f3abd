"""Showing a file's lines to the model, and replacing text while every other byte stays as it is."""

import re
from typing import NamedTuple

from ctxagent.agent.tools.arguments import ToolError
from ctxagent.sandbox.line_diff import encoding_of, nearest_text, split_lines

MAX_FILE_BYTES = 20 << 20
LONGEST_LINE_SHOWN = 1000


def numbered_lines(data: bytes, start: int | None, end: int | None, max_chars: int) -> tuple[str, str]:
    """Show as many of a file's lines as fit, with their numbers. Returns a heading and the lines."""
    if b"\0" in data[:8000]:
        raise ToolError("This is a binary file. Inspect it with `bash`.")
    lines = split_lines(data.decode(encoding_of(data)).removeprefix("\ufeff"))
    first = max(start or 1, 1)
    last = min(end if end and end > 0 else len(lines), len(lines))
    if not lines:
        return "empty", ""
    if first > last:
        raise ToolError(f"No lines lie in that range. The file has {len(lines)}, and `start` counts from 1.")
    shown: list[str] = []
    for number in range(first, last + 1):
        text = lines[number - 1].rstrip("\r\n")
        if len(text) > LONGEST_LINE_SHOWN:
            text = f"{text[:LONGEST_LINE_SHOWN]} [... {len(text) - LONGEST_LINE_SHOWN:,} characters left out ...]"
        max_chars -= len(text) + 6
        if shown and max_chars < 0:
            break
        shown.append(f"{number}\t{text}")
    reached = first + len(shown) - 1
    more = f" (go on with start={reached + 1})" if reached < last else ""
    return f"lines {first}-{reached} of {len(lines)}{more}", "\n".join(shown)


class Replaced(NamedTuple):
    """`old_lines` and `new_lines` are 0-based."""

    data: bytes
    old_lines: range
    new_lines: range


def replace_once(data: bytes, old: str, new: str) -> Replaced:
    """Replace the one place that holds `old`. Its line ends match either kind, and those of `new` take the file's."""
    encoding = encoding_of(data)
    text = data.decode(encoding)
    pattern = re.compile(r"\r?\n".join(map(re.escape, re.split(r"\r?\n", old))))
    found = pattern.search(text)
    if found is None:
        nearest = nearest_text(old, text.replace("\r\n", "\n").split("\n"))
        hint = f" The nearest text is:\n{nearest}" if nearest else " `view` the file first."
        raise ToolError(f"`old` is not in the file. It must match exactly, indentation included.{hint}")
    # The second search would find the same place again if it began between a CR and its LF.
    if again := pattern.search(text, found.start() + (2 if found[0].startswith("\r\n") else 1)):
        first, second = (text.count("\n", 0, match.start()) + 1 for match in (found, again))
        raise ToolError(
            f"`old` occurs more than once, at lines {first} and {second}. Include more of the lines around."
        )
    line_end = re.search(r"\r?\n", text[found.start() :]) or re.search(r"\r?\n", text)
    if line_end and line_end[0] == "\r\n":
        new = re.sub(r"\r?\n", "\r\n", new)
    try:
        edited = (text[: found.start()] + new + text[found.end() :]).encode(encoding)
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        raise ToolError(f"The file is not UTF-8 and cannot hold {character!r}. Write it as an escape.") from None
    if edited == data:
        raise ToolError("`new` is the same as `old`, so nothing would change.")
    start = text.count("\n", 0, found.start())
    return Replaced(edited, _lines_from(start, old), _lines_from(start, new))


def _lines_from(start: int, text: str) -> range:
    return range(start, start + text.removesuffix("\n").count("\n") + 1)
