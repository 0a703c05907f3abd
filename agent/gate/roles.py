"""Whether a written file belongs to the patch or is scratch."""

import posixpath
from dataclasses import dataclass

from ctxagent.agent import shell_text
from ctxagent.agent.gate.ledger import Ledger
from ctxagent.sandbox.files import Change
from ctxagent.store.trajectory import Citation, FileRole

_BACKUPS = (".bak", ".orig", ".rej", "~")


@dataclass(frozen=True)
class Proposal:
    """What one call did or would do to the files."""

    changes: list[Change]
    citations: list[Citation]
    ignored: frozenset[str] = frozenset()
    command: str | None = None
    edited_lines: range | None = None
    """For an `edit` that is not a creation, the 0-based lines that its `old` covers."""


def renames(changes: list[Change], ledger: Ledger) -> dict[str, str]:
    """From old path to new, for files of the project that moved without changing."""
    gone = {c.before: c.path for c in changes if c.before and not c.after and ledger.current(c.path).role == "patch"}
    arrived = [c for c in changes if c.after and not c.path.startswith("/") and not c.path.endswith(_BACKUPS)]
    return {gone[c.after]: c.path for c in arrived if c.after in gone and c.after and not c.before}


def assign_roles(proposal: Proposal, ledger: Ledger, *, evidence_matters: bool) -> dict[str, FileRole]:
    moved = set(renames(proposal.changes, ledger).values())

    def joins_patch(change: Change) -> bool:
        path, after = change.path, change.after
        if path in ledger.snapshot:
            return True
        if path.startswith("/") or path in proposal.ignored:
            return False
        now = ledger.current(path)
        in_patch = now.role == "patch" and now.file is not None
        if after is None:
            return in_patch
        if path in moved or (change.before is None and ledger.earlier_state(path, after)):
            return True
        if not after.is_text:
            return False
        if in_patch:
            return True
        if proposal.command is None:
            return proposal.edited_lines is None
        if path.endswith(_BACKUPS) or (evidence_matters and not proposal.citations):
            return False
        return change.before is None or posixpath.basename(path) in shell_text.file_names(proposal.command)

    return {change.path: "patch" if joins_patch(change) else "scratch" for change in proposal.changes}
