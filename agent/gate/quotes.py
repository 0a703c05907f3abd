"""Reading output line by line, and finding a quote in it.

Indentation, blank lines and line-number prefixes are forgiven, and nothing else is.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ctxagent.agent.gate.tracker import bare

LINE_NUMBER = re.compile(r"(?P<number>\d+)(?:\t|[:-](?!\d)|\s*[|│→]|\s{2,})(?P<text>.*)")
PATH_AND_NUMBER = re.compile(r"(?P<path>[^:]+?)(?P<mark>[:-])(?P<number>\d+)(?P=mark)(?P<text>.*)")

_PREFIXED = (
    LINE_NUMBER,
    PATH_AND_NUMBER,
    re.compile(r"(?P<path>[^:]+):(?P<number>\d+):(?P<text>.*)"),
    re.compile(r"(?P<path>[^:]+\.\w+|[^:\s]+):(?P<text>.*)"),
    re.compile(r"(?P<path>\S+?\.\w+)-(?P<text>.*)"),
    re.compile(r"(?:[Ll]ine )?(?P<number>\d+):?\s(?P<text>.*)"),
    re.compile(r"\^?[0-9a-f]{7,40} .*?\(.*? (?P<number>\d+)\)(?P<text>.*)"),  # git blame
    re.compile(r"[-+><](?P<text>.*)"),  # A diff, or pytest's marker.
)
_NEXT_LINE_IS_FROM = re.compile(r'File "(?P<a>[^"]+)", line (?P<n>\d+)|(?P<b>\S+\.\w+):(?P<m>\d+)(?:: in \S+)?$')
_FOLLOWING_ARE_FROM = re.compile(r"\+\+\+ (?:b/)?(?P<a>[^\t]+)|==> (?P<b>.+) <==$")
_PRECEDING_ARE_FROM = re.compile(r"(?P<path>\S+\.py):\d+:(?: \w+)?$")  # The foot of a frame in pytest's report.
_FRAME_START = ("___", "_ _", "===")
_LONGEST_PREFIXED_LINE = 2000

SHORTEST_QUOTE = 8
Match = list[tuple[int, str]]
"""For each line of the quote: the index of the shown line that it is in, and the text that was found there."""


@dataclass
class ShownLine:
    raw: str
    readings: set[str]
    numbers: set[int] = field(default_factory=set)
    paths: set[str] = field(default_factory=set)


def read_output(output: str) -> list[ShownLine]:
    """The non-blank lines. A line that holds only its number counts as blank."""
    lines: list[ShownLine] = []
    heading: str | None = None
    frame_start = 0
    for raw in output.split("\n"):
        text = bare(raw)
        if not text or is_numbered_blank(raw):
            continue
        line = _read_line(text)
        if lines and (frame := _NEXT_LINE_IS_FROM.match(lines[-1].raw)):
            line.paths.add(frame["a"] or frame["b"])
            line.numbers.add(int(frame["n"] or frame["m"]))
        if found := _FOLLOWING_ARE_FROM.match(text):
            heading = found["a"] or found["b"]
        elif heading:
            line.paths.add(heading)
        if text.startswith(_FRAME_START):
            frame_start = len(lines) + 1
        elif frame_start and (foot := _PRECEDING_ARE_FROM.match(text)):
            for earlier in lines[frame_start:]:
                earlier.paths.add(foot["path"])
            frame_start = 0
        lines.append(line)
    return lines


def is_numbered_blank(raw: str) -> bool:
    return re.fullmatch(r"\s*\d+\t\s*|\d+[:-]\s*|\S+\.\w+([:-])\d+\1\s*", raw) is not None


def _read_line(text: str) -> ShownLine:
    line = ShownLine(text, {text})
    for pattern in _PREFIXED if len(text) <= _LONGEST_PREFIXED_LINE else (LINE_NUMBER,):
        found = pattern.fullmatch(text)
        # A second number may follow the first prefix, as after `nl file | grep -n word`.
        for match in filter(None, [found, found and LINE_NUMBER.fullmatch(bare(found["text"]))]):
            parts = match.groupdict()
            line.readings.add(bare(parts["text"]))
            line.numbers.update([int(parts["number"][:9])] if "number" in parts else [])
            line.paths.update([parts["path"]] if "path" in parts else [])
    for reading in list(line.readings):
        if reading.endswith("$"):  # cat -A
            line.readings.add(bare(reading[:-1].removesuffix("^M").replace("^I", "\t")))
    line.readings.discard("")
    return line


def find_quote(quote: str, lines: list[ShownLine]) -> Iterator[Match]:
    wanted = [readings_of(bare(line)) for line in quote.split("\n") if bare(line) and not is_numbered_blank(line)]
    if not wanted:
        return
    for start in range(len(lines) - len(wanted) + 1):
        match: Match = []
        for offset, readings in enumerate(wanted):
            line = lines[start + offset]
            text = _found_in(line, readings, first=offset == 0, last=offset == len(wanted) - 1)
            if text is None:
                break
            match.append((start + offset, text))
        else:
            whole = all(text in lines[index].readings for index, text in match)
            if whole or sum(len("".join(text.split())) for _, text in match) >= SHORTEST_QUOTE:
                yield match


def readings_of(text: str) -> list[str]:
    """Read a quoted line as it is, and then without each prefix that it may have."""
    prefixed = (pattern.fullmatch(text) for pattern in (LINE_NUMBER, PATH_AND_NUMBER) if len(text) <= 2000)
    return [text, *(bare(found["text"]) for found in prefixed if found and bare(found["text"]))]


def _found_in(line: ShownLine, readings: list[str], *, first: bool, last: bool) -> str | None:
    """Only the quote's first line may start inside a shown line, and only its last may end inside one."""
    number, _, rest = readings[0].partition(" ")
    if rest and number in map(str, line.numbers):  # The tab after the number, retyped as a space.
        readings = [*readings, rest.strip()]
    for text in readings:
        for shown in line.readings:
            if text == shown or (first and shown.endswith(text)) or (last and shown.startswith(text)):
                return text
            if first and last and text in shown:
                return text
    return None
