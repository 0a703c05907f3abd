"""Changes as a trajectory stores them: enough to rebuild the workspace without running anything again."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from ctxagent.agent.gate.roles import LEFT_OUT_REASONS, Roles
from ctxagent.agent.gate.tracker import FileTracker
from ctxagent.common.records import updated
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.line_diff import encoding_of, hunks, split_lines
from ctxagent.store.trajectory import FileChange, HunkEvidence, LeftOut, Reply, Revision, Splice

SCRATCH_BYTES_PER_CALL = 256 << 10


def to_records(
    changes: Iterable[Change], roles: Roles, tracker: FileTracker, rewritten: Collection[str] = ()
) -> list[FileChange]:
    records = []
    room = SCRATCH_BYTES_PER_CALL
    for change in sorted(changes, key=lambda change: change.after.size if change.after else 0):
        path, after = change.path, change.after
        record = FileChange(
            path=path,
            role=roles.of(path),
            mode=f"{after.mode:06o}" if after else None,
            splices=[],
            copy_of=after.source if after else None,
            left_out=roles.left_out.get(path),
            rewritten=path in rewritten,
        )
        if after and not after.source:
            room -= after.size if record.role == "scratch" and not after.unread else 0
            is_kept = not after.unread and (record.role == "patch" or room >= 0)
            content = _splices(_earlier_bytes(path, tracker), after.data) if is_kept else {"splices": None}
            record = updated(record, **content)
        records.append(record)
    return sorted(records, key=lambda record: record.path)


def from_record(record: FileChange, tracker: FileTracker) -> File | None:
    if record.mode is None:
        return None
    mode = int(record.mode, 8)
    if record.copy_of and (original := tracker.snapshot.read(record.copy_of)):
        return original.with_mode(mode)
    if record.splices is None:
        return File(b"", mode, unread=True)
    old = split_lines(_earlier_bytes(record.path, tracker).decode(record.encoding))
    lines, start = [], 0
    for splice in record.splices:
        lines += old[start : splice.start] + splice.added
        start = splice.start + len(splice.removed)
    return File("".join(lines + old[start:]).encode(record.encoding), mode)


def inherit(tracker: FileTracker, revision: Revision) -> None:
    """Put in place the files that a later round begins with."""
    evidence: defaultdict[str, list[HunkEvidence]] = defaultdict(list)
    for item in revision.evidence:
        evidence[item.path].append(item)
    for record in revision.changes:
        tracker.inherit(record.path, from_record(record, tracker), record.role, evidence[record.path])


def files_left_out(replies: Iterable[Reply]) -> list[LeftOut]:
    """The scratch files that still stand in the repository after these replies."""
    latest = {change.path: change for reply in replies if not reply.undone for change in reply.changes}
    return [
        LeftOut(path=path, code=change.left_out, reason=LEFT_OUT_REASONS[change.left_out])
        for path, change in sorted(latest.items())
        if change.left_out
    ]


def _splices(before: bytes, after: bytes) -> dict[str, object]:
    encoding = encoding_of(before, after)
    old, new = split_lines(before.decode(encoding)), split_lines(after.decode(encoding))
    splices = [
        Splice(start=hunk.old.start, removed=[old[i] for i in hunk.old], added=[new[i] for i in hunk.new])
        for hunk in hunks(old, new)
    ]
    return {"splices": splices, "encoding": encoding}


def _earlier_bytes(path: str, tracker: FileTracker) -> bytes:
    """Scratch is always stored whole, since its earlier content may not have been kept."""
    now = tracker.current(path)
    return now.file.data if now.file and now.role == "patch" else b""
