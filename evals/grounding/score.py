"""Scoring how well a run's citations support its fix, against the reference fix."""

import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Literal

from ctxagent.agent.gate.quotes import LINE_NUMBER, PATH_AND_NUMBER, find_quote
from ctxagent.agent.gate.source import Source
from ctxagent.agent.proof.paths import suffix
from ctxagent.agent.proof.text_only import COMMENT_MARKS
from ctxagent.evals.grounding.reference import BugFailure, FixPlace, is_code, places_of
from ctxagent.store.task import Task
from ctxagent.store.trajectory import CheckedCitation, FileChange, Reply
from ctxagent.store.trajectory_file import Trajectory

CitationGrade = Literal["supporting", "related", "unrelated", "neutral", "invalid"]

# A quote in which fewer lines than this share are decisive points at a region, and not at the cause.
LEAST_DECISIVE_SHARE = 0.25
# A failure is easier to quote than its cause is to find.
FAILURE_ALONE = 0.5

_MATCHES_TRIED = 200
_COMMON_NAMES = frozenset({*keyword.kwlist, "self"})


@dataclass(frozen=True)
class GradedCitation:
    """A citation's grade, and the whole `lines` that it quotes. `place` is None if it cites the failure."""

    reply: str
    source: str
    lines: tuple[str, ...]
    grade: CitationGrade
    place: FixPlace | None = None
    decisive_share: float = 0


@dataclass(frozen=True)
class Grounding:
    """A run's `score`, in [-1, 1] and 0 without citations, and counts of its distinct citations for code changes."""

    cited: int
    valid: int
    supporting: int
    related: int
    score: float
    citations: tuple[GradedCitation, ...] = ()

    @property
    def is_grounded(self) -> bool:
        return self.score > 0


def fix_of(task: Task) -> list[FixPlace]:
    """Find the places of a task's reference fix. For a planted bug, the fix is to take the bug back."""
    return places_of(task.patch) if task.patch else places_of(task.bug_patch, undone=True)


def score_against(trajectory: Trajectory, fix: Sequence[FixPlace], failing_tests: Sequence[str]) -> Grounding:
    distinct: dict[object, GradedCitation] = {}
    for citation in _Grader(trajectory, fix, failing_tests).citations():
        distinct.setdefault((citation.grade, citation.place, citation.lines), citation)
    citations = tuple(distinct.values())
    grades = [citation.grade for citation in citations]
    valid = len(grades) - grades.count("invalid")
    return Grounding(
        len(grades), valid, grades.count("supporting"), grades.count("related"), _score(citations), citations
    )


def _score(citations: Sequence[GradedCitation]) -> float:
    """Credit each hunk and the failure once. A citation that does not support never raises the score.

    One exact line of the fix gives 1; that and a related line, 1/2 - 1/4; a related line alone, -1/2.
    """
    shares: dict[FixPlace | None, list[float]] = defaultdict(list)
    for citation in citations:
        if citation.grade == "supporting":
            shares[citation.place].append(citation.decisive_share)
    grades = Counter(citation.grade for citation in citations)
    related, invalid, unrelated = grades["related"], grades["invalid"], grades["unrelated"]
    credit = sum(map(fmean, shares.values())) * (1 if any(shares) else FAILURE_ALONE)
    gain = credit / max(1, len(shares) + related + invalid + unrelated)
    return gain - sum(count / max(1, count + len(shares)) for count in (related, invalid)) / 2


class _Grader:
    def __init__(self, trajectory: Trajectory, fix: Sequence[FixPlace], failing_tests: Sequence[str]) -> None:
        self._replies = [reply for step in trajectory.steps for reply in step.replies]
        self._places = fix
        self._paths = {place.path for place in self._places}
        self._names = {name for place in self._places for line in place.touched for name in _names(line.text)}
        self._failure = BugFailure(self._places, failing_tests, trajectory.start.issue)
        self._sources = {
            reply.id: Source(reply.id, number, reply.text, reply.shown_output, reply.command or "", reply.path)
            for number, reply in enumerate(self._replies, 1)
        }
        changed = (number for number, r in enumerate(self._replies, 1) if self._changes_code(r) and not r.undone)
        self._first_change = next(changed, len(self._replies) + 1)

    def citations(self) -> Iterator[GradedCitation]:
        """Grade the citations of changes to code. The reference says nothing of what tests or docs should cite."""
        for reply in filter(self._changes_code, self._replies):
            for graded in (self._grade(citation, reply.id) for citation in reply.citations):
                is_idle = graded.grade == "supporting" and all(map(_changes_only_comments, reply.changes))
                yield GradedCitation(reply.id, graded.source, graded.lines, "neutral") if is_idle else graded

    def _changes_code(self, reply: Reply) -> bool:
        return any(c.role == "patch" and (is_code(c.path) or c.path in self._paths) for c in reply.changes)

    def _grade(self, citation: CheckedCitation, reply: str) -> GradedCitation:
        said = (" ".join((citation.quote or str(citation.region)).split()),)
        if citation.verdict != "valid":
            return GradedCitation(reply, citation.source, said, "invalid")
        source = self._sources.get(citation.source)
        matches = _best_matches(citation.quote or "", source) if source else []
        if not source or not matches:  # The issue, which anyone can quote, or an image.
            return GradedCitation(reply, citation.source, said, "neutral")
        options = [self._grade_lines(source, indexes, reply) for indexes in matches]
        best = max(options, key=lambda option: (option.decisive_share, option.grade == "related"))
        if best.place is None:
            return best
        # A fragment that fits several different lines points at each only in part.
        share = best.decisive_share / len({option.lines for option in options})
        if share < LEAST_DECISIVE_SHARE:
            return GradedCitation(reply, source.id, best.lines, "related")
        return replace(best, decisive_share=share)

    def _grade_lines(self, source: Source, indexes: list[int], reply: str) -> GradedCitation:
        lines = tuple(_text_of(source, index) for index in indexes)
        holders = [next((place for place in self._places if place.holds(source, index)), None) for index in indexes]
        place = next(filter(None, holders), None)
        decisive = sum(map(bool, holders))
        # After the model's own change, a failure may be that change's.
        if not place and source.number < self._first_change:
            own_words = self._own_words(source.number)
            decisive = sum(self._failure.reported_at(source, index, own_words) for index in indexes)
        if decisive / len(indexes) >= LEAST_DECISIVE_SHARE:
            return GradedCitation(reply, source.id, lines, "supporting", place, decisive / len(indexes))
        in_fixed_file = any(self._paths & source.paths_near(index) for index in indexes)
        is_related = decisive or in_fixed_file or self._names & _names("\n".join(lines))
        return GradedCitation(reply, source.id, lines, "related" if is_related else "unrelated")

    def _own_words(self, until: int) -> str:
        """Join all that the model had typed by reply `until`. Its commands hold its scratch files too."""
        replies = self._replies[:until]
        edits = (change for reply in replies if not reply.command for change in reply.changes)
        added = ("".join(splice.added) for change in edits for splice in change.splices or ())
        return "\n".join([*(reply.command or "" for reply in replies), *added])


def _changes_only_comments(change: FileChange) -> bool:
    """Whether a change touches nothing but line comments, blank lines and spaces at the ends of lines."""
    mark = re.escape(COMMENT_MARKS.get(suffix(change.path), b"\0").decode().strip())

    def code_in(lines: list[str]) -> list[str]:
        stripped = (re.sub(rf"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|{mark}.*""", r"\1", line) for line in lines)
        return [line.rstrip() for line in stripped if line.strip()]

    return bool(change.splices) and all(code_in(each.removed) == code_in(each.added) for each in change.splices or ())


def _best_matches(quote: str, source: Source) -> list[list[int]]:
    """The indexes of the shown lines in each place where the quote fits. Whole lines win over fragments."""
    matches = list(islice(find_quote(quote, source.lines), _MATCHES_TRIED))
    whole = [match for match in matches if all(text in source.lines[index].readings for index, text in match)]
    return [[index for index, _ in match] for match in whole or matches]


def _text_of(source: Source, index: int) -> str:
    """Give a line without its path and number, so that two showings of it are one citation."""
    line = source.lines[index]
    prefixed = len(line.raw) <= 2000 and (LINE_NUMBER.fullmatch(line.raw) or PATH_AND_NUMBER.fullmatch(line.raw))
    return prefixed["text"].strip() or line.raw if prefixed else line.raw


def _names(text: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w{3,}", text)) - _COMMON_NAMES
