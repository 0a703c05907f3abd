"""Reading a line of output: its text under any prefix, its line number, and the file that it says it is from."""

import re
from dataclasses import dataclass, field

from ctxagent.agent.gate.ledger import bare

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
