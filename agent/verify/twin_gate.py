"""The real gate, twice: once shown what the calls print now, and once what the record says that they printed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ctxagent.agent.gate.gate import Gate, Review
from ctxagent.agent.gate.quotes import SHORTEST_QUOTE, find_quote, read_output
from ctxagent.agent.gate.roles import Proposal
from ctxagent.agent.verify.outputs import MASK, masked, reasons_between
from ctxagent.agent.verify.report import Remark
from ctxagent.common.records import updated
from ctxagent.sandbox.files import Files
from ctxagent.sandbox.snapshot import Snapshot
from ctxagent.store.images import picture_of
from ctxagent.store.trajectory import CheckedCitation, Citation, Image, Reply


class TwinGate(Gate):
    """`as_recorded` decides, so that an honest run takes the same course again whatever its outputs held.

    This gate then says, in `doubts`, what of each accepted change does not hold on the new outputs.
    Both follow the files as they really are.
    """

    def __init__(
        self, snapshot: Snapshot, issue: str, images: Sequence[Image], as_recorded: Gate, recorded: Sequence[Reply]
    ) -> None:
        super().__init__(snapshot, issue, as_recorded.mode, images, as_recorded.revision)
        self.as_recorded = as_recorded
        self._recorded = recorded
        self.doubts: list[Remark] = []
        self.unconfirmed: set[tuple[str, Citation]] = set()
        self._recorded_outputs: dict[str, str] = {}

    @property
    def expected(self) -> Reply:
        """The record of the call that is being replayed."""
        return self._recorded[len(self.replies)]

    def review(self, proposal: Proposal) -> Review:
        then, now = self.as_recorded.review(proposal), super().review(proposal)
        is_refused = then.findings and self.mode == "enforce"
        if is_refused or not any(change.path in then.roles.in_patch for change in then.changes):
            return then
        for citation, old, new in zip(proposal.citations, then.citations, now.citations, strict=False):
            if old.verdict == "valid":
                self._confirm(citation, old, new, proposal)
        if "unseen_target" in {found.code for found in now.findings} - {found.code for found in then.findings}:
            message = "The lines that this call changes were never shown in the replay."
            self.doubts.append(Remark(kind="unconfirmed", where=self.next_id, message=message))
        return then

    def record(self, reply: Reply, files: Files, own_words: str) -> None:
        old = self.expected
        super().record(reply, files, own_words)
        self._recorded_outputs[reply.id] = old.shown_output
        self.as_recorded.record(updated(reply, text=old.text, output=old.output, image=old.image), files, own_words)

    def show(self, sources: Mapping[str, str]) -> None:
        super().show(sources)
        self.as_recorded.show(sources)

    def show_replies(self) -> None:
        super().show_replies()
        self.as_recorded.show_replies()

    def fold(self, ids: list[str]) -> None:
        super().fold(ids)
        self.as_recorded.fold(ids)

    def _confirm(self, citation: Citation, old: CheckedCitation, new: CheckedCitation, proposal: Proposal) -> None:
        where, source, quote = self.next_id, citation.source, citation.quote or ""
        if new.verdict == "valid" and same_pixels(old.crop, new.crop):
            return
        if new.verdict == "quote_not_found" and (now := self._as_it_reads_now(citation, proposal)):
            reasons = " and ".join(reasons_between(quote, now)) or "timings"
            message = f"The quote from {source} came again, but for {reasons}."
            self.doubts.append(Remark(kind="varies", where=where, message=message, recorded=[quote], replayed=[now]))
            return
        if new.verdict == "valid":
            message = f"The cited region of {source} does not hold the recorded pixels."
        else:
            message = f"This citation of {source} rests on the record alone. In the replay it is `{new.verdict}`."
        self.doubts.append(Remark(kind="unconfirmed", where=where, message=message, recorded=quote.splitlines()))
        self.unconfirmed.add((where, updated(citation, source=old.source)))

    def _as_it_reads_now(self, citation: Citation, proposal: Proposal) -> str | None:
        """A command's lines that differ from the quote only in what varies, if the gate would accept those."""
        reply, quote = self.replies.get(citation.source), masked(citation.quote or "")
        if not (reply and reply.command) or citation.region:
            return None
        lines, masked_lines = read_output(reply.shown_output), read_output(masked(reply.shown_output))
        # As in the gate, a whole line may be short. A test's title loses its timing without a trace.
        is_a_line = MASK not in quote and any(line.raw.strip() == quote.strip() != "" for line in masked_lines)
        is_too_short = len("".join(quote.replace(MASK, "").split())) < SHORTEST_QUOTE and not is_a_line
        if is_too_short or len(lines) != len(masked_lines):
            return None
        # A mask goes by the whole line, of which the quote may be a part.
        recorded = read_output(self._recorded_outputs[reply.id])
        whole = [
            "\n".join(recorded[index].raw for index, _ in hit) for hit in find_quote(citation.quote or "", recorded)
        ]
        matches = (match for text in (quote, *map(masked, whole[:1])) for match in find_quote(text, masked_lines))
        if not (match := next(matches, None)):
            return None
        now = "\n".join(lines[index].raw for index, _ in match)
        (checked,) = super().review(replace(proposal, citations=[Citation(source=reply.id, quote=now)])).citations
        return now if checked.verdict == "valid" else None


def same_pixels(one: Image | None, other: Image | None) -> bool:
    """Two releases of an encoder may write the same picture as different bytes."""
    if one is None or other is None or one.base64 == other.base64:
        return (one is None) == (other is None)
    first, second = picture_of(one), picture_of(other)
    return (first.size, first.tobytes()) == (second.size, second.tobytes())
