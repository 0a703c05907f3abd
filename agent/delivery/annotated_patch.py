"""A patch's hunks, each with the evidence for it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ctxagent.common.diffs import read_patch
from ctxagent.common.text import encodable
from ctxagent.store.trajectory import CheckedCitation, HunkEvidence


@dataclass(frozen=True)
class AnnotatedHunk:
    path: str
    diff: str
    citations: list[CheckedCitation]
    replies: list[str]


def annotate(patch: bytes, evidence: list[HunkEvidence]) -> Iterator[AnnotatedHunk]:
    by_path = defaultdict(list)
    for item in evidence:
        by_path[item.path].append(item)
    for file in read_patch(patch):
        if not file.hunks:  # A move, a new mode, an empty file or a binary one.
            moved = by_path[file.old_path] if file.old_path and file.old_path != file.path else []
            yield _annotated(file.path, file.header.partition("\n")[2], by_path[file.path] + moved)
            continue
        own = sorted(by_path[file.path], key=_line)
        for hunk in file.hunks:
            first = bisect_left(own, hunk.new_start, key=_line)
            last = bisect_right(own, hunk.new_start + max(1, hunk.new_count), key=_line)
            yield _annotated(file.path, hunk.text, own[first:last])


def describe_region(citation: CheckedCitation) -> str:
    """Name a cited region, in the pixels of the user's own file."""
    return "region [{:g}, {:g}, {:g}, {:g}]".format(*region) if (region := citation.in_file or citation.region) else ""


def _annotated(path: str, diff: str, evidence: list[HunkEvidence]) -> AnnotatedHunk:
    citations = dict.fromkeys(citation for item in evidence for citation in item.citations)
    replies = dict.fromkeys(item.reply for item in evidence)
    return AnnotatedHunk(path, encodable(diff).rstrip("\r\n"), list(citations), list(replies))


def _line(item: HunkEvidence) -> int:
    return item.line
