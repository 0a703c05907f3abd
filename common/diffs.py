"""The one reader of unified diffs, with or without git's headers. It never raises, whatever state a patch is in."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@(.*)")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2})|(.))")
_NAMED_ESCAPES = {b"a": b"\a", b"b": b"\b", b"t": b"\t", b"n": b"\n", b"v": b"\v", b"f": b"\f", b"r": b"\r"}
_NO_FILE = "/dev/null"
_NO_BYTE = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # Surrogates that escape nothing, as half an emoji leaves.


class DiffHunk(NamedTuple):
    """One hunk. `heading` is the line that git found above it.

    `lines` keep their marks, and lose their line ends and the remarks about those. `text` is the hunk as it stands.
    """

    path: str
    is_new_file: bool
    old_start: int
    new_start: int
    new_count: int
    heading: str
    lines: list[str]
    text: str


@dataclass
class FileDiff:
    """What a patch does to one file. A path is None where the file does not exist, and a mode where none is stated.

    `header` is the text above the hunks, without any binary content, and `text` is the file's whole part of the patch.
    """

    old_path: str | None = None
    new_path: str | None = None
    old_mode: int | None = None
    new_mode: int | None = None
    old_blob: str | None = None
    """Git's id of the content that the patch was made against. It may be abbreviated."""
    is_copy: bool = False
    is_binary: bool = False
    lacks_content: bool = False
    """The patch only says that a binary file differs, so it cannot be applied."""
    header: str = ""
    hunks: list[DiffHunk] = field(default_factory=list)
    text: str = ""

    @property
    def path(self) -> str:
        return self.new_path or self.old_path or ""


def read_patch(patch: str | bytes) -> list[FileDiff]:
    """Split a patch into its files. Bytes that are not UTF-8 become surrogate escapes, as in file names."""
    text = patch.decode(errors="surrogateescape") if isinstance(patch, bytes) else patch
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    files, at = [], 0
    while at < len(lines):
        if lines[at].startswith("diff --git ") or _names_files(lines, at):
            file, at = _read_file(lines, at)
            files.append(file)
        else:
            at += 1
    return files


def read_hunks(patch: str | bytes) -> Iterator[DiffHunk]:
    return (hunk for file in read_patch(patch) for hunk in file.hunks if hunk.path)


def touched_paths(patch: str | bytes) -> list[str]:
    """Every path that the patch reads or writes, and so both ends of a move."""
    return sorted({path for file in read_patch(patch) for path in (file.old_path, file.new_path) if path})


def added_lines(patch: str | bytes) -> list[tuple[str, str]]:
    """Each added line, with its file."""
    return [(hunk.path, line[1:]) for hunk in read_hunks(patch) for line in hunk.lines if line[0] == "+"]


def patch_bytes(patch: str) -> bytes:
    """Encode a patch that travelled through JSON, where it has surrogate escapes and may have lost its last newline."""
    return _encoded(patch.removesuffix("\n")) + b"\n" if patch.strip() else b""


def _read_file(lines: list[str], start: int) -> tuple[FileDiff, int]:
    """The file whose part begins at `start`, and the line after that part."""
    file, at = FileDiff(), start
    if lines[at].startswith("diff --git "):
        file.old_path, file.new_path = _git_names(_bare(lines[at]).removeprefix("diff --git "))
        at += 1
        while at < len(lines) and _read_git_header(_bare(lines[at]), file):
            at += 1
    if _names_files(lines, at):
        old, new = _stated_name(lines[at]), _stated_name(lines[at + 1])
        # A move's own lines are exact, where these may or may not have a prefix.
        if at == start or None in (old, new) or file.old_path == file.new_path:
            file.old_path, file.new_path = old, new
        at += 2
    file.header = "".join(lines[start:at])
    file.is_binary |= at < len(lines) and _bare(lines[at]) == "GIT binary patch"
    while at < len(lines) and not lines[at].startswith("diff --git ") and not _names_files(lines, at):
        if numbers := _HUNK.match(lines[at]):
            hunk, at = _read_hunk(lines, at, numbers, file)
            file.hunks.append(hunk)
        else:
            at += 1
    file.text = "".join(lines[start:at])
    return file, at


def _read_git_header(line: str, file: FileDiff) -> bool:
    """Note what one of git's extended header lines says. False if `line` is none."""
    if found := re.fullmatch(r"(old|new|new file|deleted file) mode ([0-7]{6})", line):
        if found[1].startswith("new"):
            file.new_mode = int(found[2], 8)
        else:
            file.old_mode = int(found[2], 8)
        if found[1] == "new file":
            file.old_path = None
        elif found[1] == "deleted file":
            file.new_path = None
    elif found := re.fullmatch(r"(rename|copy) (from|to) (.+)", line):
        file.is_copy = found[1] == "copy"
        if found[2] == "from":
            file.old_path = _unquoted(found[3])
        else:
            file.new_path = _unquoted(found[3])
    elif found := re.fullmatch(r"index ([0-9a-f]+)\.\.[0-9a-f]+(?: ([0-7]{6}))?", line):
        file.old_blob = found[1] if found[1].strip("0") else None
        if found[2]:
            file.old_mode = file.new_mode = int(found[2], 8)
    elif line.startswith("Binary files ") and line.endswith(" differ"):
        file.is_binary = file.lacks_content = True
    else:
        return line.startswith(("similarity index ", "dissimilarity index ", "index "))
    return True


def _read_hunk(lines: list[str], start: int, numbers: re.Match[str], file: FileDiff) -> tuple[DiffHunk, int]:
    """A hunk's counts say where it ends, since a removed `-- comment` looks like a file's header."""
    old, new_count = int(numbers[2] or 1), int(numbers[4] or 1)
    body, new, at = [], new_count, start + 1
    while at < len(lines):
        line = _bare(lines[at]) or " "  # Editors strip the one space of an empty line.
        if line[0] != "\\":
            if line[0] not in " +-" or (old <= 0 and new <= 0):
                break
            body.append(line)
            old, new = old - (line[0] != "+"), new - (line[0] != "-")
        at += 1
    starts, text = (int(numbers[1]), int(numbers[3])), "".join(lines[start:at])
    return DiffHunk(file.path, file.old_path is None, *starts, new_count, numbers[5].strip(), body, text), at


def _names_files(lines: list[str], at: int) -> bool:
    return at + 1 < len(lines) and lines[at].startswith("--- ") and lines[at + 1].startswith("+++ ")


def _stated_name(line: str) -> str | None:
    """The path of a `---` or `+++` line. A tab ends it, and a date may follow."""
    quoted = re.match(_QUOTED, line[4:])
    name = _unquoted(quoted[0]) if quoted else _bare(line)[4:].partition("\t")[0]
    return None if name == _NO_FILE else _without_prefix(name)


def _git_names(names: str) -> tuple[str, str]:
    """The two paths of a `diff --git` line. With spaces they are ambiguous, unless they are the same."""
    middle = len(names) // 2
    old, new = _without_prefix(_unquoted(names[:middle])), _without_prefix(_unquoted(names[middle + 1 :]))
    if old != new and (space := re.search(r' (?="?b/)', names) or re.search(" ", names)):
        return _without_prefix(_unquoted(names[: space.start()])), _without_prefix(_unquoted(names[space.end() :]))
    return old, new


def _without_prefix(name: str) -> str:
    return name[2:] if name.startswith(("a/", "b/")) else name


def _unquoted(name: str) -> str:
    """Git quotes an unusual name as C does."""
    if len(name) < 2 or not name[0] == name[-1] == '"':
        return name
    return _ESCAPE.sub(_unescaped, _encoded(name[1:-1])).decode(errors="surrogateescape")


def _unescaped(found: re.Match[bytes]) -> bytes:
    return bytes([int(found[1], 8)]) if found[1] else _NAMED_ESCAPES.get(found[2], found[2])


def _encoded(text: str) -> bytes:
    return _NO_BYTE.sub("\ufffd", text).encode(errors="surrogateescape")


def _bare(line: str) -> str:
    return line.removesuffix("\n").removesuffix("\r")
