"""Which line of which file each line of a reply shows.

A record holds no files, so this goes by what the reply says, by what its command asked for, and by the lines that the
patch shows. Where those leave it open, it names less, and does not guess.
"""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from ctxagent.agent.gate.source import paths_named_in
from ctxagent.common import shell_text
from ctxagent.common.diffs import FileDiff
from ctxagent.sandbox.files import relative
from ctxagent.viewer.records import CallView

_LONGEST_PREFIX = 400
_SHORTEST_LANDMARK = 8
_GIT_CONTEXT = 3

_NUMBER = re.compile(r" *(\d{1,7})(?:\t|:|-(?!\d)| *[|│→])")
_REFERENCE = re.compile(r"(?P<path>[^\s:]*[A-Za-z][^\s:]*\.\w+):(?P<line>\d{1,7})(?::|$)")
_FOUND = (
    re.compile(r"(?P<path>[^\s:]+?\.\w+)-(?P<line>\d{1,7})-"),
    re.compile(r"(?!\d+[:-]\D)(?P<path>[^\s:][^:\t]*):(?P<line>\d{1,7}):"),
    re.compile(r"(?!\d+[:-])(?P<path>[^\s:]+\.\w+):(?P<line>)"),
)
_FRAME = re.compile(r' *File "(?P<path>[^"<]+)", line (?P<line>\d{1,7})')
_HEADING = re.compile(r"[\s=#*<>\[-]*(?:(?i:file):? )?(?P<path>\w[^=<>\]]*?|[./][^=<>\]]+?):?[\s=#*<>\]-]*")
_HUNK = re.compile(r"@@ -(\d{1,7})\S* \+(\d{1,7})")
_STATUS = re.compile(r"(\[o\d+\] )?exit code \d+|<returncode>.*|<output>|OBSERVATION:")
_CUT = re.compile(r"\[\.\.\. .* \.\.\.\]|<(response clipped|elided_chars)>")

_SEARCHES = ("grep", "egrep", "fgrep", "rg")
_PRINTERS = ("cat", "nl", "head", "tail", "sed", *_SEARCHES)
_SILENT = ("cd", "set", "export", "source", "true", "for", "pushd", "mkdir")


class Place(NamedTuple):
    path: str
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path


class KnownFile(NamedTuple):
    """What a patch shows of a file before it: the numbers of some lines by their text, and perhaps its length."""

    numbers: Mapping[str, int]
    length: int | None


@dataclass(frozen=True)
class _Part:
    """What one program of a command line prints: at most `length` lines of `path`, from its line `first`.

    Without a path, it is the `text` of an `echo`, or output of which nothing is known.
    """

    path: str = ""
    first: int | None = None
    length: int | None = None
    is_numbered: bool = False
    text: str | None = None


def known_file(file: FileDiff) -> KnownFile:
    numbered = [
        (line[1:].strip(), number)
        for hunk in file.hunks
        for number, line in enumerate((line for line in hunk.lines if line[0] != "+"), hunk.old_start)
    ]
    times = Counter(text for text, _ in numbered)
    numbers = {text: number for text, number in numbered if times[text] == 1 and len(text) >= _SHORTEST_LANDMARK}
    # Git gives a hunk less context below only where the file ends.
    marks = "".join(line[0] for line in file.hunks[-1].lines) if numbered else ""
    reaches_end = " " in marks and not marks.endswith(" " * _GIT_CONTEXT)
    return KnownFile(numbers, numbered[-1][1] if reaches_end else None)


def places_of_lines(call: CallView, known: Mapping[str, KnownFile]) -> dict[int, Place]:
    """Place the lines of a reply, by their indexes. `known` must leave out files that earlier calls have changed."""
    lines = [line[:_LONGEST_PREFIX].rstrip() for line in call.text.rstrip().split("\n")]
    if path := call.arguments.get("path") or call.arguments.get("file_path"):
        return {at: Place(relative(path), number) for at, line in enumerate(lines) if (number := _number(line))}
    command = call.arguments.get("command") or call.arguments.get("cmd", "")
    parts, named = _parts(command), paths_named_in(command)
    known = {path: file for path, file in known.items() if _is_named(path, named)}
    is_search = re.search(rf"\b({'|'.join(_SEARCHES)})\b", command) is not None
    places: dict[int, Place] = {}
    # The surer ways come later, and overrule the others, unless they only know less.
    for at, place in itertools.chain(
        _by_elimination(lines, parts),
        _by_landmarks(lines, known),
        _by_order(lines, parts, known),
        _by_headings(lines, parts, named),
        _in_diffs(lines),
        _by_prefixes(lines, is_search=is_search),
    ):
        if place.line or at not in places or places[at].path != place.path:
            places[at] = place
    return places


def _number(line: str) -> int | None:
    return int(found[1]) if (found := _NUMBER.match(line)) else None


def _is_named(path: str, named: set[str]) -> bool:
    return path in named or any(fnmatchcase(path, pattern) for pattern in named if "*" in pattern)


def _parts(command: str) -> list[_Part]:
    parts: list[_Part] = []
    folder, piped = "", 0
    for program, *arguments in shell_text.simple_commands(command):
        before = len(parts)
        options = "".join(word for word in arguments if re.match(r"-\w", word))
        is_redirected = any(re.match(r"1?>(?!&)", word) for word in arguments)
        if program == "cd" and arguments:
            folder = posixpath.join(folder, arguments[0])
        elif program in _SILENT or is_redirected or (program == "sed" and "i" in options):
            continue
        elif program == "echo":
            is_plain = not options and not re.search(r"[$\\\n]", text := " ".join(arguments))
            parts.append(_Part(length=1, text=text.strip()) if is_plain else _Part(text=""))
        elif program not in _PRINTERS or (program in _SEARCHES and re.search("[rR]", options)):
            parts.append(_Part())
        else:
            shape, paths = _printed(program, arguments, options)
            if paths[1:] and program in ("cat", "nl", "sed"):  # These count on from one file into the next.
                shape = _Part(first=None if program == "sed" else 1)
            if paths:
                parts += [replace(shape, path=relative(posixpath.join(folder, path))) for path in paths]
            else:  # It filters what comes down a pipe.
                parts[piped:] = [_filtered(part, shape, is_alone=len(parts) == piped + 1) for part in parts[piped:]]
                continue
        piped = before
    return parts


def _filtered(source: _Part, shape: _Part, *, is_alone: bool) -> _Part:
    if is_alone and source.first == 1 and source.length is None:
        return replace(shape, path=source.path, is_numbered=source.is_numbered or shape.is_numbered)
    return _Part(source.path, is_numbered=source.is_numbered and not shape.is_numbered)


def _printed(program: str, arguments: list[str], options: str) -> tuple[_Part, list[str]]:
    """Say which lines a program prints of each file, and of which files."""
    operands = [word for word in arguments if not re.fullmatch(r"-.*|\+?\d+|\d?[<>].*", word, re.DOTALL)]
    said = " ".join(arguments)
    if program in _SEARCHES:
        return _Part(is_numbered="n" in options), operands[1:]
    if program == "sed":
        span = re.fullmatch(r"(\d{1,7})(?:,(\d{1,7}))?p", operands[0]) if operands else None
        first, last = (int(span[1]), int(span[2] or span[1])) if span else (None, 0)
        return _Part(first=first, length=last - first + 1 if first else None), operands[1:]
    if program == "head":
        count = re.search(r"(?:^| )-(?:n ?)?(\d{1,7})\b", said)
        return _Part(first=1, length=int(count[1]) if count else None if options else 10), operands
    if program == "tail":
        return _Part(first=int(start[1]) if (start := re.search(r"\+(\d{1,7})", said)) else None), operands
    return _Part(first=1, is_numbered=program == "nl" or "n" in options), operands


def _first_of_output(lines: Sequence[str]) -> int:
    return next((at for at, line in enumerate(lines) if not _STATUS.fullmatch(line)), len(lines))


def _is_one_file(part: _Part) -> bool:
    return bool(part.path) and not re.search(r"[*?${]", part.path)


def _by_elimination(lines: Sequence[str], parts: Sequence[_Part]) -> Iterator[tuple[int, Place]]:
    """If a command prints nothing but files, each line is from one of them."""
    files = [part for part in parts if part.text is None]
    if files and all(map(_is_one_file, files)):
        paths = list(dict.fromkeys(part.path for part in files))
        is_numbered = len(paths) == 1 and all(part.is_numbered for part in files)
        for at in range(_first_of_output(lines), len(lines)):
            yield at, Place(" or ".join(paths), _number(lines[at]) if is_numbered else None)


def _by_landmarks(lines: Sequence[str], known: Mapping[str, KnownFile]) -> Iterator[tuple[int, Place]]:
    """Place the lines that stand once in the reply, and once in what the patch shows."""
    texts = [(line[found.end() :] if (found := _NUMBER.match(line)) else line).strip() for line in lines]
    times = Counter(texts)
    for at, text in enumerate(texts):
        holders = [Place(path, file.numbers[text]) for path, file in known.items() if text in file.numbers]
        if len(holders) == times[text] == 1:
            yield at, holders[0]


def _by_order(
    lines: Sequence[str], parts: Sequence[_Part], known: Mapping[str, KnownFile]
) -> Iterator[tuple[int, Place]]:
    """Place the lines of files that were printed one after another, with nothing to tell them apart."""
    landmarks = dict(_by_landmarks(lines, known))
    starts = _starts(lines, parts, landmarks, known)
    for index, part in enumerate(parts):
        if _is_one_file(part) and starts.get(index, -1) >= 0:
            counted = dict(
                _counted(lines, range(starts[index], min(starts.get(index + 1, len(lines)), len(lines))), part)
            )
            # Where its end is not known, the part reaches at least to the last landmark that bears the count out.
            agreeing = (at for at, place in landmarks.items() if counted.get(at) == place)
            last = len(lines) if index + 1 in starts else max(agreeing, default=-1)
            yield from ((at, place) for at, place in counted.items() if at <= last)


def _starts(
    lines: Sequence[str], parts: Sequence[_Part], landmarks: Mapping[int, Place], known: Mapping[str, KnownFile]
) -> dict[int, int]:
    """Find the line at which each part begins, as far as that can be known."""
    top = _first_of_output(lines)
    lengths = [part.length or 0 for part in parts]
    if all(lengths) and sum(lengths) == len(lines) - top:
        return dict(enumerate(itertools.accumulate(lengths, initial=top)))
    numbers = [(at, number) for at, line in enumerate(lines) if (number := _number(line))]
    # The numbers of a search skip ahead within a file, and those of a range of lines do not.
    are_ranges = all(part.first for part in parts)
    steps = ((at, number - last) for (_, last), (at, number) in itertools.pairwise(numbers))
    restarts = [at for at, step in steps if step < 1 or (are_ranges and step > 1)]
    if all(part.is_numbered for part in parts) and len(restarts) + 1 == len(parts):
        return dict(enumerate([top, *restarts, len(lines)]))
    starts, is_cut = {0: top, len(parts): len(lines)}, any(map(_CUT.search, lines))
    for index, part in enumerate(parts):
        since = max(start for earlier, start in starts.items() if earlier <= index)
        if part.text and part.text in lines[since:]:
            starts[index] = lines.index(part.text, since)
            starts[index + 1] = starts[index] + 1
        elif part.first and not is_cut:
            own = {
                at - place.line + part.first
                for at, place in landmarks.items()
                if place.line and place.path == part.path
            }
            if index not in starts and len(own) == 1 and min(own) >= since:
                starts[index] = min(own)
            if index in starts and part.length is None and part.path in known and (length := known[part.path].length):
                starts.setdefault(index + 1, starts[index] + length - part.first + 1)
    return starts


def _counted(lines: Sequence[str], indexes: range, part: _Part) -> Iterator[tuple[int, Place]]:
    first = part.first
    for count, at in enumerate(indexes):
        first = None if _CUT.search(lines[at]) else first
        yield at, Place(part.path, _number(lines[at]) if part.is_numbered else first and first + count)


def _by_headings(lines: Sequence[str], parts: Sequence[_Part], named: set[str]) -> Iterator[tuple[int, Place]]:
    """Place the lines under a file's name, as `head` prints it, or as an `echo` does."""
    files = [part for part in parts if part.path]
    has_echo = any(part.text is not None for part in parts)
    headings = {}
    for at, line in enumerate(lines):
        if line.startswith("==> ") and line.endswith(" <=="):
            headings[at] = relative(line[4:-4])
        elif has_echo and (found := _HEADING.fullmatch(line)):
            path = relative(found["path"])
            if "." in path and " " not in path and _is_named(path, named):
                headings[at] = path
    ends_with_a_file = bool(parts) and (parts[-1].path or parts[-1].text is not None or not files)
    for start, end in itertools.pairwise([*headings, *([len(lines)] if ends_with_a_file else [])]):
        path = headings[start]
        part = next((part for part in files if "$" in part.path or fnmatchcase(path, part.path)), _Part())
        yield from _counted(lines, range(start + 1, end), replace(part, path=path))


def _in_diffs(lines: Sequence[str]) -> Iterator[tuple[int, Place]]:
    path, old, new = "", 0, 0
    for at, line in enumerate(lines):
        if line.startswith("+++ "):
            path, old, new = line[4:].partition("\t")[0].removeprefix("b/"), 0, 0
        elif path and (hunk := _HUNK.match(line)):
            old, new = int(hunk[1]), int(hunk[2])
        elif new and line[:1] in ("", " ", "+", "-"):
            yield at, Place(path, old if line[:1] == "-" else new)
            old, new = old + (line[:1] != "+"), new + (line[:1] != "-")
        elif not line.startswith("\\"):
            old = new = 0


def _by_prefixes(lines: Sequence[str], *, is_search: bool) -> Iterator[tuple[int, Place]]:
    """Place the lines that say where they are from: a search's results, a compiler's remarks and a trace's frames."""
    patterns = (_FRAME, *(_FOUND if is_search else ()), _REFERENCE)
    failing: list[int] = []
    for at, line in enumerate(lines):
        if found := next(filter(None, (pattern.match(line) for pattern in patterns)), None):
            place = Place(relative(found["path"]), int(found["line"]) if found["line"] else None)
            is_frame = found.re is _FRAME or line[found.end() :].startswith(" in ")
            # pytest marks the failing line and its error, and names their place below them.
            yield from ((index, place) for index in ([at, at + 1] if is_frame else [*failing, at]))
            failing = []
        elif line.startswith(">   ") or (failing and line.startswith("E ")):
            failing.append(at)
