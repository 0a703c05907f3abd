"""Reading a patch without applying it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@(.*)")
_NO_FILE = "/dev/null"
_NO_BYTE = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # Surrogates that escape nothing, as half an emoji leaves.


class DiffHunk(NamedTuple):
    """`heading` is the line that git found above it. `lines` keep their marks."""

    path: str
    is_new_file: bool
    old_start: int
    new_start: int
    heading: str
    lines: list[str]


def touched_paths(patch: str) -> list[str]:
    pairs = re.findall(r"(?m)^--- (?:a/)?([^\t\r\n]+).*\n\+\+\+ (?:b/)?([^\t\r\n]+)", patch)
    pairs += re.findall(r"(?m)^diff --git a/(\S+) b/(\S+)$", patch)
    return sorted({path for pair in pairs for path in pair} - {_NO_FILE})


def added_lines(patch: str) -> list[tuple[str, str]]:
    """Each added line, with its file."""
    added, path = [], ""
    for line in patch.split("\n"):
        if line.startswith("+++ "):
            path = line[4:].removeprefix("b/").partition("\t")[0]
        elif line.startswith("+"):
            added.append((path, line[1:]))
    return added


def patch_bytes(patch: str) -> bytes:
    """A patch of a file that is not UTF-8 travels through JSON with surrogate escapes. Its last newline may be lost."""
    text = _NO_BYTE.sub("\ufffd", patch.removesuffix("\n"))
    return text.encode(errors="surrogateescape") + b"\n" if patch.strip() else b""


def read_hunks(patch: str) -> Iterator[DiffHunk]:
    """A hunk's counts say where it ends, since a removed `-- comment` looks like a file's header."""
    old_path = path = ""
    lines = iter(patch.replace("\r\n", "\n").split("\n"))
    for line in lines:
        if line.startswith(("--- ", "+++ ")):
            name = re.sub(r"^[ab]/", "", line[4:].partition("\t")[0].strip().strip('"'))
            old_path, path = (name, name) if line[0] == "-" else (old_path, old_path if name == _NO_FILE else name)
        elif path and (header := _HUNK.match(line)):
            body, old, new = [], int(header[2] or 1), int(header[4] or 1)
            while (old > 0 or new > 0) and (text := next(lines, "cut off") or " ")[0] in " +-\\":
                if text[0] != "\\":
                    body.append(text)
                    old, new = old - (text[0] != "+"), new - (text[0] != "-")
            yield DiffHunk(path, old_path == _NO_FILE, int(header[1]), int(header[3]), header[5].strip(), body)
