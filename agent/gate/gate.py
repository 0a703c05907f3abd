"""The gate judges what a call did to the tree, whichever tool did it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ctxagent.agent.gate.change_records import inherit
from ctxagent.agent.gate.citations import PATCH, CitationChecker, OwnWords
from ctxagent.agent.gate.roles import Proposal, Roles, assign_roles
from ctxagent.agent.gate.source import Source
from ctxagent.agent.gate.targets import is_own_work
from ctxagent.agent.gate.tracker import EditOrigin, FileTracker
from ctxagent.agent.gate.unseen import ChangedFile, check_targets, check_whole_lines
from ctxagent.agent.history import image_ids
from ctxagent.common.records import updated
from ctxagent.sandbox.files import Change, Files
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.config import EvidenceMode
from ctxagent.store.images import crop, unscaled
from ctxagent.store.trajectory import CheckedCitation, Citation, FileRole, Finding, Image, Reply, Revision

_PROPOSED = EditOrigin("", ())
_SAVED_OUTPUT = re.compile(r"/tmp/output-(o\d+)\.txt")


@dataclass(frozen=True)
class Review:
    """`changes` leaves out files that are as they were. The first of the `findings` is the refusal's code.

    In the `rewritten` files, lines may change that the model has not seen whole.
    """

    changes: list[Change]
    roles: Roles
    citations: list[CheckedCitation]
    findings: list[Finding]
    rewritten: frozenset[str] = frozenset()


class Gate:
    """Remembers what the model was shown and what it changed, and reviews each call against that.

    The patch that a `revision` begins with is treated like the project: its lines can be cited, and a change to them
    needs evidence.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        issue: str,
        mode: EvidenceMode,
        images: Sequence[Image] = (),
        revision: Revision | None = None,
    ) -> None:
        self.mode = mode
        self.revision = revision
        self.tracker = FileTracker(snapshot)
        if revision:
            inherit(self.tracker, revision)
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

    def show(self, sources: Mapping[str, str]) -> None:
        """Make these parts of the task prompt citable by their names."""
        self._shown.update((name, Source(name, 0, text, text)) for name, text in sources.items())

    def review(self, proposal: Proposal) -> Review:
        """Sort a call's files into patch and scratch, and find what is wrong with its evidence."""
        changes, roles = assign_roles(proposal, self.tracker, evidence_matters=self.mode != "off")
        changes = [c for c in changes if c.before != c.after or roles.of(c.path) != self._role(c.path)]
        if self.mode == "off":
            return Review(changes, roles, [], [])

        resolved = map(self._checker.resolved, proposal.citations)
        checked = [(citation, self._checker.check(citation, proposal.sees_images)) for citation in resolved]
        citations = [self._checked(citation, found) for citation, found in checked]
        answerable = [c for c in changes if c.path in roles.in_patch and self._needs_evidence(c, proposal)]
        if not answerable:
            return Review(changes, roles, citations, [])

        edited = [c for c in answerable if c.path not in roles.moved and self.tracker.in_patch(c.path)]
        faults = [(found, citation) for citation, found in checked if found]
        findings = [] if checked else [_no_evidence(answerable)]
        if proposal.by_first_rules:
            files = [self._changed_file(change) for change in edited if change.before and change.before.is_text]
            return Review(changes, roles, citations, [*findings, *(f for f, _ in faults), *check_whole_lines(files)])
        unseen, rewritten = check_targets(list(map(self._changed_file, edited)))
        findings += [*(self._checker.with_look_alikes(*fault) for fault in faults), *unseen]
        return Review(changes, roles, citations, findings, rewritten)

    def record(self, reply: Reply, files: Files, own_words: str) -> None:
        """Take in a reply, and the `files` that its call left changed."""
        self.replies[reply.id] = reply
        number = len(self.replies)
        # A crop is kept once, in its reply, and not with every hunk that it stands behind.
        origin = EditOrigin(reply.id, tuple(updated(c, crop=None) for c in reply.citations))
        for change in [] if reply.undone else reply.changes:
            self.tracker.record(
                number, change.path, files[change.path], change.role, origin, rewritten=change.rewritten
            )
        self._own_words[number] = OwnWords(own_words)
        # A command that reads the rest of a cut reply shows the files that the first command named.
        continued = [self._shown[name] for name in _SAVED_OUTPUT.findall(reply.command or "") if name in self._shown]
        command = "\n".join([reply.command or "", *(source.command for source in continued)])
        self._not_yet_shown.append(
            Source(reply.id, number, reply.text, reply.shown_output, command, reply.path, reply.image)
        )

    def instructions_shown(self) -> set[str]:
        """Name the nested files of instructions that stand in a reply which has not been folded away."""
        folded = {source.id for source in self._shown.values() if source.folded}
        return {path for reply in self.replies.values() if reply.id not in folded for path in reply.instructions}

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
        if self.tracker.earlier_state(change.path, change.after, this_round=True):
            return False
        now = self.tracker.current(change.path)
        if not self.tracker.was_there(change.path):
            return now.role != "patch" or now.file is None
        if not (now.file and change.after and change.after.is_text and now.file.mode == change.after.mode):
            return True
        lines, hunks = self.tracker.next_lines(change.path, change.after, _PROPOSED)
        if any(self.tracker.was_removed_earlier(lines[index]) for hunk in hunks for index in hunk.new):
            return True
        # An edit may grow the model's own lines, which a diff shows as an insertion beside them.
        spans = [proposal.edited_lines or range(0), *(hunk.old for hunk in hunks)]
        if proposal.edited_lines and all(line.is_own for span in spans for line in now.lines[span.start : span.stop]):
            return False
        return not hunks or not all(is_own_work(hunk, now.lines, lines) for hunk in hunks)

    def _changed_file(self, change: Change) -> ChangedFile:
        lines, hunks = self.tracker.next_lines(change.path, change.after, _PROPOSED)
        replies = [source for source in self._shown.values() if source.number or source.id == PATCH]
        return ChangedFile(change.path, self.tracker.current(change.path).lines, lines, hunks, replies, self.tracker)


def _no_evidence(changes: list[Change]) -> Finding:
    paths = ", ".join(change.path for change in changes[:5]) + (" and more" if len(changes) > 5 else "")
    return Finding(
        code="no_evidence",
        message=f"This call changes {paths} and cites nothing. Repeat it with `evidence`: "
        '[{"source": "<a reply\'s id, or issue>", "quote": "<the exact line that shows the change is needed>"}]. '
        "For a test, an import or a debug print, a line of the issue will do.",
    )
