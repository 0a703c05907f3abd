"""A patch's hunks, each with the evidence for it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ctxagent.store.trajectory import CheckedCitation, HunkEvidence

_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2})|(.))")
_NAMED = {b"a": b"\a", b"b": b"\b", b"t": b"\t", b"n": b"\n", b"v": b"\v", b"f": b"\f", b"r": b"\r"}


@dataclass(frozen=True)
class AnnotatedHunk:
    path: str
    diff: str
    citations: list[CheckedCitation]
    replies: list[str]


def annotate(patch: bytes, evidence: list[HunkEvidence]) -> Iterator[AnnotatedHunk]:
    for section in re.split(rb"(?m)^(?=diff --git )", patch)[1:]:
        header, *hunks = re.split(rb"(?m)^(?=@@ -)", section)
        path = _path(header.partition(b"\n")[0])
        own = [item for item in evidence if item.path == path]
        # A new mode, an empty file or a binary one has no hunk.
        for hunk in hunks or [header.partition(b"\n")[2].partition(b"GIT binary patch")[0]]:
            span = re.match(rb"@@ -\S+ \+(\d+)(?:,(\d+))?", hunk)
            inside = [e for e in own if not span or 0 <= e.line - int(span[1]) <= max(1, int(span[2] or 1))]
            citations = dict.fromkeys(citation for item in inside for citation in item.citations)
            replies = dict.fromkeys(item.reply for item in inside)
            yield AnnotatedHunk(path, hunk.decode(errors="replace").rstrip("\r\n"), list(citations), list(replies))


def describe_region(citation: CheckedCitation) -> str:
    """In the pixels of the user's own file."""
    return "region [{:g}, {:g}, {:g}, {:g}]".format(*region) if (region := citation.in_file or citation.region) else ""


def _path(first_line: bytes) -> str:
    """From `diff --git a/PATH b/PATH`, where both are the same and may be quoted as in C."""
    names = first_line.removeprefix(b"diff --git ")
    name = names[len(names) // 2 + 1 :]
    if name.startswith(b'"'):
        name = _ESCAPE.sub(_unescaped, name[1:-1])
    return name[2:].decode(errors="surrogateescape")


def _unescaped(found: re.Match[bytes]) -> bytes:
    return bytes([int(found[1], 8)]) if found[1] else _NAMED.get(found[2], found[2])
