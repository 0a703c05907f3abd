"""Reading a patch without applying it."""

import re


def touched_paths(patch: str) -> list[str]:
    pairs = re.findall(r"(?m)^--- (?:a/)?([^\t\r\n]+).*\n\+\+\+ (?:b/)?([^\t\r\n]+)", patch)
    pairs += re.findall(r"(?m)^diff --git a/(\S+) b/(\S+)$", patch)
    return sorted({path for pair in pairs for path in pair} - {"/dev/null"})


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
    return patch.removesuffix("\n").encode(errors="surrogateescape") + b"\n" if patch.strip() else b""
