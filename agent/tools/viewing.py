"""Showing a file to the model."""

from ctxagent.agent.line_diff import encoding_of, split_lines
from ctxagent.agent.tools.arguments import ToolError

MAX_FILE_BYTES = 20 << 20
LONGEST_LINE_SHOWN = 1000


def numbered_lines(data: bytes, start: int | None, end: int | None, max_chars: int) -> tuple[str, str]:
    """A heading, and as many of the lines as fit."""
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
