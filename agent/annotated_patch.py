"""A patch's hunks, each with the evidence for it."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ctxagent.store.trajectory import CheckedCitation, HunkEvidence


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
        name = codecs.decode(name[1:-1], "unicode_escape").encode("latin-1")
    return name[2:].decode(errors="surrogateescape")
