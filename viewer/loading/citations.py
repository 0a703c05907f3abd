"""Where each quote stands in what the model was shown. The gate's own matcher finds it."""

import itertools
from collections.abc import Iterator, Sequence

from ctxagent.agent.delivery.annotated_patch import annotate
from ctxagent.agent.gate.quotes import ShownLine, find_quote, read_output
from ctxagent.agent.gate.tracker import bare
from ctxagent.store.trajectory import CheckedCitation, HunkEvidence, HunkSupport
from ctxagent.viewer.loading.scope import Scope
from ctxagent.viewer.records import CallView, Evidence, HunkView, Span

_MATCHES_LIT = 20


class CitationLocator:
    """Finds quotes in the text of their sources, and gives each distinct citation one number."""

    def __init__(self, sources: Sequence[CallView], scope: Scope) -> None:
        self._sources = {source.id: source for source in sources}
        self._clean = scope.clean
        self._lines: dict[str, tuple[list[ShownLine], list[int]]] = {}
        self._located: dict[object, Evidence] = {}
        self._numbers = itertools.count(1)

    def locate(self, citation: CheckedCitation) -> Evidence:
        source, verdict, region = citation.source, citation.verdict, citation.region
        key = source, verdict, citation.quote, region
        if key not in self._located:
            quote = self._clean(citation.quote or "")
            matches = self._find(quote, source) if source in self._sources and verdict != "unknown_source" else []
            spans = tuple(span for match in matches for span in match)
            number = next(self._numbers)
            self._located[key] = Evidence(number, self._clean(source), verdict, quote, region, spans, len(matches))
        return self._located[key]

    def hunks(self, patch: bytes, evidence: list[HunkEvidence], support: Sequence[HunkSupport] = ()) -> list[HunkView]:
        hunks = []
        for hunk in annotate(patch, evidence, support):
            diff = self._clean(hunk.diff)
            found = list(map(self.locate, hunk.citations)) or list(itertools.islice(self._sightings(diff), 1))
            hunks.append(HunkView(hunk.path, diff, found, hunk.replies, hunk.support))
        return hunks

    def _sightings(self, diff: str) -> Iterator[Evidence]:
        """Yield the places where the model was shown the first lines that a hunk removes."""
        blocks = itertools.groupby(diff.split("\n"), lambda line: line.startswith("-"))
        removed = next(([line[1:] for line in lines] for is_removed, lines in blocks if is_removed), [])
        longest, quote = max(map(bare, removed), key=len, default=""), "\n".join(removed)
        for source in self._sources.values():
            if longest and source.tool != "issue" and longest in source.text and (seen := self._find(quote, source.id)):
                spans = tuple(span for match in seen for span in match)
                yield Evidence(next(self._numbers), source.id, "seen", quote, None, spans, len(seen))

    def _find(self, quote: str, source: str) -> list[list[Span]]:
        text = self._sources[source].text
        if source not in self._lines:
            self._lines[source] = _placed_lines(self._sources[source])
        lines, starts = self._lines[source]
        matches = itertools.islice(find_quote(quote, lines), _MATCHES_LIT)
        return [[_span(text, starts[index], found) for index, found in match] for match in matches]


def _placed_lines(source: CallView) -> tuple[list[ShownLine], list[int]]:
    """The lines that the gate reads, and where each begins in the source's text."""
    at, end = source.output
    output = source.text[at:end]
    lines = read_output(output)
    starts: list[int] = []
    for raw in output.split("\n"):
        if len(starts) < len(lines) and bare(raw) == lines[len(starts)].raw:
            starts.append(at)
        at += len(raw) + 1
    return lines, starts


def _span(text: str, start: int, found: str) -> Span:
    """Locate `found` in its line, or take the whole line if the gate read it through `cat -A` or the like."""
    end = text.find("\n", start)
    line = text[start : len(text) if end < 0 else end].rstrip()
    at = len(line) - len(found) if line.endswith(found) else line.find(found)
    return (start, start + len(line)) if at < 0 else (start + at, start + at + len(found))
