"""Where each quote stands in what the model was shown. The gate's own matcher finds it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ctxagent.agent.delivery.annotated_patch import annotate
from ctxagent.agent.gate.quotes import ShownLine, find_quote, read_output
from ctxagent.agent.gate.tracker import bare
from ctxagent.common.diffs import read_patch
from ctxagent.store.trajectory import CheckedCitation, HunkEvidence, PatchVerdict
from ctxagent.viewer.loading.edits import Edit
from ctxagent.viewer.loading.labels import TestLabels, file_labels
from ctxagent.viewer.loading.places import Place, known_file, places_of_lines
from ctxagent.viewer.loading.scope import Scope
from ctxagent.viewer.records import CallView, Evidence, HunkView, Label, Span

_MATCHES_LIT = 20


class CitationLocator:
    """Finds quotes in the text of their sources, and gives each distinct citation one number.

    `sources` are in the order in which they were shown. The run's `patch` helps to tell which file a line is from.
    """

    def __init__(self, sources: Sequence[CallView], scope: Scope, patch: bytes = b"") -> None:
        self._sources = {source.id: source for source in sources}
        self._clean = scope.clean
        self._known = {file.old_path: known_file(file) for file in read_patch(patch) if file.old_path}
        self._lines: dict[str, tuple[list[ShownLine], list[int]]] = {}
        self._places: dict[str, dict[int, Place]] = {}
        self._located: dict[object, Evidence] = {}
        self._numbers = itertools.count(1)

    def locate(self, citation: CheckedCitation) -> Evidence:
        source, verdict, region = citation.source, citation.verdict, citation.region
        key = source, verdict, citation.quote, region
        if key not in self._located:
            quote = self._clean(citation.quote or "")
            matches = self._find(quote, source) if source in self._sources and verdict != "unknown_source" else []
            evidence = Evidence(next(self._numbers), self._clean(source), verdict, quote, region)
            self._located[key] = self._placed(evidence, matches)
        return self._located[key]

    def cite(self, call: CallView, citations: Sequence[CheckedCitation]) -> None:
        """Give a call its citations, in place of the argument that held them."""
        call.evidence = list(map(self.locate, citations))
        if call.evidence:
            call.arguments.pop("evidence", None)

    def hunks(
        self, patch: bytes, evidence: Sequence[HunkEvidence] = (), verdict: PatchVerdict | None = None
    ) -> list[HunkView]:
        files, verdict = read_patch(patch), verdict or PatchVerdict()
        tests, hunks = TestLabels(files, verdict.changed_tests), []
        parts = ((file, hunk) for file in files for hunk in file.hunks or (None,))
        for (file, part), hunk in zip(parts, annotate(patch, evidence, verdict.hunks), strict=True):
            diff = self._clean(hunk.diff) if part else ""
            found = list(map(self.locate, hunk.citations)) or list(itertools.islice(self._sightings(diff), 1))
            labels = self._cleaned(file_labels(file)), self._cleaned(tests.of(part) if part else ())
            hunks.append(HunkView(self._clean(hunk.path), diff, found, hunk.replies, hunk.support, *labels))
        return hunks

    def edit(self, edit: Edit, citations: Mapping[str, Sequence[CheckedCitation]]) -> HunkView:
        """Show an edit of a run that has not ended, given the `citations` of each call."""
        cited = dict.fromkeys(self.locate(citation) for call in edit.calls for citation in citations[call])
        labels = self._cleaned([Label("bad" if edit.label == "deleted" else "plain", edit.label)] if edit.label else [])
        return HunkView(self._clean(edit.path), self._clean(edit.diff), list(cited), edit.calls, file_labels=labels)

    def _cleaned(self, labels: Iterable[Label]) -> list[Label]:
        return [Label(tone, self._clean(text)) for tone, text in labels]

    def _placed(self, evidence: Evidence, matches: list[list[Span]]) -> Evidence:
        if not matches:
            return evidence
        source = self._sources[evidence.source]
        if source.id not in self._places:
            earlier = itertools.takewhile(lambda other: other is not source, self._sources.values())
            changed = {path for other in earlier if not other.undone for path in other.changed}
            known = {path: file for path, file in self._known.items() if path not in changed}
            self._places[source.id] = places_of_lines(source, known)
        found = (self._places[source.id].get(source.text.count("\n", 0, match[0][0])) for match in matches)
        places = tuple(dict.fromkeys(self._clean(str(place)) for place in found if place))
        return replace(evidence, spans=tuple(itertools.chain(*matches)), matches=len(matches), places=places)

    def _sightings(self, diff: str) -> Iterator[Evidence]:
        """Yield the places where the model was shown the first lines that a hunk removes."""
        blocks = itertools.groupby(diff.split("\n"), lambda line: line.startswith("-"))
        removed = next(([line[1:] for line in lines] for is_removed, lines in blocks if is_removed), [])
        longest, quote = max(map(bare, removed), key=len, default=""), "\n".join(removed)
        for source in self._sources.values():
            may_show = longest and source.tool not in ("issue", "patch") and longest in source.text
            if may_show and (seen := self._find(quote, source.id)):
                yield self._placed(Evidence(next(self._numbers), source.id, "seen", quote), seen)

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
