"""A patch's hunks, each with the evidence for it."""

import itertools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ctxagent.agent.proof.statements import SUPPORT_WORDS
from ctxagent.common.diffs import read_patch
from ctxagent.common.text import encodable
from ctxagent.store.trajectory import CheckedCitation, HunkEvidence, HunkSupport, Support

Placed = HunkEvidence | HunkSupport


@dataclass(frozen=True)
class AnnotatedHunk:
    path: str
    diff: str
    citations: list[CheckedCitation]
    replies: list[str]
    support: list[Support]
    """What stands behind the hunk's parts, with the worst news first."""


def annotate(
    patch: bytes, evidence: Sequence[HunkEvidence], support: Sequence[HunkSupport] = ()
) -> Iterator[AnnotatedHunk]:
    by_path: defaultdict[str, list[Placed]] = defaultdict(list)
    for item in itertools.chain[Placed](evidence, support):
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
            whole = [item for item in own[: min(first, 2)] if not item.line]
            yield _annotated(file.path, hunk.text, whole + own[first:last])


def describe_region(citation: CheckedCitation) -> str:
    """Name a cited region, in the pixels of the user's own file."""
    return "region [{:g}, {:g}, {:g}, {:g}]".format(*region) if (region := citation.in_file or citation.region) else ""


def _annotated(path: str, diff: str, items: list[Placed]) -> AnnotatedHunk:
    evidence = [item for item in items if isinstance(item, HunkEvidence)]
    citations = dict.fromkeys(citation for item in evidence for citation in item.citations)
    replies = dict.fromkeys(item.reply for item in evidence)
    found = {item.support for item in items if isinstance(item, HunkSupport)}
    support = [kind for kind in SUPPORT_WORDS if kind in found]
    return AnnotatedHunk(path, encodable(diff).rstrip("\r\n"), list(citations), list(replies), support)


def _line(item: Placed) -> int:
    return item.line
