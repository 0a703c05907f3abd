"""Replacing text in a file while every other byte stays as it is."""

import re
from typing import NamedTuple

from ctxagent.agent.line_diff import encoding_of, nearest_text
from ctxagent.agent.tools.arguments import ToolError


class Replaced(NamedTuple):
    """`old_lines` and `new_lines` are 0-based."""

    data: bytes
    old_lines: range
    new_lines: range


def replace_once(data: bytes, old: str, new: str) -> Replaced:
    """Line ends in `old` match either kind, and those in `new` take the file's."""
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
