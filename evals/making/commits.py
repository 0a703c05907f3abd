"""Finding the commits that could be fixes: a small change to code, together with a change to tests."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ctxagent.agent.proof.forks import is_test
from ctxagent.evals.making.functions import Module
from ctxagent.evals.making.source import Source
from ctxagent.sandbox.files import Change, File
from ctxagent.sandbox.git import user_git

MAX_CODE_FILES = 5
MAX_CODE_LINES = 200
MAX_FILES = 30

_PROSE = re.compile(r"(^|/)(docs?|changelog\.d|\.github)/|\.(md|rst|txt)$|(^|/)(CHANGE|NEWS|AUTHORS|HISTORY)[A-Z]*$")
_SUBMODULE = 0o160000


@dataclass(frozen=True)
class Commit:
    instance_id: str
    id: str
    parent: str
    code: list[str]


def find_commits(source: Source, depth: int) -> list[Commit]:
    """Among the last `depth` commits, the newest first."""
    options = ["--no-merges", "--no-renames", "--no-show-signature", "--no-textconv", "--numstat", "-z"]
    log = user_git(
        source.folder, "log", *options, f"--max-count={depth}", "--format=%x00%x01%H %P", source.commit, "--"
    )
    found = []
    for entry in os.fsdecode(log).split("\0\x01")[1:]:
        heading, *rows = entry.split("\0")
        commit, *parents = heading.split()
        counts = [row.lstrip("\n").split("\t", 2) for row in rows if row.strip()]
        sizes = {path: sum(int(count) for count in lines if count.isdigit()) for *lines, path in counts}
        code = [path for path in sizes if not is_test(path) and not _PROSE.search(path)]
        is_small = len(code) <= MAX_CODE_FILES and sum(sizes[path] for path in code) <= MAX_CODE_LINES
        if parents and code and is_small and len(sizes) <= MAX_FILES and any(map(is_test, sizes)):
            found.append(Commit(f"{source.name}.commit-{commit[:12]}", commit, parents[0], code))
    return found


def changes_of(source: Source, commit: Commit) -> list[Change]:
    def file(mode: bytes, blob: bytes) -> File | None:
        if int(mode, 8) in (0, _SUBMODULE):
            return None
        return File(user_git(source.folder, "cat-file", "blob", blob.decode()), int(mode, 8))

    fields = user_git(source.folder, "diff-tree", "-r", "-z", "--no-renames", commit.parent, commit.id).split(b"\0")
    changes = []
    for row, path in zip(fields[::2], fields[1::2], strict=False):
        old_mode, new_mode, old, new, _ = row.removeprefix(b":").split()
        changes.append(Change(os.fsdecode(path), file(old_mode, old), file(new_mode, new)))
    return [change for change in changes if change.before != change.after]


def functions_changed(change: Change) -> Iterator[str]:
    """Outside Python's functions, the file stands for the function."""
    before, after = (
        {(function.address, function.text) for function in Module(change.path, file.data).functions()}
        if file and change.path.endswith(".py")
        else set()
        for file in (change.before, change.after)
    )
    yield from sorted({address for address, _ in before ^ after}) or [f"{change.path}::"]
