"""Reading a trajectory of format 1 in today's terms, so that it can be compared with a replay.

That format named no file as left out or as a copy, placed some hunks elsewhere, and hid tokens only on request.
"""

import contextlib
import re

from ctxagent.agent.gate.change_records import from_record
from ctxagent.agent.gate.tracker import FileTracker
from ctxagent.common.records import updated
from ctxagent.common.redaction.redactor import Redactor
from ctxagent.sandbox.files import Files
from ctxagent.sandbox.line_diff import split_lines
from ctxagent.store.trajectory import End, FileChange, Reply

_LEFT_OUT_NOTE = re.compile(r"\n\nLeft out of the patch, as [^\n]*")


class HidesNothing(Redactor):
    def for_model(self, text: str) -> str:
        return text


def files_claimed(reply: Reply, tracker: FileTracker) -> Files:
    """The patch's files as the reply's changes would leave them. Ask before the tracker takes in the call."""
    files = {}
    for change in reply.changes:
        with contextlib.suppress(ValueError):  # A mode or a text that no file can have claims nothing.
            if change.role == "patch" and _removes_what_is_there(change, tracker):
                files[change.path] = from_record(change, tracker)
    return files


def comparable_replies(old: Reply, new: Reply, claimed: Files, tracker: FileTracker) -> tuple[Reply, Reply]:
    """Both replies, alike wherever only the format sets them apart. `tracker` has taken in the call."""
    replayed = {change.path: change for change in new.changes}

    def restated(change: FileChange) -> FileChange:
        if not (now := replayed.get(change.path)) or change.role != now.role or change.left_out or change.copy_of:
            return change
        if change.rewritten != now.rewritten:
            return change
        if change.role == "scratch":
            return now if now.copy_of else updated(change, left_out=now.left_out)
        file = from_record(now, tracker) if new.undone else tracker.current(now.path).file
        return now if change.path in claimed and claimed[change.path] == file else change

    text = new.text
    if not _LEFT_OUT_NOTE.search(old.text, old.output[1]):  # It has one if this release resumed the run.
        text = text[: new.output[1]] + _LEFT_OUT_NOTE.sub("", text[new.output[1] :])
    return updated(old, changes=list(map(restated, old.changes))), updated(new, text=text)


def comparable_end(old: End, new: End) -> End:
    """The recorded end, with the replay's line numbers if the same calls and citations stand behind each file."""
    then, now = ({(hunk.path, hunk.reply, tuple(hunk.citations)) for hunk in end.evidence} for end in (old, new))
    return updated(old, evidence=new.evidence) if then == now else old


def _removes_what_is_there(change: FileChange, tracker: FileTracker) -> bool:
    now = tracker.current(change.path)
    lines = split_lines(now.file.data.decode(change.encoding)) if now.file and now.role == "patch" else []
    return all(lines[one.start : one.start + len(one.removed)] == one.removed for one in change.splices or [])
