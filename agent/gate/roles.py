"""Whether a written file belongs to the patch or is scratch."""

import posixpath
from dataclasses import dataclass

from ctxagent.agent.gate.tracker import FileTracker
from ctxagent.common import shell_text
from ctxagent.sandbox.files import FOLDER, Change, File
from ctxagent.sandbox.patch import pair_moves
from ctxagent.sandbox.workspace import MAX_NEW_BYTES_AT_ONCE, MAX_NEW_FILE_BYTES, MAX_NEW_FILES_AT_ONCE
from ctxagent.store.trajectory import Citation, FileRole, LeftOutCode

LEFT_OUT_REASONS: dict[LeftOutCode, str] = {
    "too_large": f"a new file may have at most {MAX_NEW_FILE_BYTES >> 20} MB",
    "too_many": f"one command may add at most {MAX_NEW_FILES_AT_ONCE:,} files and {MAX_NEW_BYTES_AT_ONCE >> 20} MB",
    "binary": "a new file must be text",
    "ignored": "git ignores it",
    "backup": "it is named like a backup",
    "scratch": "it was made without evidence, as scratch",
}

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
    sees_images: bool = True
    """Whether the model can be shown images, and so can cite a region of one."""
    by_first_rules: bool = False
    """Whether to judge it as the first release did, which `verify` asks for when it replays a run of that release."""


@dataclass(frozen=True)
class Roles:
    """Which of a call's files are `in_patch`, and why each other file that it made in the repository is `left_out`.

    `moved` holds the paths that a file left without changing.
    """

    in_patch: set[str]
    left_out: dict[str, LeftOutCode]
    moved: set[str]

    def of(self, path: str) -> FileRole:
        return "patch" if path in self.in_patch else "scratch"


def assign_roles(proposal: Proposal, tracker: FileTracker, *, evidence_matters: bool) -> tuple[list[Change], Roles]:
    """Decide which files join the patch. A change is added for each untouched file whose role changes too."""
    changes = {change.path: change for change in proposal.changes}
    deleted = {c.path: c.before for c in deletions(proposal.changes, tracker) if c.before}
    moves = _moves(proposal, deleted, tracker)
    # A backup stands in for its original only while that is missing.
    returned = [c.path for c in proposal.changes if c.after and not c.before]
    spare = {path + suffix for path in returned for suffix in _BACKUPS} & tracker.changed_paths
    spare = {path for path in spare if path not in tracker.snapshot and tracker.in_patch(path)}
    for path in sorted((moves.keys() | spare) - changes.keys()):
        changes[path] = Change(path, tracker.current(path).file, tracker.current(path).file)

    def reason_to_leave_out(change: Change, after: File) -> LeftOutCode | None:
        path = change.path
        if path in spare:
            return "backup"
        if path in moves or (change.before is None and tracker.earlier_state(path, after)):
            return None
        if tracker.in_patch(path) and not after.unread:
            return None
        if path in proposal.ignored:
            return "ignored"
        if after.unread:
            return "too_large" if after.size > MAX_NEW_FILE_BYTES else "too_many"
        if not after.is_text:
            return "binary"
        if proposal.command is None:
            return None if proposal.edited_lines is None else "scratch"
        if path.endswith(_BACKUPS):
            return "backup"
        is_new = change.before is None or change.before.unread
        if is_new and deleted:  # It may be one of those, moved and changed.
            return None
        is_meant = is_new or posixpath.basename(path) in named
        return None if is_meant and (proposal.citations or not evidence_matters) else "scratch"

    named = shell_text.file_names(proposal.command or "") if changes else set()
    roles = Roles(set(), {}, {old for new, old in moves.items() if old in deleted and not new.endswith(_BACKUPS)})
    for path, change in changes.items():
        if path in tracker.snapshot or (change.after is None and tracker.in_patch(path)):
            roles.in_patch.add(path)
        elif change.after and change.after != FOLDER and not path.startswith("/"):
            if reason := reason_to_leave_out(change, change.after):
                roles.left_out[path] = reason
            else:
                roles.in_patch.add(path)
    return list(changes.values()), roles


def deletions(changes: list[Change], tracker: FileTracker) -> list[Change]:
    """The changes that take away a file of the project or the patch."""
    return [c for c in changes if c.after in (None, FOLDER) and c.before != FOLDER and tracker.in_patch(c.path)]


def _moves(proposal: Proposal, deleted: dict[str, File], tracker: FileTracker) -> dict[str, str]:
    """From new path to old, for each content that left its place and now stands elsewhere in the repository.

    The two halves may come from different calls, as with `cp` and then `rm`, or with a stop in /tmp.
    """
    written = {c.path: c.after for c in proposal.changes}
    arrived = {
        path: file for path, file in written.items() if file and not path.startswith("/") and not tracker.in_patch(path)
    }
    if not arrived and not deleted:
        return {}
    likely = {path: file for path, file in arrived.items() if path not in proposal.ignored}
    earlier = {path: version for path, version in tracker.files().items() if path not in written}
    copies = {p: v.file for p, v in earlier.items() if v.file and v.file.size and v.role == "scratch" and p[0] != "/"}
    patch = [change for change in tracker.patch() if change.path not in written]
    vanished = {change.path: change.before for change in patch if change.before and not change.after}
    for old in pair_moves(vanished, {c.path: c.after for c in patch if c.after and not c.before}).values():
        del vanished[old]
    replaced = {c.path: c.before for c in proposal.changes if c.before and c.after and c.before != c.after}
    replaced = {path: file for path, file in replaced.items() if tracker.in_patch(path) and path not in deleted}
    unlike_backups = {path: file for path, file in likely.items() if file.size and not path.endswith(_BACKUPS)}

    moves: dict[str, str] = {}
    for gone, places in (
        (deleted, likely),
        (deleted, copies),
        (deleted, arrived),
        (vanished | replaced, unlike_backups),
    ):
        taken = set(moves.values())
        gone = {path: file for path, file in gone.items() if path not in taken}
        moves |= pair_moves(gone, {path: file for path, file in places.items() if path not in moves})
    return moves
