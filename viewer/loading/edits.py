"""What a run that has not ended has changed so far. It has no patch yet, so this is added up from its calls."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ctxagent.store.trajectory import FileChange, Reply, Splice

_MOST_LINES = 10_000_000


class Edit(NamedTuple):
    """One changed place, as a hunk without context, and the ids of the `calls` that made it.

    A change to a whole file has a `label`, and its `diff` may be empty.
    """

    path: str
    diff: str
    calls: list[str]
    label: str = ""

    @property
    def as_patch(self) -> str:
        return f"--- a/{self.path}\n+++ b/{self.path}\n{self.diff}\n"


class _Written(NamedTuple):
    text: str
    calls: tuple[str, ...]


@dataclass
class _File:
    """`lines` are the top of the file as it is now. Each is a line that a call wrote, or its index in the base."""

    label: str = ""
    labelled_by: str = ""
    lines: list[int | _Written] = field(default_factory=list)
    removed: dict[int, _Written] = field(default_factory=dict)
    base_lines: int = 0

    def splice(self, splice: Splice, call: str) -> None:
        end = splice.start + len(splice.removed)
        more = max(0, end - len(self.lines))
        self.lines += range(self.base_lines, self.base_lines + more)
        self.base_lines += more
        earlier: list[str] = []
        for line, text in zip(self.lines[splice.start : end], splice.removed, strict=True):
            if isinstance(line, int):
                self.removed[line] = _Written(text, (call,))
            else:  # A change to the model's own lines needs no citation, so it keeps theirs.
                earlier += line.calls
        calls = tuple(dict.fromkeys([*earlier, call]))
        self.lines[splice.start : end] = [_Written(text, calls) for text in splice.added]

    def edits(self, path: str) -> Iterator[Edit]:
        old = 0
        added: list[_Written] = []
        for at, line in enumerate([*self.lines, self.base_lines]):
            if isinstance(line, _Written):
                added.append(line)
                continue
            removed = [self.removed[index] for index in range(old, line)]
            if [each.text for each in removed] != [each.text for each in added]:
                heading = f"@@ -{old + 1},{len(removed)} +{at - len(added) + 1},{len(added)} @@"
                body = [
                    sign + each.text.removesuffix("\n")
                    for sign, side in (("-", removed), ("+", added))
                    for each in side
                ]
                calls = dict.fromkeys(call for each in (*removed, *added) for call in each.calls)
                yield Edit(path, "\n".join([heading, *body]), list(calls), self.label)
            old, added = line + 1, []


def edits_so_far(replies: Iterable[Reply]) -> Iterator[Edit]:
    files: dict[str, _File] = {}
    scratch: set[str] = set()
    for reply in itertools.filterfalse(lambda reply: reply.undone, replies):
        for change in reply.changes:
            if change.role == "scratch":
                scratch.add(change.path)
                files.pop(change.path, None)
                continue
            if label := _label(change, files.get(change.path), was_scratch=change.path in scratch):
                files[change.path] = _File(label, reply.id)
            scratch.discard(change.path)
            file = files.setdefault(change.path, _File())
            for splice in reversed(change.splices or ()):  # Their starts count the lines before the call.
                if 0 <= splice.start < _MOST_LINES:
                    file.splice(splice, reply.id)
    for path, file in sorted(files.items()):
        yield from list(file.edits(path)) or ([Edit(path, "", [file.labelled_by], file.label)] if file.label else [])


def _label(change: FileChange, file: _File | None, *, was_scratch: bool) -> str:
    """Name a change after which the file's earlier lines no longer count."""
    if change.mode is None:
        return "deleted"
    if change.copy_of:
        return f"has the content of {change.copy_of}"
    if change.splices is None:
        return "replaced"
    return "new file" if was_scratch else "written anew" if file and file.label == "deleted" else ""
