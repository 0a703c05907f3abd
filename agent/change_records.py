"""Changes as a trajectory stores them: enough to rebuild the workspace without running anything again."""

from collections.abc import Iterable

from ctxagent.agent.gate.ledger import Ledger
from ctxagent.agent.line_diff import encoding_of, hunks, split_lines
from ctxagent.sandbox.files import Change, File
from ctxagent.store.trajectory import FileChange, FileRole, Splice

SCRATCH_BYTES_PER_CALL = 256 << 10


def to_records(changes: Iterable[Change], roles: dict[str, FileRole], ledger: Ledger) -> list[FileChange]:
    records = []
    room = SCRATCH_BYTES_PER_CALL
    for change in sorted(changes, key=lambda change: len(change.after.data) if change.after else 0):
        role, after = roles[change.path], change.after
        data = after.data if after else b""
        room -= len(data) if role == "scratch" else 0
        mode = f"{after.mode:06o}" if after else None
        if (after and after.unread) or (role == "scratch" and room < 0):
            records.append(FileChange(path=change.path, role=role, mode=mode, splices=None))
            continue
        earlier = _earlier_bytes(change.path, ledger)
        encoding = encoding_of(earlier, data)
        old, new = split_lines(earlier.decode(encoding)), split_lines(data.decode(encoding))
        splices = [
            Splice(start=hunk.old.start, removed=[old[i] for i in hunk.old], added=[new[i] for i in hunk.new])
            for hunk in hunks(old, new)
        ]
        records.append(FileChange(path=change.path, role=role, mode=mode, splices=splices, encoding=encoding))
    return sorted(records, key=lambda record: record.path)


def from_record(record: FileChange, ledger: Ledger) -> File | None:
    if record.mode is None:
        return None
    if record.splices is None:
        return File(b"", int(record.mode, 8), unread=True)
    lines = split_lines(_earlier_bytes(record.path, ledger).decode(record.encoding))
    for splice in reversed(record.splices):
        lines[splice.start : splice.start + len(splice.removed)] = splice.added
    return File("".join(lines).encode(record.encoding), int(record.mode, 8))


def _earlier_bytes(path: str, ledger: Ledger) -> bytes:
    """Scratch is always stored whole, since its earlier content may not have been kept."""
    now = ledger.current(path)
    return now.file.data if now.file and now.role == "patch" else b""
