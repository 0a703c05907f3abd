"""Whether a citation is true: shown, still current, and not the model's own words."""

import re
from dataclasses import dataclass
from functools import cached_property

from ctxagent.agent.gate.line_parts import LONG_LINE
from ctxagent.agent.gate.look_alikes import same_words, unseen_differences
from ctxagent.agent.gate.quotes import SHORTEST_QUOTE, Match, ShownLine, find_quote, read_output, readings_of
from ctxagent.agent.gate.source import Source
from ctxagent.agent.gate.tracker import FileTracker, Line, bare, squeeze
from ctxagent.common import shell_text
from ctxagent.common.records import updated
from ctxagent.common.text import shortened
from ctxagent.sandbox.line_diff import nearest_text
from ctxagent.store.trajectory import Citation, Finding, Region

_STRING = r"""[fbr]?\\?(?P<quote>['"`]{3}|['"`])(?P<text>.{1,2000}?)\\?(?P=quote)"""
_PRINTED = re.compile(rf"\b(?:print\w*!?|log|error|warn\w*|info|puts|write\w*|Print\w*)\s*\(?\s*{_STRING}", re.DOTALL)
_ASSIGNED = re.compile(rf"(?<![=!<>])=\s*{_STRING}")
_RAISED = re.compile(r"(E\s+|[\w.]*(Error|Exception|Warning)\b)")
_SHORTEST_FRAGMENT = 8

_MATCHES_TRIED = 50

REQUEST, PATCH = "request", "patch"
"""What a later round's request, and the patch that it begins with, are cited as."""


@dataclass
class OwnWords:
    """A command, or the new text of an edit."""

    text: str

    def repeated_by(self, line: ShownLine, fragment: str) -> bool:
        """Whether `fragment`, quoted from `line`, says no more than these words do."""
        if not self._lines.isdisjoint(map(_squash, line.readings)):
            return True
        squashed = _squash(fragment)
        if len(squashed) < _SHORTEST_FRAGMENT or _RAISED.match(line.raw):
            return False
        return any(squashed in printed for printed in self._printed)

    @cached_property
    def _printed(self) -> set[str]:
        """Literal text in a position to be printed. The arguments of other calls are inputs, and stay citable."""
        texts = [found["text"] for found in _PRINTED.finditer(self.text)]
        texts += [found["text"] for found in _ASSIGNED.finditer(self.text) if len(found["text"].split()) > 2]
        texts += re.findall(r"<<<\s*(.+)", self.text)
        # Line by line as well, for the scripts inside a here-document.
        for part in [self.text, *self.text.split("\n")] if re.search("echo|printf|yes", self.text) else []:
            for program, *arguments in shell_text.simple_commands(part):
                if program in ("echo", "printf", "yes"):
                    said = re.sub(r"^-\w+ |\s\d?>.*", "", " ".join(arguments), flags=re.DOTALL)
                    texts += [said, *arguments]
        return {_squash(line) for text in texts for line in re.split(r"\n|\\n", text)} - {""}

    @cached_property
    def _lines(self) -> set[str]:
        return self._printed | set(map(_squash, self.text.split("\n"))) - {""}


def _squash(text: str) -> str:
    return re.sub(r"""\\(?:0?33|e|x1[bB])\[[\d;]*[A-Za-z]|\\[nt]|[\s'"\\]""", "", text)


class CitationChecker:
    def __init__(self, tracker: FileTracker, sources: dict[str, Source], own_words: dict[int, OwnWords]) -> None:
        self._ledger = tracker
        self._sources = sources
        self._own_words = own_words

    def resolved(self, citation: Citation) -> Citation:
        """Take a quote of the request as one, even if it names the issue. A trained policy knows no other name."""
        if citation.source != "issue" or REQUEST not in self._sources:
            return citation
        in_issue, in_request = (
            any(find_quote(citation.quote or "", self._sources[n].lines)) for n in ("issue", REQUEST)
        )
        return updated(citation, source=REQUEST) if in_request and not in_issue else citation

    def check(self, citation: Citation, sees_images: bool) -> Finding | None:
        source = self._sources.get(citation.source)
        if source is None:
            latest = [name for name, shown in self._sources.items() if shown.number][-1:]
            issue = ", ".join(f"`{name}`" for name, shown in self._sources.items() if not shown.number)
            known = f"{issue}, or a reply from o1 to {latest[0]}" if latest else f"{issue}, or run `view` first"
            name = shortened(citation.source, 40)
            return Finding(code="unknown_source", message=f"You have been shown nothing called `{name}`. Cite {known}.")
        if source.folded:
            return _not_found(f"{source.id} was folded away and can no longer be cited. Look again, and cite that.")
        if citation.region and not sees_images:
            return _not_found("You cannot be shown images, so you cannot cite a region. Cite a `quote`.")
        if citation.region and (finding := _check_region(citation.region, source) or self._check_image_age(source)):
            return finding
        if citation.region and not citation.quote:
            return None
        quote = citation.quote or ""
        findings = []
        for match in find_quote(quote, source.lines):
            finding = self._check_match(match, source)
            if finding is None:
                return None
            findings.append(finding)
            if len(findings) == _MATCHES_TRIED:
                break
        if not findings and source.image and sees_images and (citation.region or not source.output):
            return _not_found(f"What the image of {source.id} shows is cited by a `region` alone, with no `quote`.")
        return findings[0] if findings else self._explain_absence(quote, source)

    def with_look_alikes(self, finding: Finding, citation: Citation) -> Finding:
        """Add the characters for which a quote was not found, if they are hard to see."""
        source, quote = self._sources.get(citation.source), (citation.quote or "").strip()
        alike = source and finding.code == "quote_not_found" and same_words(quote, source.output)
        if alike and (differences := unseen_differences(quote, alike)):
            return Finding(code=finding.code, message=f"{finding.message}\n{differences.strip()}")
        return finding

    def _check_image_age(self, source: Source) -> Finding | None:
        """A plot that a script has drawn again still shows what went wrong, as a failure's output does."""
        tracker, path = self._ledger, source.path
        if path and path in tracker.snapshot and tracker.after(path, source.number).file != tracker.current(path).file:
            return Finding(code="stale", message=f"{path} has changed since {source.id} showed it. `view` it again.")
        return None

    def _check_match(self, match: Match, source: Source) -> Finding | None:
        if not source.number and source.id != PATCH:
            return None
        if all(self._is_self_made(index, text, source) for index, text in match):
            return Finding(
                code="self_made",
                message=f"That text in {source.id} only repeats what you wrote yourself. "
                "Cite the project's code, the issue, or a value or error that running the code produced.",
            )
        for path in sorted(self._ledger.changed_paths):
            shown = source.file_lines(path, self._ledger)
            now = self._ledger.current(path)
            quoted = [shown[index] for index, _ in match if index in shown]
            standing = set().union(*quoted).intersection(now.lines) if quoted else set()
            parts = [part for index, text in match if (part := self._part_of_long_line(index, text, source, path))]
            is_gone = not all(any(part in text for text in now.texts) for part in parts)
            if is_gone or any(lines.isdisjoint(standing) for lines in quoted):
                message = f"{source.id} shows lines of {path} that have changed since."
                nearest = nearest_text("\n".join(text for _, text in match), now.texts)
                cure = "Cite lines that still stand, the issue, or a failure's output."
                return Finding(code="stale", message=f"{message} {cure}" + _offer("The file now has", nearest))
        return None

    def _is_self_made(self, index: int, text: str, source: Source) -> bool:
        if index == 0 and source.command and source.lines[0].raw.startswith("exit code"):
            return True
        paths = source.paths_near(index) | self._ledger.changed_paths
        origins = [
            self._came_with_project(line, path, text)
            for path in paths
            if path in self._ledger.snapshot or path in self._ledger.changed_paths
            for line in source.file_lines(path, self._ledger).get(index, ())
        ]
        for path in () if origins else self._ledger.rewritten_paths:
            if part := self._part_of_long_line(index, text, source, path):
                origins.append(squeeze(part) in self._ledger.versions(path)[0].squeezed)
        if origins:
            return not any(origins)
        earlier = (words for number, words in self._own_words.items() if number <= source.number)
        return any(words.repeated_by(source.lines[index], text) for words in earlier)

    def _came_with_project(self, line: Line, path: str, quoted: str) -> bool:
        """A line that was only moved, indented or reformatted did, and so did the rest of a line with a new part."""
        base = self._ledger.versions(path)[0]
        if line.was_there or bare(line.text) in base.bare_texts:
            return True
        return line.rewritten and any(squeeze(text) in base.squeezed for text in readings_of(quoted))

    def _part_of_long_line(self, index: int, quoted: str, source: Source, path: str) -> str | None:
        """Return the quoted text if it is from a line of `path` that was changed after being shown in part."""
        if path not in self._ledger.rewritten_paths or source.lines[index] not in source.lines_about(path):
            return None
        long_lines = [text for text in self._ledger.after(path, source.number).texts if len(text) > LONG_LINE]
        return next((part for part in readings_of(quoted) if any(part in text for text in long_lines)), None)

    def _explain_absence(self, quote: str, source: Source) -> Finding:
        holders = [s.id for s in self._sources.values() if not s.folded and any(find_quote(quote, s.lines))]
        elsewhere = f" That text is in {holders[-1]}: cite that." if holders else ""
        if any(find_quote(quote, read_output(source.text))):
            message = f"That text in {source.id} is from a refusal or a note to you, not from the project."
            return Finding(code="self_made", message=message + (elsewhere or " Look at the file, and cite that."))
        if not quote.strip():
            return _not_found(f"The citation of {source.id} has no `quote`. Copy the decisive line into it.")
        if holders:
            return _not_found(f"The quote is not in {source.id}.{elsewhere}")
        if len("".join(quote.split())) < SHORTEST_QUOTE:
            message = f"The quote `{quote.strip()}` is too short to point at anything. Quote a whole line."
        else:
            message = (
                f"The quote `{shortened(quote.strip(), 80)}` is not in {source.id}. Copy it exactly, with no gaps."
            )
        shown = source.output.split("\n")
        nearest = next((line for line in shown if quote.strip() in line), None) or nearest_text(quote, shown)
        return _not_found(message + _offer(f"The nearest text in {source.id} is", nearest))


def _check_region(region: Region, source: Source) -> Finding | None:
    if source.image is None:
        return _not_found(f"{source.id} showed no image, so it has no regions. Cite a `quote` from it.")
    x0, y0, x1, y1 = region
    width, height = source.image.width, source.image.height
    if 0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height:
        return None
    return _not_found(f"The region must be [x0, y0, x1, y1] inside the {width} by {height} pixels of {source.id}.")


def _not_found(message: str) -> Finding:
    return Finding(code="quote_not_found", message=message)


def _offer(lead: str, text: str | None) -> str:
    return f" {lead}:\n{shortened(text, 800)}" if text else ""


def in_round(number: int, name: str) -> str:
    """Name a reply or a source of the round `number` for the later ones, since each counts its replies from o1."""
    return name if name.startswith(("issue", "round")) else f"round{number}.{name}"
