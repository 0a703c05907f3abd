"""The gate judges what a call did to the tree, whichever tool did it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ctxagent.agent.gate.citations import CitationChecker, OwnWords
from ctxagent.agent.gate.roles import Proposal, Roles, assign_roles
from ctxagent.agent.gate.source import Source
from ctxagent.agent.gate.targets import is_own_work, unseen_lines
from ctxagent.agent.gate.tracker import EditOrigin, FileTracker, Line
from ctxagent.agent.history import image_ids
from ctxagent.common.records import updated
from ctxagent.sandbox.files import Change, Files
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import EvidenceMode
from ctxagent.store.images import crop, unscaled
from ctxagent.store.trajectory import CheckedCitation, Citation, FileRole, Finding, Image, Reply

_PROPOSED = EditOrigin("", ())


@dataclass(frozen=True)
class Review:
    """`changes` leaves out files that are as they were. The first of the `findings` is the refusal's code."""

    changes: list[Change]
    roles: Roles
    citations: list[CheckedCitation]
    findings: list[Finding]


class Gate:
    """Remembers what the model was shown and what it changed, and reviews each call against that."""

    def __init__(self, snapshot: Snapshot, issue: str, mode: EvidenceMode, images: Sequence[Image] = ()) -> None:
        self.mode = mode
        self.tracker = FileTracker(snapshot)
        self.replies: dict[str, Reply] = {}
        self._shown = {"issue": Source("issue", 0, issue, issue)}
        for name, image in zip(image_ids(len(images)), images, strict=True):
            self._shown.setdefault(name, Source(name, 0, "", "")).image = image
        self._not_yet_shown: list[Source] = []
        self._own_words: dict[int, OwnWords] = {}
        self._checker = CitationChecker(self.tracker, self._shown, self._own_words)

    @property
    def next_id(self) -> str:
        return f"o{len(self.replies) + 1}"

    def review(self, proposal: Proposal) -> Review:
        """Sort a call's files into patch and scratch, and find what is wrong with its evidence."""
        changes, roles = assign_roles(proposal, self.tracker, evidence_matters=self.mode != "off")
        changes = [c for c in changes if c.before != c.after or roles.of(c.path) != self._role(c.path)]
        if self.mode == "off":
            return Review(changes, roles, [], [])

        checked = [(citation, self._checker.check(citation, proposal.sees_images)) for citation in proposal.citations]
        citations = [self._checked(citation, found) for citation, found in checked]
        answerable = [c for c in changes if c.path in roles.in_patch and self._needs_evidence(c, proposal)]
        if not answerable:
            return Review(changes, roles, citations, [])

        findings = [found for _, found in checked if found] if checked else [_no_evidence(answerable)]
        edited = [c for c in answerable if c.path not in roles.moved and self.tracker.in_patch(c.path)]
        findings += filter(None, map(self._check_targets, edited))
        return Review(changes, roles, citations, findings)

    def record(self, reply: Reply, files: Files, own_words: str) -> None:
        """Take in a reply, and the `files` that its call left changed."""
        self.replies[reply.id] = reply
        number = len(self.replies)
        # A crop is kept once, in its reply, and not with every hunk that it stands behind.
        origin = EditOrigin(reply.id, tuple(updated(c, crop=None) for c in reply.citations))
        for change in [] if reply.undone else reply.changes:
            self.tracker.record(number, change.path, files[change.path], change.role, origin)
        self._own_words[number] = OwnWords(own_words)
        self._not_yet_shown.append(
            Source(reply.id, number, reply.text, reply.shown_output, reply.command or "", reply.path, reply.image)
        )

    def show_replies(self) -> None:
        """Make this turn's replies citable. Until the turn is over, the model has not read them."""
        self._shown.update((source.id, source) for source in self._not_yet_shown)
        self._not_yet_shown.clear()

    def fold(self, ids: list[str]) -> None:
        for reply_id in ids:
            self._shown[reply_id].folded = True

    def images_left_out(self, *, sees_images: bool) -> list[str]:
        """Name the images that the model was not shown."""
        unseen = [] if sees_images else [source.image.name for source in self._shown.values() if source.image]
        return list(dict.fromkeys([*unseen, *(r.path or "" for r in self.replies.values() if r.image_left_out)]))

    def _checked(self, citation: Citation, finding: Finding | None) -> CheckedCitation:
        if finding:
            return CheckedCitation(**dict(citation), verdict=finding.code)
        image, region = self._shown[citation.source].image, citation.region
        if not (image and region):
            return CheckedCitation(**dict(citation), verdict="valid")
        in_file = unscaled(image, region) if image.scaled_from else None
        return CheckedCitation(**dict(citation), verdict="valid", crop=crop(image, region), in_file=in_file)

    def _role(self, path: str) -> FileRole:
        return self.tracker.current(path).role

    def _needs_evidence(self, change: Change, proposal: Proposal) -> bool:
        if self.tracker.earlier_state(change.path, change.after):
            return False
        now = self.tracker.current(change.path)
        if change.path not in self.tracker.snapshot:
            return now.role != "patch" or now.file is None
        if not (now.file and change.after and change.after.is_text and now.file.mode == change.after.mode):
            return True
        lines, hunks = self.tracker.next_lines(change.path, change.after, _PROPOSED)
        # An edit may grow the model's own lines, which a diff shows as an insertion beside them.
        spans = [proposal.edited_lines or range(0), *(hunk.old for hunk in hunks)]
        if proposal.edited_lines and all(line.origin for span in spans for line in now.lines[span.start : span.stop]):
            return False
        return not hunks or not all(is_own_work(hunk, now.lines, lines) for hunk in hunks)

    def _check_targets(self, change: Change) -> Finding | None:
        seen: set[Line] = set()
        for source in self._shown.values():
            if source.number:
                seen.update(*source.file_lines(change.path, self.tracker).values())
        lines, hunks = self.tracker.next_lines(change.path, change.after, _PROPOSED)
        unseen = unseen_lines(hunks, self.tracker.current(change.path).lines, lines, seen)
        if not unseen:
            return None
        message = f"You have not been shown {change.path} at {_spans(unseen)}, where this change falls."
        return Finding(code="unseen_target", message=f"{message} `view` that part, then make the change again.")


def _no_evidence(changes: list[Change]) -> Finding:
    paths = ", ".join(change.path for change in changes[:5]) + (" and more" if len(changes) > 5 else "")
    return Finding(
        code="no_evidence",
        message=f"This call changes {paths} and cites nothing. Repeat it with `evidence`: "
        '[{"source": "<a reply\'s id, or issue>", "quote": "<the exact line that shows the change is needed>"}]. '
        "For a test, an import or a debug print, a line of the issue will do.",
    )


def _spans(numbers: list[int]) -> str:
    """`[3, 4, 6, 40]` gives "lines 3-6, 40"."""
    spans = [[numbers[0], numbers[0]]]
    for number in numbers[1:]:
        if number - spans[-1][1] <= 10:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans[:8])
    noun = "lines" if len(numbers) > 1 else "line"
    return f"{noun} {listed} and more" if len(spans) > 8 else f"{noun} {listed}"
