"""Telling the model what became of its files, and stopping a change that would cost the user something."""

import posixpath
import re
from collections.abc import Callable

from ctxagent.agent.gate.encodings import known_encoding, wide_encoding
from ctxagent.agent.gate.gate import Review
from ctxagent.agent.gate.roles import LEFT_OUT_REASONS, deletions
from ctxagent.agent.gate.tracker import FileTracker
from ctxagent.common.text import REDACTED, some_of
from ctxagent.sandbox.files import FOLDER, MAX_PROJECT_FILE_BYTES, Change, File, stem
from ctxagent.sandbox.line_diff import encoding_of
from ctxagent.store.trajectory import LeftOutCode

_LIMITS: tuple[LeftOutCode, ...] = ("too_large", "too_many", "binary")


def loss_in(review: Review, tracker: FileTracker, hide: Callable[[str], str]) -> str | None:
    """Why the patch could not hold these changes without loss. `hide` is how secrets are kept from the model."""
    kept = [change for change in review.changes if change.path in tracker.snapshot or tracker.in_patch(change.path)]
    if unread := [change for change in kept if change.after and change.after.unread]:
        limit = MAX_PROJECT_FILE_BYTES >> 20
        return f"A patch cannot hold a change to a file that is unreadable or over {limit} MB: {_list(unread)}."
    deleted = [change for change in deletions(review.changes, tracker) if change.path not in review.roles.moved]
    for code in _LIMITS if deleted else ():
        if held := [change for change in _left_out(review, code) if change.before is None]:
            return (
                f"This call deletes {_list(deleted)} and makes {_list(held)}, which the patch cannot hold: "
                f"{LEFT_OUT_REASONS[code]}. If that is a move, move in one call and change in the next. "
                "If it is not, delete in a call of its own."
            )
    if deleted and (pair := _deleted_beside_a_copy(deleted, review, tracker)):
        return (
            f"This call deletes {pair[0]}, and {pair[1]} looks like a changed copy that is not in the patch. If that "
            "is a move, move in one call and change in the next. If it is not, remove the copy first."
        )
    if overwritten := [change for change in kept if _overwrites_a_secret(change, hide)]:
        return (
            f"This call writes {REDACTED} into {_list(overwritten)}. You see that word in place of a secret which the "
            "file holds, so change only the text around it."
        )
    return None


def corruption_in(review: Review, command: str) -> str | None:
    """Explain it if the command wrote its own UTF-8 text into a file of the patch that has another encoding."""
    typed = {run.encode() for run in re.findall(r"[^\x00-\x7f]+", command)}
    for change in (change for change in review.changes if change.path in review.roles.in_patch):
        before, after = change.before, change.after
        if before and after and not (before.unread or after.unread) and _mixes_encodings(before, after, typed):
            return (
                f"{change.path} is not UTF-8, and this call writes UTF-8 text into it. Use `edit`, or a script that "
                "opens the file in its own encoding."
            )
    return None


def _mixes_encodings(before: File, after: File, typed: set[bytes]) -> bool:
    """A file that is converted as a whole has one encoding again."""
    mark = before.read(0, 2)
    if mark in (b"\xff\xfe", b"\xfe\xff") and (wide := wide_encoding(before.data)):
        ends_a_line = after.data.endswith(b"\n") and not after.data.endswith("\n".encode(wide))
        return after.read(0, 2) == mark and (ends_a_line or wide_encoding(after.data) != wide)
    if not (typed and before.is_text) or not any(after.data.count(run) > before.data.count(run) for run in typed):
        return False
    still_declares_another = known_encoding(after.data.decode("ascii", "ignore").encode()) != "utf-8"
    return known_encoding(before.data) != "utf-8" and (encoding_of(after.data) != "utf-8" or still_declares_another)


def describe_changes(review: Review, tracker: FileTracker, edited: str | None = None) -> list[str]:
    """Write notes on what became of a call's files. The model needs none for the file that it `edited`."""
    notes = [f"Warning ({finding.code}): {finding.message}" for finding in review.findings]
    patch = [c for c in review.changes if c.path in review.roles.in_patch and c.path != edited]
    changed = [change for change in patch if tracker.was_there(change.path)]
    added = [change for change in patch if change.after and not tracker.was_there(change.path)]
    scratch = [c for c in review.changes if review.roles.left_out.get(c.path) not in (None, *_LIMITS)]
    scratch = [c for c in scratch if c.after and c.after.is_text and (not c.before or c.path == edited)]
    labelled = [("Changed", changed), ("New in the patch", added), ("Scratch, not in the patch", scratch)]
    labelled += [(f"Left out of the patch, as {LEFT_OUT_REASONS[code]}", _left_out(review, code)) for code in _LIMITS]
    return notes + [f"{label}: {_list(changes)}" for label, changes in labelled if changes]


def _deleted_beside_a_copy(deleted: list[Change], review: Review, tracker: FileTracker) -> tuple[str, str] | None:
    """A deleted file and a scratch file that is named like it, whichever call made that one."""
    written = {change.path for change in review.changes}
    scratch = [p for p, v in tracker.files().items() if v.role == "scratch" and v.file != FOLDER and p not in written]
    copies = {posixpath.basename(path): path for path in scratch if not path.startswith("/")}
    ignored = {stem(change.path): change.path for change in _left_out(review, "ignored")}
    for change in deleted:
        copy = copies.get(posixpath.basename(change.path)) or ignored.get(stem(change.path))
        if copy and change.before and change.before.size:
            return change.path, copy
    return None


def _left_out(review: Review, code: LeftOutCode) -> list[Change]:
    return [change for change in review.changes if review.roles.left_out.get(change.path) == code]


def _overwrites_a_secret(change: Change, hide: Callable[[str], str]) -> bool:
    before, after, mark = change.before, change.after, REDACTED.encode()
    if not (before and after and before.is_text and after.is_text and mark in after.data):
        return False
    text = before.data.decode(errors="replace")
    return after.data.count(mark) > before.data.count(mark) and hide(text) != text


def _list(changes: list[Change]) -> str:
    return some_of([change.path for change in changes])
